"""Implements `--torch installed`: keeps the PyTorch in the user's environment, and replaces only its NCCL."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from nccl_build.binary.device_code import read_device_code
from nccl_build.components.torch.wheel_choice import WheelChooser
from nccl_build.cuda.targets import Target, torch_arch_list
from nccl_build.install.swap import check_swap_early
from nccl_build.machine.python import PythonEnvironment
from nccl_build.plan.context import BuildContext
from nccl_build.plan.diagnostics import Diagnostics
from nccl_build.plan.facts import Facts
from nccl_build.plan.locked import Locked
from nccl_build.plan.nccl import NcclPackage
from nccl_build.plan.package import Files, Package, Pins, Request, Row, Work
from nccl_build.plan.settings import Settings
from nccl_build.plan.toolchain import Requirements
from nccl_build.plan.usage import forbid, ignore
from nccl_build.plan.workspace import Workspace
from nccl_build.scan.coverage import coverage_of
from nccl_build.tasks.task import Task
from nccl_build.util.errors import CannotWorkError, InputError
from nccl_build.util.files import short_digest, text_or_empty


def installed_request(settings: Settings, facts: Facts) -> "InstalledTorchRequest":
    """Return the request to use the torch in the `--python` environment, raising unless it is a CUDA build."""
    python = facts.python
    if not settings.python:
        raise InputError("--torch installed needs an environment.", "Name it with --python.")
    hint = "Install a CUDA build of torch there, or use `--torch wheel` to get one in a new venv."
    if not (torch := python.distribution("torch")):
        raise CannotWorkError(f"There is no torch in {python.prefix}.", hint)
    about = text_or_empty(Path(str(torch.locate_file("torch/version.py"))))
    if not (cuda := re.search(r"^cuda\b.*= *['\"](\d+\.\d+)", about, re.MULTILINE)):
        raise CannotWorkError(f"torch {torch.version} in {python.prefix} is no CUDA build, so it has no NCCL.", hint)
    return InstalledTorchRequest(release=Version(torch.version), cuda=Version(cuda[1]), build=short_digest(about))


def check_has_code(environment: PythonEnvironment, chooser: WheelChooser, diagnostics: Diagnostics) -> None:
    """Record an error if the environment's libtorch_cuda.so lacks most of its kernels for one of the GPU targets."""
    library, torch = environment.site_packages / "torch/lib/libtorch_cuda.so", environment.distribution("torch")
    if not (chooser.targets and torch and library.is_file()):
        return
    code = read_device_code(library)
    # A few kernels are always compiled for some GPUs only, and those of a static NCCL have targets of their own.
    coverages = {target: coverage_of(code.units, target.plain) for target in chooser.targets}
    if lacking := [target for target, found in coverages.items() if len(found.missing) > len(found.sass | found.ptx)]:
        diagnostics.refuse(
            f"torch {torch.version} in {environment.prefix} has no code for {torch_arch_list(lacking)}, "
            "so it would fail with 'no kernel image'.",
            chooser.hint(Version(torch.version)),
        )


@dataclass(frozen=True, kw_only=True)
class InstalledTorchRequest(Request):
    """Holds the request to use the torch that is installed already.

    `build` is a digest of that torch's commit and CUDA version, which its version number may not show.
    """

    name: str = "torch"
    needs: tuple[str, ...] = ("nccl",)
    release: Version
    cuda: Version
    build: str

    @property
    def version(self) -> Version:
        return self.release

    @property
    def compiled_with(self) -> Version:
        return self.cuda

    def check_settings(self, settings: Settings, diagnostics: Diagnostics) -> None:
        forbid(settings, "a stock PyTorch cannot be relinked", "static")
        ignore(settings, diagnostics, "no PyTorch is downloaded", "torch_index")

    def check(
        self, facts: Facts, targets: tuple[Target, ...], others: Mapping[str, Request], diagnostics: Diagnostics
    ) -> None:
        check_has_code(facts.python, WheelChooser(facts, targets, others["nccl"]), diagnostics)

    def requirements(self, targets: tuple[Target, ...]) -> Requirements:
        return Requirements(cuda={f"torch {self.version}": SpecifierSet(f"=={self.cuda.major}.*")})

    def plan(self, context: BuildContext, planned: Mapping[str, Package], diagnostics: Diagnostics) -> "InstalledTorch":
        nccl, settings = planned["nccl"], context.settings
        assert isinstance(nccl, NcclPackage)
        if nccl.version:
            python, rebuilt = context.facts.python, [*settings.with_, *settings.package]
            for warning in check_swap_early(
                python, nccl.version, nccl.cuda_major, force=settings.force, ignoring=rebuilt
            ):
                diagnostics.warn(warning)
        if (locked := context.locked.packages.get("torch", str(self.version))) != str(self.version):
            diagnostics.warn(f"The lock file was written with torch {locked}; this environment has {self.version}.")
        return InstalledTorch(
            name=self.name,
            needs=self.needs,
            version=self.version,
            key=f"{nccl.key}-installed-{self.version}-{self.build}",
            lineage=self.build,
            origin="store",
            cuda_major=self.cuda.major,
        )


@dataclass(frozen=True, kw_only=True)
class InstalledTorch(Package[None]):
    """Represents in the plan the torch that is already installed in the user's environment."""

    cuda_major: int

    def work(self, context: BuildContext) -> list[Work]:
        return []

    def rows(self, context: BuildContext) -> Iterator[Row]:
        yield "PyTorch", f"{self.version}, as installed"

    def json_fields(self, context: BuildContext) -> dict[str, object]:
        return {"torch": {"mode": "installed", "version": self.version, "cuda_major": self.cuda_major}}

    def pins(self, space: Workspace) -> Pins:
        return Pins({"torch": "installed"}, Locked(packages={"torch": str(self.version)}))

    def fetch(self, space: Workspace, task: Task) -> None:
        """Do nothing, because torch is installed already."""

    def build(self, space: Workspace, fetched: None, files: Files) -> None:
        """Do nothing, because torch is installed already."""

    def python_for_builds(self, space: Workspace, task: Task) -> PythonEnvironment:
        return space.context.facts.python
