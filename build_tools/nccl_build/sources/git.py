"""Runs git so that it never prompts, follows the mirror setting, and writes no credentials to disk."""

import os
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urljoin, urlsplit

from nccl_build.util.errors import InputError, SourceError
from nccl_build.util.network import GITHUB, certificate_authority, mirrored
from nccl_build.util.process import capture
from nccl_build.util.secrets import Address

FULL_HASH = re.compile(r"[0-9a-f]{40}")
HASH = re.compile(r"[0-9a-fA-F]{7,40}")
_REF = re.compile(r"\w[\w./+@-]*([~^]\d*)*")


class Head(NamedTuple):
    """Holds a commit's hash, the hash of its tree, and its time in seconds since the epoch."""

    commit: str
    tree: str
    committed: int


class PullRequest(NamedTuple):
    """Holds a pull request's git ref, and its repository if the user gave a whole address."""

    repository: str | None
    ref: str


def is_ref(text: str) -> bool:
    """Return whether `text` could be a branch, a tag or a commit, or an ancestor of one such as `main~5`."""
    return bool(_REF.fullmatch(text)) and ".." not in text


def pull_request(text: str) -> PullRequest | None:
    """Read `pr:N`, `pull/N/head`, `pull/N/merge` or a pull request's web address. Return None for any other text."""
    if match := re.fullmatch(r"pr:#?(\d+)|(?:refs/)?pull/(\d+)(?:/(head|merge))?", text, re.IGNORECASE):
        return PullRequest(None, f"pull/{match[1] or match[2]}/{match[3] or 'head'}")
    if match := re.fullmatch(r"(\w+://.+?)/pull/(\d+)(?:\.diff|\.patch|/[a-z]*/?)?(?:[?#].*)?", text):
        return PullRequest(match[1], f"pull/{match[2]}/head")
    return None


def git_environment(mirror: str | None = None, repository: Address | None = None) -> dict[str, str]:
    """Return the environment to run git in.

    The mirror and the repository's credentials are given as URL rewriting rules. These reach submodules too, and git
    writes only the original URL to disk. So pass git `str(repository)`, which has no credentials.
    """
    env = {
        name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    }
    config = [("core.autocrlf", "false"), ("http.lowSpeedLimit", "1"), ("http.lowSpeedTime", "60")]
    if authority := certificate_authority():
        env.setdefault("GIT_SSL_CAINFO", authority)
    rewritten = {GITHUB: mirrored(GITHUB, mirror)} if mirror else {}
    if rewritten.get(GITHUB, "").startswith("file:"):
        config.append(("protocol.file.allow", "always"))
    if repository and repository.with_credentials != str(repository):
        rewritten[str(repository)] = repository.with_credentials
        rewritten.setdefault(urljoin(str(repository), "/"), urljoin(repository.with_credentials, "/"))
    for original, actual in rewritten.items():
        config.append((f"url.{actual}.insteadOf", original))
        if urlsplit(actual).password:  # The user's credential helper would save it.
            config.append((f"credential.{urljoin(str(Address(actual)), '/')}.helper", ""))
    for index, (key, value) in enumerate(config, start=int(env.get("GIT_CONFIG_COUNT", 0))):
        env |= {
            f"GIT_CONFIG_KEY_{index}": key,
            f"GIT_CONFIG_VALUE_{index}": value,
            "GIT_CONFIG_COUNT": str(index + 1),
        }
    return env | {"GIT_TERMINAL_PROMPT": "0", "GIT_OPTIONAL_LOCKS": "0"}


def ask_git(folder: Path, *arguments: str) -> str | None:
    """Run git in a repository and return its output, or None if it fails."""
    answer = capture(["git", *arguments], cwd=folder, env=git_environment(), timeout=300)
    return answer.stdout.rstrip() if answer.ok else None


def commit_in(folder: Path, ref: str) -> str | None:
    """Return the commit that `ref` names in a repository on this machine, or None if it has no such commit."""
    return ask_git(folder, "rev-parse", "--verify", "--quiet", f"{ref}^{{commit}}") if folder.is_dir() else None


def head_of(folder: Path) -> Head | None:
    """Return the commit that `folder` has checked out, or None if it is not a git checkout."""
    if not ((folder / ".git").exists() and (answer := ask_git(folder, "log", "-1", "--format=%H %T %ct"))):
        return None
    commit, tree, committed = answer.split()[-3:]  # log.showSignature prints more before them.
    return Head(commit, tree, int(committed))


def uncommitted_files(checkout: Path) -> list[str]:
    """Return the files and submodules that differ from the checkout's commit, new files among them."""
    status = ask_git(checkout, "status", "--porcelain", "--untracked-files=normal", "--ignore-submodules=none")
    if status is None:
        raise InputError(f"git cannot read {checkout}.", "Repair the checkout, or give a copy.")
    return [line[3:] for line in status.splitlines()]


def remote_revision(repository: str, ref: str, mirror: str | None) -> str | None:
    """Ask a remote repository which commit `ref` names now. Return its hash, or None if there is no such ref.

    A git server cannot resolve a short hash or an ancestor such as `main~5`. For those, this returns a revision (the
    short hash, or COMMIT~5) that has to be resolved in a clone.
    """
    name = re.split("[~^]", ref)[0]
    names = [f"refs/tags/{name}^{{}}", f"refs/tags/{name}", f"refs/heads/{name}", f"refs/{name}", name]
    listing = _ask_remote(Address(repository), ref, mirror, "ls-remote", names, timeout=30)
    commits = {name: commit for commit, name in map(str.split, listing.splitlines())}
    if tip := next((commits[name] for name in names if name in commits), None):
        return tip + ref.removeprefix(name)
    return ref if HASH.fullmatch(name) else None


def remote_commit(repository: Address, revision: str, mirror: str | None, scratch: Path) -> str | None:
    """Resolve a short hash or a revision such as COMMIT~5 to a full hash, in a treeless clone of the repository."""
    _ask_remote(repository, revision, mirror, "clone --bare --filter=tree:0", [str(scratch)], timeout=900)
    return commit_in(scratch, revision)


def _ask_remote(
    repository: Address, ref: str, mirror: str | None, command: str, arguments: list[str], *, timeout: int
) -> str:
    env = git_environment(mirror, repository)
    answer = capture(["git", *command.split(), "--", str(repository), *arguments], env=env, timeout=timeout)
    if not answer.ok:
        raise SourceError(
            f"Cannot ask {repository} about {ref!r}: {answer.complaint}",
            "Check the address and the network, or give --mirror, a folder or an archive.",
        )
    return answer.stdout
