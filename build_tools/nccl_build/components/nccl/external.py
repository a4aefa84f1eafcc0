"""Takes an NCCL that was built elsewhere, from a prefix, a library or a wheel."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from nccl_build.binary.blob import reading
from nccl_build.binary.nccl import NcclIdentity, header_version, identify_nccl
from nccl_build.binary.sections import is_elf
from nccl_build.binary.wheel import open_wheel
from nccl_build.components.nccl.defects import known_defects
from nccl_build.components.nccl.entry import nccl_entry
from nccl_build.components.nccl.request import NcclRequest, check_not_compiled
from nccl_build.cuda.targets import Target
from nccl_build.machine.resources import GIB
from nccl_build.plan.context import BuildContext
from nccl_build.plan.diagnostics import Diagnostics
from nccl_build.plan.facts import Facts
from nccl_build.plan.jobs import size_jobs
from nccl_build.plan.keys import digest_of, key_for, key_inputs
from nccl_build.plan.locked import Locked
from nccl_build.plan.nccl import NcclPackage
from nccl_build.plan.package import Estimate, Files, Package, Pins, Request, Row, Work
from nccl_build.plan.settings import Settings
from nccl_build.plan.toolchain import Requirements
from nccl_build.plan.usage import ignore
from nccl_build.plan.workspace import Workspace
from nccl_build.scan.run import scan
from nccl_build.sources.project import NCCL
from nccl_build.sources.working_copy import WorkingCopy
from nccl_build.store.records import BUILD_RECORD, BuildRecord
from nccl_build.tasks.task import Task
from nccl_build.util.errors import InputError, SourceError
from nccl_build.util.files import sha256_of, user_path
from nccl_build.util.records import read_if_intact
from nccl_build.util.versions import allows_major

_LIBRARY = "lib/libnccl.so.2"
_HEADER = "include/nccl.h"
_LIBRARY_IN_A_PREFIX = ("lib/libnccl.so.2", "lib64/libnccl.so.2", "lib/*-linux-gnu/libnccl.so.2", "libnccl.so.2")


def external_request(name: str) -> "ExternalNcclRequest | None":
    """Return a request to use the already built NCCL at the path `name`: an install prefix, a library or a wheel.

    Return None if the path is none of those.
    """
    path = user_path(name).absolute()
    if not _is_built(path):
        return None
    with _files_of(path) as files:
        if not (identity := identify_nccl(files[_LIBRARY])):
            raise InputError(f"{path} is not NCCL: it lacks NCCL's version string.", "Give --nccl a libnccl.so.2.")
        declared = header_version(files[_HEADER]) if _HEADER in files else None
        if declared and declared != identity.version:
            raise InputError(
                f"The library of {path} is NCCL {identity.version}, but the nccl.h beside it is of {declared}.",
                "Give --nccl a prefix whose header and library come from one build.",
            )
        return ExternalNcclRequest(path=path, identity=identity, hashes=_hashes(files))


@dataclass(frozen=True, kw_only=True)
class ExternalNcclRequest(NcclRequest):
    """A request to use the already built NCCL at `path`.

    `hashes` maps each of its files, by the path within an install prefix (such as `lib/libnccl.so.2`), to its SHA-256.
    """

    path: Path
    identity: NcclIdentity
    hashes: dict[str, str]

    @property
    def version(self) -> Version:
        return self.identity.version

    def check_settings(self, settings: Settings, diagnostics: Diagnostics) -> None:
        reason = f"{self.path} is built already"
        check_not_compiled(settings, reason, diagnostics)
        ignore(settings, diagnostics, reason, "prebuilt")

    def check(
        self, facts: Facts, targets: tuple[Target, ...], others: Mapping[str, Request], diagnostics: Diagnostics
    ) -> None:
        super().check(facts, targets, others, diagnostics)
        compiled = [name for name, other in others.items() if other.requirements(targets).compiler]
        if compiled and _HEADER not in self.hashes:
            diagnostics.refuse(
                f"{self.path} has no nccl.h beside it, so {compiled[0]} cannot be compiled against it.",
                "Give --nccl a prefix with include/ and lib/, or a wheel.",
            )
        if targets:
            with _files_of(self.path) as files:
                report = scan(files[_LIBRARY], targets)
            if lacking := [str(one.arch) for file in report.files for one in file.targets if one.coverage == "none"]:
                diagnostics.refuse(
                    f"{self.path} has no code for {', '.join(lacking)}.", "Build it for those GPUs, or change --arch."
                )

    def requirements(self, targets: tuple[Target, ...]) -> Requirements:
        cuda = {f"the NCCL in {self.path}": SpecifierSet(f"=={self.identity.cuda.major}.*")}
        return Requirements(cuda=cuda, disk_bytes=GIB)

    def plan(self, context: BuildContext, planned: Mapping[str, Package], diagnostics: Diagnostics) -> "ExternalNccl":
        major, library = self.identity.cuda.major, self.hashes[_LIBRARY]
        for who, accepted in context.requirements.cuda.items():
            if not allows_major(accepted, major):
                diagnostics.refuse(
                    f"{self.path} is for CUDA {major}, and {who} needs CUDA {accepted}.", "Change one of the two."
                )
        if (pinned := context.locked.downloads.get(str(self.path), library)) != library:
            raise SourceError(
                f"The library of {self.path} has the SHA-256 {library}, not the {pinned} of the lock file.",
                "Restore it, or delete its line under [locked.downloads].",
            )
        inputs = key_inputs(
            {"library": library, "files": digest_of(self.hashes)}, {"cpu": context.facts.machine.host.cpu}
        )
        return ExternalNccl(
            version=self.version,
            key=key_for("nccl", self.version, inputs),
            inputs=inputs,
            lineage=str(self.path),
            cuda_major=major,
            jobs=size_jobs(context.settings.jobs, context.facts.machine.resources, gib_each=0.75),
            defences=(),
            defects=known_defects(self.version, context, diagnostics),
            path=self.path,
            hashes=self.hashes,
        )


@dataclass(frozen=True, kw_only=True)
class ExternalNccl(NcclPackage[None]):
    """Describes an NCCL that is copied into the store from `path`."""

    path: Path
    hashes: dict[str, str]

    def work(self, context: BuildContext) -> Iterator[Work]:
        yield Work("nccl", f"Copy NCCL {self.version} into the store", Estimate(seconds=10, bytes=GIB // 2))

    def rows(self, context: BuildContext) -> Iterator[Row]:
        yield "NCCL", f"{self.version} for CUDA {self.cuda_major}, as built in {self.path}"

    def pins(self, space: Workspace) -> Pins:
        return Pins({"nccl": str(self.path)}, Locked(downloads={str(self.path): self.hashes[_LIBRARY]}))

    def fetch(self, space: Workspace, task: Task) -> None:
        """Do nothing, since this NCCL's files are already on this machine."""

    def public_headers(self, space: Workspace, task: Task) -> Path:
        with _files_of(self.path) as found:
            copy = WorkingCopy(space.scratch(), {name: found[name] for name in found if name.startswith("include/")})
            copy.update()
        return copy.folder / "include"

    def build(self, space: Workspace, fetched: None, files: Files) -> None:
        with space.step("nccl"), _files_of(self.path) as found, nccl_entry(self, space.store) as draft:
            for name, path in found.items():
                (draft.prefix / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, draft.prefix / name)
            if _hashes({name: draft.prefix / name for name in found}) != self.hashes:
                raise SourceError(f"{self.path} has changed since this build began.", "Run the same command again.")
            # If nccl-build compiled this NCCL, keep its record of any patches, --profile dev and --funcs.
            own = read_if_intact(draft.prefix / BUILD_RECORD, BuildRecord)
            if own and own.library_sha256 == self.hashes[_LIBRARY]:
                draft.record.update(patches=own.patches, profile=own.profile, funcs=own.funcs, committed=own.committed)
            draft.record.update(origin={self.path.name: self.hashes[_LIBRARY]})


def _is_built(path: Path) -> bool:
    """Say whether a path holds a finished NCCL, as opposed to its source."""
    if path.is_dir():
        return not (path / str(NCCL.version_file)).exists() and _library_in(path) is not None
    return (path.suffix == ".whl" and path.is_file()) or is_elf(path)


def _library_in(prefix: Path) -> Path | None:
    return next((path for pattern in _LIBRARY_IN_A_PREFIX for path in sorted(prefix.glob(pattern))), None)


@contextlib.contextmanager
def _files_of(path: Path) -> Iterator[dict[str, Path]]:
    """Yield a map of the NCCL files at `path`, from names such as `lib/libnccl.so.2` to their locations on disk.

    If `path` is a wheel, it is extracted to a temporary folder that lasts until the `with` block ends.
    """
    if path.suffix != ".whl" or path.is_dir():
        yield _files_around((_library_in(path) if path.is_dir() else None) or path)
        return
    with tempfile.TemporaryDirectory() as scratch:
        with reading(path), open_wheel(path) as wheel:
            members = [PurePosixPath(name) for name in wheel.names if ".." not in name.split("/")]
            if not (library := next((member for member in members if member.match(f"*/{_LIBRARY}")), None)):
                raise InputError(f"{path} has no {_LIBRARY}.", "Give --nccl a wheel that is laid out as NVIDIA's.")
            for member in members:
                if member.is_relative_to(prefix := library.parents[1]):
                    wheel.extract(str(member), Path(scratch, member.relative_to(prefix)))
                elif member.name.lower().startswith("licen"):
                    wheel.extract(str(member), Path(scratch, "LICENSE.txt"))
        yield _files_around(Path(scratch, _LIBRARY))


def _files_around(library: Path) -> dict[str, Path]:
    """Return an NCCL library and the headers, device libraries and licence installed with it, by relative name.

    Other files in a shared prefix, such as /usr, are left out.
    """
    roots = library.parents[1:3] if library.parent.name.endswith("-linux-gnu") else library.parents[1:2]
    root = next((folder for folder in roots if (folder / "include/nccl.h").exists()), library.parent.parent)
    headers = (file for top in root.glob("include/nccl*") for file in (top, *top.rglob("*")))
    files = {str(file.relative_to(root)): file for file in (*headers, root / "LICENSE.txt", root / BUILD_RECORD)}
    files |= {f"lib/{file.name}": file for file in library.parent.glob("libnccl_device.*")}
    return {name: file for name, file in files.items() if file.is_file()} | {_LIBRARY: library}


def _hashes(files: Mapping[str, Path]) -> dict[str, str]:
    return {name: sha256_of(path) for name, path in sorted(files.items())}
