"""Uses the built-in catalog to tell which PyTorch releases are supported, and which NCCL their wheels can use."""

import re
import shlex

from packaging.version import InvalidVersion, Version

from nccl_build.catalog.releases import nccl_catalog
from nccl_build.catalog.torch import (
    OfficialWheel,
    TorchSeries,
    cuda_of_variant,
    torch_catalog,
    wheels_with_code_for,
)
from nccl_build.plan.context import BuildContext
from nccl_build.plan.diagnostics import Diagnostics
from nccl_build.plan.option import Trait
from nccl_build.plan.settings import as_flags, options_with
from nccl_build.util.errors import CannotWorkError, InputError

_KEPT_IN_A_SWAP = ("nccl", "nccl_commit", "nccl_tree", "prebuilt", "arch", "with_", "python", "cuda", "cxx", "profile")


def series_of(version: Version | None) -> TorchSeries:
    """Return the catalog's entry for a PyTorch version's release series. An unknown version counts as a new one."""
    if series := torch_catalog().series_of(version):
        return series
    oldest = torch_catalog().series[0].version
    raise CannotWorkError(f"PyTorch {version} is too old for this tool.", f"Use {oldest} or later.")


def official_version(text: str, hint: str) -> Version:
    """Parse a version that an official CUDA wheel could have, such as 2.14.1 or 2.14.1+cu126. 2.14 means 2.14.0."""
    try:
        version = Version(text)
    except InvalidVersion:
        raise InputError(f"{text!r} is no PyTorch version.", hint) from None
    if version.local and not cuda_of_variant(version.local):
        raise InputError(f"+{version.local} is no CUDA variant of PyTorch.", hint)
    return Version(re.sub(r"^(\d+\.\d+)(?=\+|$)", r"\1.0", str(version)))


def check_official_pair(wheel: OfficialWheel, nccl: Version, diagnostics: Diagnostics) -> None:
    """Record an error if this NCCL version lacks a function that the official torch wheel imports."""
    if function := wheel.function_missing_from(nccl):
        diagnostics.refuse(
            f"NCCL {nccl} lacks functions that the official torch {wheel.name} needs, such as {function}, "
            "so `import torch` would fail.",
            f"The lowest NCCL that would work is {_lowest_release_for(wheel)}. To have {nccl}, "
            f"build PyTorch from source: nccl-build --nccl {nccl} --torch {wheel.version}",
        )


def swap_command(context: BuildContext, torch: Version | None, nccl: Version | None) -> str | None:
    """Return an nccl-build command that pairs this NCCL with the official wheel of `torch`, to avoid compiling PyTorch.

    Return None if no official wheel can work with this NCCL, toolkit and GPU targets.
    """
    if not (torch and nccl):
        return None
    wheels = wheels_with_code_for(torch, context.targets, context.facts.machine.host.cpu)
    fitting = (one for one in wheels if one.cuda.major == context.compilers.cuda.major)
    if not (wheel := next(fitting, None)) or wheel.function_missing_from(nccl):
        return None
    flags = as_flags(context.settings, *_KEPT_IN_A_SWAP, *(one.name for one in options_with(Trait.OF_NCCL)))
    return shlex.join(["nccl-build", *flags, "--torch", f"wheel:{wheel.name}"])


def _lowest_release_for(wheel: OfficialWheel) -> Version:
    fitting = (one for one in nccl_catalog().releases if one.version >= wheel.lowest_nccl and wheel.cuda in one.cuda)
    return next((release.version for release in fitting), wheel.lowest_nccl)
