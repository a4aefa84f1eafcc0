"""Reads the catalog of PyTorch: what each series needs, and what its official wheels contain."""

import functools
import re
from collections.abc import Iterable

import msgspec
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from nccl_build.catalog.data import Data, load_data
from nccl_build.cuda.targets import Target
from nccl_build.util.versions import series

_USUAL_CPU = "x86_64"


class Variant(Data, frozen=True):
    """Describes a PyTorch wheel for a non-default CUDA version, which only PyTorch's own index has.

    `gpus` is as in OfficialWheel.
    """

    nccl: Version
    gpus: dict[str, str]


class TorchSeries(Data, frozen=True):
    """Describes what the releases of one series, such as 2.14, need in order to build."""

    version: Version
    cuda: SpecifierSet
    lowest_nccl: Version
    lowest_python: Version
    lowest_gcc: int
    tools: tuple[str, ...]
    variants: dict[str, Variant]
    pre_cxx11_abi: tuple[str, ...] = ()
    """The variants that use libstdc++'s old ABI, unlike a torch that is compiled today."""
    family_targets: bool = True
    """Whether its build understands targets such as 10.0f."""
    sympy: str = "sympy>=1.13.3"
    placeholders: tuple[str, ...] = ()
    """The files that its build expects and that a tarball may lack."""

    def pinned_tools(self, python: Version) -> dict[str, str]:
        """Map the name of each build tool to its pinned version, for building with this version of Python."""
        environment = {"python_version": str(series(python))}
        tools = map(Requirement, sorted([*torch_catalog().tools, *self.tools]))
        return {
            tool.name: str(tool.specifier).removeprefix("==")
            for tool in tools
            if not tool.marker or tool.marker.evaluate(environment)
        }

    @property
    def wheel_cuda(self) -> int:
        """Return the CUDA major of this series' default wheel."""
        return nearest_wheel(self.version).cuda.major

    @property
    def wheel_nccl(self) -> Version:
        """Return the NCCL that this series' default wheel pins."""
        return nearest_wheel(self.version).nccl


class OfficialWheel(Data, frozen=True):
    """Describes the official wheel of one PyTorch release for one CUDA version.

    `requires` has its pins of NVIDIA's libraries, triton and cuda-bindings. `gpus` maps each CPU architecture to the
    GPUs that the wheel has code for, as text such as "8.0 9.0+PTX". The default wheel is the one that PyPI has.
    """

    version: Version
    commit: str
    cuda: Version
    mkl: Version
    gpus: dict[str, str]
    requires: dict[str, SpecifierSet]
    nccl_functions: dict[str, str]
    is_default: bool = True

    @property
    def variant(self) -> str:
        """Return the label of its CUDA version, such as cu126."""
        return f"cu{self.cuda.major}{self.cuda.minor}"

    @property
    def name(self) -> str:
        """Return the version to give `--torch wheel:`, such as 2.14.1 or 2.14.1+cu126."""
        return str(self.version) if self.is_default else f"{self.version}+{self.variant}"

    def targets(self, cpu: str) -> tuple[Target, ...]:
        """Return the GPU targets of this wheel on the CPU architecture `cpu`, or none if that build has no CUDA."""
        return tuple(map(Target.parse, self.gpus.get(cpu, "").split()))

    def lacks_code_for(self, targets: Iterable[Target], cpu: str) -> list[Target]:
        """Return those of `targets` for which this wheel, on the CPU architecture `cpu`, has no usable GPU code."""
        own = self.targets(cpu)
        return [target for target in targets if not any(one.serves(target.plain, self.cuda) for one in own)]

    @property
    def nccl_package(self) -> str:
        """Return the name of the NCCL wheel that it requires."""
        return f"nvidia-nccl-cu{self.cuda.major}"

    @property
    def nccl(self) -> Version:
        """Return the NCCL version that this wheel pins."""
        (pin,) = self.requires[self.nccl_package]
        return Version(pin.version)

    @property
    def lowest_nccl(self) -> Version:
        """Return the first NCCL that has every function that this wheel imports."""
        return max(map(Version, self.nccl_functions))

    def pin(self, package: str) -> SpecifierSet | None:
        """Return this wheel's version requirement on `package`, whose name may hold "{cuda}" for the CUDA major."""
        return self.requires.get(package.format(cuda=self.cuda.major))

    def function_missing_from(self, nccl: Version) -> str | None:
        """Return a function that this wheel imports but the NCCL release `nccl` lacks, or None.

        Such a function makes `import torch` fail.
        """
        return self.nccl_functions[str(self.lowest_nccl)] if nccl < self.lowest_nccl else None


class CompileFailure(Data, frozen=True):
    """Says that these PyTorch and NCCL releases do not compile together for a GPU below some compute capability."""

    torch: SpecifierSet
    nccl: SpecifierSet
    below: Target
    reason: str
    last_nccl_that_works: Version


class TorchCatalog(Data, frozen=True):
    """Holds the content of recipes/torch.toml."""

    repository: str
    wheel_index: str
    python_requirements: tuple[str, ...]
    memory_heavy_sources: tuple[str, ...]
    tools: tuple[str, ...]
    cannot_compile: tuple[CompileFailure, ...]
    tarballs: dict[str, str]
    companions: dict[str, dict[str, Version]]
    series: tuple[TorchSeries, ...]

    def series_of(self, version: Version | None) -> TorchSeries | None:
        """Return the newest PyTorch series that is not newer than `version`, or None if `version` predates them all.

        If `version` is None, return the newest series.
        """
        earlier = [one for one in self.series if version is None or one.version.release <= version.release]
        return earlier[-1] if earlier else None

    def compile_failure(
        self, torch: Version | None, nccl: Version | None, targets: Iterable[Target]
    ) -> CompileFailure | None:
        """Return why this PyTorch is known not to compile against this NCCL for these targets, or None.

        A version that is None counts as a new one.
        """
        lowest = min((target.plain for target in targets), default=None)
        failures = (
            one
            for one in self.cannot_compile
            if (not torch or one.torch.contains(torch, True)) and (not nccl or nccl in one.nccl)
        )
        return next((one for one in failures if lowest and lowest < one.below), None)


@functools.cache
def torch_catalog() -> TorchCatalog:
    """Return the catalog of PyTorch's series."""
    return load_data("torch.toml", TorchCatalog)


@functools.cache
def _default_wheels() -> tuple[OfficialWheel, ...]:
    return load_data("torch-wheels.toml", dict[str, tuple[OfficialWheel, ...]])["wheel"]


def nearest_wheel(version: Version | None) -> OfficialWheel:
    """Return the default (PyPI) wheel of PyTorch `version`, or of the newest release if `version` is None.

    For an unknown release, return the latest known wheel of the same or an earlier series.
    """
    wheels = _default_wheels()
    if version is None:
        return wheels[-1]
    exact = [one for one in wheels if one.version.release == version.release]
    earlier = [one for one in wheels if series(one.version) <= series(version)]
    return (exact or earlier or wheels[:1])[-1]


def release_commits() -> dict[Version, str]:
    """Map each known release to the commit that its official wheel was built from."""
    return {wheel.version: wheel.commit for wheel in _default_wheels()}


def official_wheels(version: Version, cpu: str = _USUAL_CPU) -> list[OfficialWheel]:
    """Return a release's CUDA wheels for this CPU, the default one first. A release that is unknown has none."""
    default, known = nearest_wheel(version), torch_catalog().series_of(version)
    if not known or default.version != Version(version.public):
        return []
    wheels = [default, *(_variant_of(default, name, variant) for name, variant in known.variants.items())]
    return [wheel for wheel in wheels if wheel.targets(cpu)]


def official_wheel(version: Version, cpu: str = _USUAL_CPU) -> OfficialWheel | None:
    """Return the wheel that a version such as 2.14.1 or 2.14.1+cu126 names, or None if it is unknown or has no CUDA."""
    wheels = official_wheels(version, cpu)
    return next((one for one in wheels if (one.variant == version.local if version.local else one.is_default)), None)


def wheels_with_code_for(version: Version, targets: Iterable[Target], cpu: str) -> list[OfficialWheel]:
    """Return those wheels of a release that run on all of `targets`: the default one, then the newest CUDA first."""
    wanted = tuple(targets)
    fitting = [wheel for wheel in official_wheels(version, cpu) if not wheel.lacks_code_for(wanted, cpu)]
    return sorted(fitting, key=lambda wheel: (wheel.is_default, wheel.cuda), reverse=True)


def cuda_of_variant(variant: str) -> Version | None:
    """Return the CUDA version of a wheel variant, such as 12.6 for cu126, or None if it is not a CUDA variant."""
    match = re.fullmatch(r"cu(\d\d)(\d)", variant)
    return Version(f"{match[1]}.{match[2]}") if match else None


def _variant_of(default: OfficialWheel, name: str, variant: Variant) -> OfficialWheel:
    """Derive the description of a wheel for another CUDA version from that of the release's default wheel.

    It is built from the same source, but imports no NCCL function that is newer than the NCCL it pins.
    """
    cuda, functions = cuda_of_variant(name), default.nccl_functions
    assert cuda
    return msgspec.structs.replace(
        default,
        cuda=cuda,
        gpus=variant.gpus,
        requires={f"nvidia-nccl-cu{cuda.major}": SpecifierSet(f"=={variant.nccl}")},
        nccl_functions={since: one for since, one in functions.items() if Version(since) <= variant.nccl},
        is_default=False,
    )


def official_pin(package: str, version: Version | None, cuda_major: int) -> SpecifierSet:
    """Return the version requirement of PyTorch's official wheels on a package such as "nvidia-cudnn-cu{cuda}".

    The package's versions differ between CUDA majors, so the answer comes from the PyTorch release nearest to `version`
    that was built for `cuda_major`.
    """
    wheels = _default_wheels()
    own = wheels.index(nearest_wheel(version))
    pins = {
        (wheel.cuda.major != cuda_major, abs(index - own)): pin
        for index, wheel in enumerate(wheels)
        if (pin := wheel.pin(package))
    }
    return pins[min(pins)]
