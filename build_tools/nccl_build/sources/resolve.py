"""Resolves the value of `--nccl`, `--torch` or a package's `source` setting to a Source, without downloading it."""

import contextlib
import re
from pathlib import Path

import msgspec
from packaging.version import InvalidVersion, Version

from nccl_build.catalog.releases import DebianSource, nccl_catalog
from nccl_build.catalog.torch import release_commits, torch_catalog
from nccl_build.sources.archives import peek
from nccl_build.sources.git import FULL_HASH, HASH, is_ref, pull_request
from nccl_build.sources.project import NCCL, TORCH, Project
from nccl_build.sources.resolver import NoSuchRefError, Resolver
from nccl_build.sources.source import Source, SourceRequest, as_fetched
from nccl_build.sources.torch_checkout import release_of
from nccl_build.store.layout import StoreLayout
from nccl_build.util.errors import InputError, SourceError, did_you_mean
from nccl_build.util.files import user_path
from nccl_build.util.secrets import Address

_ARCHIVE_SUFFIXES = (".tar", ".gz", ".tgz", ".xz", ".bz2", ".zip")
_ALWAYS_BRANCHES = ("main", "master", "nightly")
_USUAL_BRANCHES = ("dev", "develop")
_TORCH_WORDS = ("installed", "wheel", "none", "nightly", "main")
_PYPI = re.compile(r"pypi:\s*(\w[\w.-]*)\s*==\s*(\S+)")
_DEBIAN = re.compile(r"debian:([a-z0-9][a-z0-9+.-]+)=((?:\d+:)?\d[\w.+~-]*)")
_URL = re.compile(r"https?://(?:[^/\s\[\]]*@)?(?:[\w.-]+|\[[0-9a-f:]+\])(?::\d+)?/.+|file:///.+")
_SHA256 = re.compile(r"[0-9a-f]{64}")
_FORMS = "Give a folder, an archive, a URL, git+URL@REF, pypi:NAME==VERSION or debian:NAME=VERSION."


def package_source(name: str, request: SourceRequest, store: StoreLayout) -> Source:
    """Return the source of the package `name`.

    The request names a folder, an archive, a URL, `git+URL@REF`, `pypi:NAME==VERSION` or `debian:NAME=VERSION`.
    """
    project, text = Project(name), request.name.strip()
    is_git, path = text.startswith("git+"), user_path(text)
    is_download = "://" in text or text.startswith(("pypi:", "debian:"))
    is_folder = not (is_git or is_download) and path.is_dir()
    resolver = Resolver(project, _with_checked_pins(project, request, is_checkout=is_git or is_folder), store)
    if is_git:
        repository, ref = _repository_and_ref(text.removeprefix("git+"), project)
        repository = repository if ":" in repository else str(user_path(repository).absolute())
        return resolver.ref(ref, repository, locator=f"git+{Address(repository)}@{ref}")
    if match := _PYPI.fullmatch(text):
        if version := _version_or_none(match[2]):
            return resolver.download("pypi", f"pypi:{match[1]}=={version}", version=version)
    elif match := _DEBIAN.fullmatch(text):
        upstream = re.split("[-+~]", match[2].rpartition(":")[2])[0]
        package = DebianSource(package=match[1], version=match[2])
        return resolver.download("debian", text, version=_version_or_none(upstream), debian=package)
    elif _URL.fullmatch(text):
        return resolver.download("url", text)
    elif text and is_folder:
        return resolver.folder(path.resolve())
    elif not is_download and path.is_file():
        return as_fetched(resolver.archive(path.resolve()))
    problem = "is not a source" if is_download or not text else f"is not there: there is no {path.absolute()}"
    raise InputError(f"{project.setting()} {Address(text)!r} {problem}.", _FORMS)


def nccl_source(request: SourceRequest, store: StoreLayout) -> Source:
    """Return the source that `--nccl` names: a release, a git ref, a pull request, a folder or an archive."""
    catalog, resolver = nccl_catalog(), Resolver(NCCL, request, store)
    repository = request.repository or catalog.repository
    if not (version := None if HASH.fullmatch(request.name) else catalog.resolve(request.name)):
        source = _path_or_ref(resolver, repository, ("latest", "master"))
        release = catalog.release(source.version) if source.kind == "archive" and source.version else None
        if release and release.tree:  # Such an archive gets the same key as the release that is downloaded.
            source = msgspec.structs.replace(source, known_by="tree", tree=request.tree or release.tree, sha256=None)
        return as_fetched(source)
    revision = re.search(r"-\d+$", request.name)
    tag = f"v{version}{revision[0] if revision else '-1'}"
    if request.repository:
        return resolver.ref(tag, repository, version)
    release = catalog.release(version) if tag.endswith("-1") else None
    commit, tree = request.commit, request.tree
    if release and not tree and commit in (None, release.commit):
        commit, tree = release.commit, release.tree
    return resolver.release(
        tag,
        repository,
        version,
        commit=commit,
        tree=tree,
        known_by="tree" if tree and release and release.tree else "commit",
        # Only a tree hash can check these two archives.
        archive_url=f"{repository}/archive/refs/tags/{tag}.tar.gz" if tree else None,
        debian=release.debian if release and tree else None,
    )


def torch_source(request: SourceRequest, store: StoreLayout) -> Source:
    """Return the source that `--torch` names: a release, a git ref, a pull request, a folder or an archive."""
    text, catalog, resolver = request.name, torch_catalog(), Resolver(TORCH, request, store)
    repository = request.repository or catalog.repository
    if not re.fullmatch(r"v?\d+\.\d+(\.\d+)?", text.lower()):
        source = as_fetched(_path_or_ref(resolver, repository, _TORCH_WORDS))
        return msgspec.structs.replace(source, version=release_of(source) or source.version)
    given = Version(text)
    version = Version(f"{given.major}.{given.minor}.{given.micro}")
    if request.repository:
        return resolver.ref(f"v{version}", repository, version)
    tag, official = f"v{version}", release_commits().get(version)
    # A tree hash pins the files of a clone, and the tarball does not have all of them.
    sha256 = catalog.tarballs.get(str(version)) if request.commit in (None, official) and not request.tree else None
    url = f"{repository}/releases/download/{tag}/pytorch-{tag}.tar.gz" if sha256 else None
    return resolver.release(tag, repository, version, commit=request.commit or official, sha256=sha256, archive_url=url)


def _path_or_ref(resolver: Resolver, repository: str, words: tuple[str, ...]) -> Source:
    """Resolve the requested name as a pull request, a git ref, a folder or an archive, and return its Source.

    If it is none of these, raise InputError, and suggest the closest of the keywords in `words`.
    """
    text, project = resolver.request.name, resolver.project
    if pull := pull_request(text):
        locator = str(Address(text)) if pull.repository else pull.ref
        return resolver.ref(pull.ref, pull.repository or repository, locator=locator)
    path = user_path(text)
    is_path = text not in _ALWAYS_BRANCHES and (path.is_dir() or path.is_file())
    could_be_ref = HASH.fullmatch(text) or (
        is_ref(text) and not text.endswith((*_ARCHIVE_SUFFIXES, "/")) and not re.fullmatch(r"v?[\d.]+", text)
    )
    typo = _what_was_meant(text, words)
    problem = "is no release or git ref, and there is no such folder or file."
    if could_be_ref and not (is_path and _holds_source(path, project)):
        try:
            source = resolver.ref(text, repository)
        except NoSuchRefError as error:
            if not (is_path or typo):
                raise
            problem = f"names nothing: {error.message}"
        else:
            if not source.unresolved or text in _USUAL_BRANCHES or not (is_path or typo):
                return source
            problem = f"may be mistyped, and cannot be looked up: {source.unresolved}"
    if is_path:
        return resolver.folder(path.resolve()) if path.is_dir() else resolver.archive(path.resolve())
    suggestion = typo or (nccl_catalog().suggestion(text) if project == NCCL else "")
    raise InputError(
        f"{project.setting()} {Address(text)!r} {problem}", suggestion + "Check the spelling and the path."
    )


def _what_was_meant(text: str, words: tuple[str, ...]) -> str:
    """Return a question that suggests the pull request, wheel or keyword that `text` resembles, or else nothing."""
    if match := re.fullmatch(r"(?:pr[- ]?)?#?(\d{1,6})|(?:[\w.-]+/)+pull/(\d+)\S*", text, re.IGNORECASE):
        return f"Did you mean pr:{match[1] or match[2]}? "
    if "wheel" in words and (match := re.fullmatch(r"wheel[-=@ ](\d\S*)|((?:[\d.]+|nightly)\+cu\d+)", text)):
        return f"Did you mean wheel:{match[1] or match[2]}? "
    word, colon, rest = text.partition(":")
    return "" if word in words else did_you_mean(word.lower(), words, cutoff=0.7).replace("?", f"{colon}{rest}?")


def _holds_source(path: Path, project: Project) -> bool:
    assert project.version_file
    if path.is_dir():
        return (path / project.version_file).is_file()
    with contextlib.suppress(SourceError):
        return bool(peek(path, project.version_file))
    return False


def _with_checked_pins(project: Project, request: SourceRequest, *, is_checkout: bool) -> SourceRequest:
    """Validate the request's `commit` and `sha256` pins, and return the request with them in lower case.

    Raises InputError for an incomplete hash, a `sha256` on a checkout, or a `commit` on an archive.
    """
    commit, sha256 = (pin.lower() if pin else None for pin in (request.commit, request.sha256))
    wrong, right = ("sha256", "commit") if is_checkout else ("commit", "sha256")
    if sha256 if is_checkout else commit:
        raise InputError(
            f"{project.setting(wrong)} cannot pin {Address(request.name)}.", f"Use {project.setting(right)}."
        )
    if (pin := commit or sha256) and not (FULL_HASH if is_checkout else _SHA256).fullmatch(pin):
        raise InputError(
            f"{project.setting(right)} {pin!r} is not a whole hash.",
            f"Give all {40 if is_checkout else 64} hexadecimal digits.",
        )
    return msgspec.structs.replace(request, commit=commit, sha256=sha256)


def _repository_and_ref(text: str, project: Project) -> tuple[str, str]:
    """Split URL@REF as pip does. An @ before the host belongs to the URL, and no ref means the default branch."""
    host = re.match(r"\w+://[^/]*|[\w.-]+@[\w.-]+:|", text)
    assert host
    path, _, ref = text[host.end() :].partition("@")
    if "#" in text:
        raise InputError(
            f"{project.setting()} has a # part, which would be ignored.",
            f"Name a folder within the source with {project.setting('subdirectory')}.",
        )
    pull = pull_request(ref)
    ref = pull.ref if pull else ref or "HEAD"
    if not (path and is_ref(ref)) or text.startswith("-"):
        raise InputError(f"{project.setting()} 'git+{Address(text)}' is not a repository and a ref.", _FORMS)
    return host[0] + path, ref


def _version_or_none(text: str) -> Version | None:
    try:
        return Version(text)
    except InvalidVersion:
        return None
