"""Takes NCCL from NVIDIA's wheel, for `--prebuilt`."""

import platform
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from zipfile import ZipFile

from packaging.version import Version

from nccl_build.catalog.cuda import cuda_catalog
from nccl_build.catalog.releases import nccl_catalog
from nccl_build.components.nccl.defects import known_defects
from nccl_build.components.nccl.defences import describe_defences
from nccl_build.components.nccl.entry import nccl_entry
from nccl_build.components.nccl.newest import newest_wheel
from nccl_build.components.nccl.request import NcclRequest, check_not_compiled
from nccl_build.cuda.targets import Target
from nccl_build.install.wheels import NCCL_PACKAGE, is_whole, unpack_nvidia_wheel
from nccl_build.machine.resources import GIB
from nccl_build.plan.context import BuildContext
from nccl_build.plan.diagnostics import Diagnostics
from nccl_build.plan.facts import Facts, cuda_version_in
from nccl_build.plan.jobs import size_jobs
from nccl_build.plan.keys import key_for, key_inputs
from nccl_build.plan.locked import Locked
from nccl_build.plan.nccl import NcclPackage
from nccl_build.plan.package import Estimate, Files, Package, Pins, Row, Work
from nccl_build.plan.settings import Settings
from nccl_build.plan.toolchain import Requirements
from nccl_build.plan.workspace import Workspace
from nccl_build.sources.resolve import nccl_source
from nccl_build.sources.source import Source, SourceRequest
from nccl_build.tasks.pip import pip
from nccl_build.tasks.task import Task
from nccl_build.util.errors import CannotWorkError, InputError, SourceError
from nccl_build.util.files import sha256_of, staged, text_or_empty

_DOWNLOAD = Estimate(seconds=15, bytes=GIB // 4)
_REPACK = Estimate(seconds=15, bytes=GIB // 2)
_HASH_AS_FETCHED = "sha256"


def wheel_request(name: str, settings: Settings, facts: Facts) -> "NcclWheelRequest":
    """Return the request for NVIDIA's wheel of the release `name`."""
    if not (version := nccl_catalog().resolve_wheel(name, facts.machine.host.cpu)):
        raise InputError("--prebuilt needs a release number.", "Give --nccl one from `nccl-build list`.")
    version, doubt = newest_wheel(name, version, settings)
    source = nccl_source(SourceRequest(name=str(version), mirror=settings.mirror, offline=True), facts.store)
    return NcclWheelRequest(release=version, source=source, doubt=doubt)


@dataclass(frozen=True, kw_only=True)
class NcclWheelRequest(NcclRequest):
    """A request to use NVIDIA's prebuilt wheel of an NCCL release.

    `doubt` is a warning for when the user asked for the newest release and the package index could not confirm which
    that is.
    """

    release: Version
    source: Source
    """The release's source, which is only fetched for a package that is built from it."""
    doubt: str | None = None

    @property
    def version(self) -> Version:
        return self.release

    def check_settings(self, settings: Settings, diagnostics: Diagnostics) -> None:
        check_not_compiled(settings, "--prebuilt compiles no NCCL", diagnostics)
        if self.doubt:
            diagnostics.warn(self.doubt)

    def requirements(self, targets: tuple[Target, ...]) -> Requirements:
        cuda = {f"NCCL {self.version}": nccl_catalog().nearest(self.version).cuda}
        return Requirements(cuda=cuda, disk_bytes=_DOWNLOAD.bytes + _REPACK.bytes)

    def can_use_cuda(self, major: int, facts: Facts) -> bool:
        published = nccl_catalog().wheel_majors(self.version, facts.machine.host.cpu)
        return major in published and super().can_use_cuda(major, facts)

    def plan(self, context: BuildContext, planned: Mapping[str, Package], diagnostics: Diagnostics) -> "PrebuiltNccl":
        facts, major = context.facts, self._cuda_major(context)
        inputs = key_inputs({"wheel": f"nvidia-nccl-cu{major}=={self.version}"}, {"cpu": facts.machine.host.cpu})
        key = key_for("nccl", self.version, inputs)
        return PrebuiltNccl(
            version=self.version,
            key=key,
            inputs=inputs,
            lineage=key,
            cuda_major=major,
            jobs=size_jobs(context.settings.jobs, facts.machine.resources, gib_each=0.75),
            defences=describe_defences(context, self.version, (), off="as NVIDIA's wheel is used unchanged"),
            defects=known_defects(self.version, context, diagnostics),
            release_source=self.source,
            download=facts.store.downloads / f"nvidia-nccl-cu{major}-{self.version}-{platform.machine()}",
        )

    def _cuda_major(self, context: BuildContext) -> int:
        """Choose the CUDA major version of the NCCL wheel to download.

        It is that of the build's toolkit or, if nothing is compiled, the newest that suits the GPU targets and every
        package's CUDA constraint.
        """
        majors = published = nccl_catalog().wheel_majors(self.version, context.facts.machine.host.cpu)
        limits = context.requirements.cuda
        if context.toolchain and context.toolchain.cuda.major in majors:
            return context.toolchain.cuda.major
        if context.settings.cuda:
            asked = cuda_version_in(context.settings.cuda) or context.facts.machine.toolkits[0].version
            majors = [major for major in majors if major == asked.major]
        for major in [] if context.toolchain else majors:
            latest = Version(f"{major}.9")
            has_targets = {target.code for target in context.targets} <= cuda_catalog().codes_of(latest)
            if has_targets and all(latest in accepted for accepted in limits.values()):
                return major
        listed = [f"{who} needs CUDA {accepted}" for who, accepted in limits.items()]
        if context.settings.cuda:
            listed.append(f"--cuda is {context.settings.cuda}")
        raise CannotWorkError(
            f"NVIDIA has wheels of NCCL {self.version} for CUDA {' and '.join(map(str, published))}, and none suits "
            f"these targets and these limits: {'; '.join(listed)}.",
            "Change one of them, or drop --prebuilt.",
        )


@dataclass(frozen=True, kw_only=True)
class PrebuiltNccl(NcclPackage[Path]):
    """Describes an NCCL that is repacked from NVIDIA's wheel, which is kept in the folder `download`."""

    release_source: Source
    download: Path

    @property
    def upstream(self) -> Source:
        return self.release_source

    def work(self, context: BuildContext) -> Iterator[Work]:
        yield Work("fetch", f"NVIDIA's wheel of NCCL {self.version}", _DOWNLOAD, stored=self.download.is_dir())
        yield Work("nccl", f"Repack NCCL {self.version}", _REPACK)

    def rows(self, context: BuildContext) -> Iterator[Row]:
        yield "NCCL", f"{self.version}, NVIDIA's wheel for CUDA {self.cuda_major}"

    def pins(self, space: Workspace) -> Pins:
        entry = space.entry(self.key)
        origin = entry.record.origin if entry else {wheel.name: sha256_of(wheel) for wheel in self._downloaded()}
        return Pins({"nccl": str(self.version), "cuda": str(self.cuda_major)}, Locked(downloads=origin))

    def downloads(self) -> list[Path]:
        return [self.download]

    def fetch(self, space: Workspace, task: Task) -> Path:
        """Download NVIDIA's wheel, unless the store has an intact copy, and return its path."""
        name = f"nvidia-nccl-cu{self.cuda_major}"
        with space.lock(self.download.name):
            if not any(map(_is_intact, self._downloaded())):
                with staged(self.download) as draft:
                    # With ==, a wheel of ours on an extra index would win.
                    arguments = [
                        "download",
                        "--no-deps",
                        "--only-binary=:all:",
                        f"--dest={draft}",
                        f"{name}==={self.version}",
                    ]
                    what = f"Fetching {name} {self.version}"
                    pip(what, arguments, task, offline=space.settings.offline, error=SourceError)
                    (draft / _HASH_AS_FETCHED).write_text(sha256_of(next(draft.glob("*.whl"))))
        wheel = self._downloaded()[0]
        if wheel.name in space.context.locked.downloads:
            _check_against_lock({wheel.name: sha256_of(wheel)}, space.context.locked)
        return wheel

    def public_headers(self, space: Workspace, task: Task) -> Path:
        scratch, include = space.scratch(), NCCL_PACKAGE / "include"
        with ZipFile(self._downloaded()[0]) as wheel:
            wheel.extractall(scratch, [name for name in wheel.namelist() if name.startswith(f"{include}/")])
        return scratch / include

    def build(self, space: Workspace, fetched: Path, files: Files) -> None:
        with space.step("nccl"), nccl_entry(self, space.store) as draft:
            unpack_nvidia_wheel(fetched, draft.prefix)
            draft.record.update(prebuilt=True, origin={fetched.name: sha256_of(fetched)})

    def check_stored(self, space: Workspace) -> None:
        _check_against_lock(space.built(self.name).record.origin, space.context.locked)

    def _downloaded(self) -> list[Path]:
        return sorted(self.download.glob("*.whl"))


def _check_against_lock(hashes: Mapping[str, str], locked: Locked) -> None:
    for name, found in hashes.items():
        if (pinned := locked.downloads.get(name, found)) != found:
            raise SourceError(
                f"{name} has the SHA-256 {found}, not the {pinned} of the lock file.",
                "Check which index pip uses, or delete that line under [locked.downloads].",
            )


def _is_intact(download: Path) -> bool:
    """Return whether a downloaded wheel still has the SHA-256 that was recorded when it was downloaded.

    Stores from early nccl-build versions have no such record, so there the wheel's contents are read and checked
    instead.
    """
    expected = text_or_empty(download.with_name(_HASH_AS_FETCHED))
    return sha256_of(download) == expected if expected else is_whole(download)
