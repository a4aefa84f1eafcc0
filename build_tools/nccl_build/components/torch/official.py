"""Implements `--torch wheel`: installs an official PyTorch wheel, whose NCCL the install step then replaces."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from nccl_build.catalog.torch import OfficialWheel, cuda_of_variant, nearest_wheel
from nccl_build.components.torch.companions import companions_advice
from nccl_build.components.torch.installed import check_has_code
from nccl_build.components.torch.pairs import check_official_pair, official_version, series_of
from nccl_build.components.torch.wheel_choice import WheelChooser, labelled
from nccl_build.cuda.targets import Target
from nccl_build.install.environment import check_installable, nccl_distributions
from nccl_build.install.official import has_official_torch, install_official_torch
from nccl_build.install.rollback import restored_on_failure
from nccl_build.install.stack import InstallOptions
from nccl_build.install.swap import check_swap, check_swap_early
from nccl_build.machine.python import PythonEnvironment
from nccl_build.machine.resources import GIB
from nccl_build.plan.context import BuildContext
from nccl_build.plan.diagnostics import Diagnostics
from nccl_build.plan.facts import Facts
from nccl_build.plan.package import Estimate, Files, Package, Pins, Request, Row, Work
from nccl_build.plan.settings import Settings
from nccl_build.plan.toolchain import Requirements
from nccl_build.plan.usage import forbid, ignore
from nccl_build.plan.workspace import Workspace
from nccl_build.tasks.task import Task
from nccl_build.util.process import capture
from nccl_build.which.torch_files import read_torch_files

_NEW_VENV = Estimate(seconds=90, bytes=6 * GIB)
_HOW_TO_WRITE_IT = "Write it like wheel:2.14.1, wheel:2.14.1+cu126 or wheel:nightly."


def official_request(text: str, nccl: Request, facts: Facts) -> "OfficialTorchRequest":
    """Return the request for an official torch wheel, such as 2.14.1, 2.14.1+cu126, nightly or nightly+cu126."""
    release, _, variant = text.partition("+")
    version = None if release == "nightly" else official_version(text, _HOW_TO_WRITE_IT)
    if variant and not version:
        official_version(f"0+{variant}", _HOW_TO_WRITE_IT)
    major = cuda.major if (cuda := cuda_of_variant(variant)) else series_of(version).wheel_cuda
    if version and (wheel := WheelChooser.for_known_gpus(facts, nccl).choose(version)):
        return OfficialTorchRequest(
            asked=str(version), release=labelled(wheel, version), cuda_major=wheel.cuda.major, known=wheel
        )
    return OfficialTorchRequest(asked=str(version or text), release=version, cuda_major=major)


@dataclass(frozen=True, kw_only=True)
class OfficialTorchRequest(Request):
    """Holds the request for an official torch wheel.

    `asked` is a version or "nightly". `release` is the exact version, which is None for a nightly until it is fetched.
    """

    name: str = "torch"
    needs: tuple[str, ...] = ("nccl",)
    asked: str
    release: Version | None
    cuda_major: int
    known: OfficialWheel | None = None
    """The catalog's entry for this wheel, if there is one."""

    @property
    def version(self) -> Version | None:
        return self.release

    @property
    def compiled_with(self) -> Version | None:
        return self.known.cuda if self.known else None

    def check_settings(self, settings: Settings, diagnostics: Diagnostics) -> None:
        forbid(settings, "a stock PyTorch cannot be relinked", "static")
        if self.release and not (self.release.local or self.release.is_devrelease):
            ignore(settings, diagnostics, "a release without a variant comes from pip's own index", "torch_index")

    def check(
        self, facts: Facts, targets: tuple[Target, ...], others: Mapping[str, Request], diagnostics: Diagnostics
    ) -> None:
        chooser = WheelChooser(facts, targets, others["nccl"])
        if not self.asked.startswith("nightly"):
            chooser.check(Version(self.asked), self.known, diagnostics)
        elif not self.release:
            chooser.check_unknown(self.asked, nearest_wheel(None).version, diagnostics)
        if self.known and (nccl := others["nccl"].version):
            check_official_pair(self.known, nccl, diagnostics)

    def requirements(self, targets: tuple[Target, ...]) -> Requirements:
        cuda = {f"torch {self.release or self.asked}": SpecifierSet(f"=={self.cuda_major}.*")}
        return Requirements(cuda=cuda, disk_bytes=_NEW_VENV.bytes)

    def resolve(self, space: Workspace, task: Task, *, is_built: bool) -> "OfficialTorchRequest":
        """For a nightly, install it to learn its version, and return the request with that version filled in."""
        if self.release:
            return self
        venv = space.own_venv(task)
        _install(self.asked, venv, space, task)
        torch = venv.distribution("torch")
        return replace(self, release=Version(torch.version)) if torch else self

    def plan(self, context: BuildContext, planned: Mapping[str, Package], diagnostics: Diagnostics) -> "OfficialTorch":
        wanted = str(self.release or self.asked)
        is_there = bool(context.settings.python and self.release) and has_official_torch(wanted, context.facts.python)
        return OfficialTorch(
            name=self.name,
            needs=self.needs,
            version=self.release,
            key=f"{planned['nccl'].key}-wheel-{wanted}",
            provisional=not self.release,
            lineage=str(self.release if self.known else self.asked),
            origin="store" if is_there else "remote",
            wanted=wanted,
            cuda_major=self.cuda_major,
        )


@dataclass(frozen=True, kw_only=True)
class OfficialTorch(Package[None]):
    """Represents an official torch wheel in the plan.

    `origin` is "store" if the user's environment has it already. The wheel is first installed into the build's own
    venv, so that the user's environment is not touched until all checks have passed.
    """

    wanted: str
    cuda_major: int

    def work(self, context: BuildContext) -> Iterator[Work]:
        yield Work("fetch", f"the official torch {self.wanted}", _NEW_VENV, stored=self.origin == "store")

    def rows(self, context: BuildContext) -> Iterator[Row]:
        yield "PyTorch", f"{self.wanted}, the official wheel"

    def json_fields(self, context: BuildContext) -> dict[str, object]:
        return {"torch": {"mode": "wheel", "version": self.wanted, "cuda_major": self.cuda_major}}

    def pins(self, space: Workspace) -> Pins:
        return Pins({"torch": f"wheel:{self.wanted}"})

    def from_index(self) -> list[str]:
        return [f"torch=={self.wanted}", "numpy"]

    def fetch(self, space: Workspace, task: Task) -> None:
        """Install the official torch, and check before anything is compiled that its NCCL can be replaced by ours."""
        nccl, force = space.plan.nccl, space.settings.force
        assert nccl.version
        environment, diagnostics = self.python_for_builds(space, task), Diagnostics()
        requested = next(request for request in space.plan.requests if request.name == "nccl")
        check_has_code(environment, WheelChooser(space.context.facts, space.context.targets, requested), diagnostics)
        diagnostics.raise_problems()
        check_swap_early(environment, nccl.version, nccl.cuda_major, force=force, ignoring=space.plan.replaces)
        if self._replaces_users_torch(space) and space.plan.has_step("install"):
            check_installable(space.context.facts.python, task)

    def build(self, space: Workspace, fetched: None, files: Files) -> None:
        """Do nothing, as the wheel is built already."""

    def python_for_builds(self, space: Workspace, task: Task) -> PythonEnvironment:
        if self.origin == "store":
            return space.context.facts.python
        venv = space.own_venv(task)
        _install(self.wanted, venv, space, task)
        return venv

    def prepare_install(self, space: Workspace, options: InstallOptions, task: Task) -> InstallOptions:
        environment = space.environment(task)
        if self._replaces_users_torch(space):
            nccl, rebuilt, venv = space.built("nccl"), space.plan.replaces, space.own_venv(task)
            check_swap(venv, nccl, force=options.force, ignoring=rebuilt)
            check_swap(environment, nccl, force=options.force, ignoring=[*rebuilt, "torch"])
            # Only importing the new torch there can show that the swap works, so the old one is kept until then.
            names = [*_differing(environment, venv), *nccl_distributions(environment), *rebuilt]
            space.enter_context(restored_on_failure(environment, names, space.scratch(), task.progress))
            _install(self.wanted, environment, space, task)
        elif not space.settings.python and not (environment.site_packages / "torch/__pycache__").exists():
            # uv compiles no bytecode, and the checks write none, so each of their imports would be a slow one.
            capture([environment.executable, "-c", "import torch"], timeout=None)
        return options

    def advice(self, space: Workspace, environment: PythonEnvironment | None) -> list[str]:
        cuda = read_torch_files(environment).cuda if environment else None
        return companions_advice(space, environment, cuda, compiled=False) if environment and cuda else []

    def _replaces_users_torch(self, space: Workspace) -> bool:
        return bool(space.settings.python) and self.origin != "store"


def _differing(environment: PythonEnvironment, venv: PythonEnvironment) -> Iterator[str]:
    """Yield the distributions in `environment` that installing the same torch as in `venv` could replace or overwrite.

    NVIDIA's wheels for two major versions of CUDA have different names but share some files.
    """
    wanted = {canonicalize_name(found.name): found.version for found in venv.distributions()}
    for found in environment.distributions():
        name = canonicalize_name(found.name)
        if (name in wanted or name.startswith("nvidia-")) and wanted.get(name) != found.version:
            yield name


def _install(version: str, environment: PythonEnvironment, space: Workspace, task: Task) -> None:
    settings = space.settings
    install_official_torch(
        version, environment, space.store, task, offline=settings.offline, index=settings.torch_index
    )
