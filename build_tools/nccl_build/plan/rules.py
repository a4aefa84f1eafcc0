"""Checks the GPU targets and this machine for problems that do not depend on which packages are built."""

import contextlib
import shlex
import shutil

from packaging.version import Version

from nccl_build.cuda.target_spelling import parse_targets
from nccl_build.cuda.targets import Target, torch_arch_list
from nccl_build.machine.gpus import GpuSurvey
from nccl_build.machine.resources import GIB
from nccl_build.plan.diagnostics import Diagnostics
from nccl_build.plan.facts import USUAL_PROGRAMS, Facts, Machine
from nccl_build.plan.toolchain import Requirements, Toolchain, unfit_for_make
from nccl_build.util.errors import InputError
from nccl_build.util.versions import series


def served_gpus(gpus: GpuSurvey, targets: tuple[Target, ...], cuda: Version | None = None) -> list[Target]:
    """Return the compute capabilities of this machine's GPUs that can run code compiled for `targets`.

    A login node may have GPUs that the build is not meant for.
    """
    here = dict.fromkeys(gpu.capability for gpu in gpus.gpus if gpu.capability)
    return [gpu for gpu in here if any(one.serves(gpu, cuda) for one in targets)]


def highest_cuda_major(gpus: GpuSurvey, targets: tuple[Target, ...]) -> int | None:
    """Return the newest major version of CUDA that the driver runs, or None if it is unknown or is not the build's.

    The driver sets no limit on a build that is meant for other machines' GPUs.
    """
    return gpus.driver_cuda.major if gpus.driver_cuda and served_gpus(gpus, targets) else None


def check_targets(facts: Facts, targets: tuple[Target, ...], diagnostics: Diagnostics) -> None:
    """Record an error for GPU targets that nvcc cannot combine, and warn of environment variables that may mislead.

    These are an ignored TORCH_CUDA_ARCH_LIST or the like, and a CUDA_VISIBLE_DEVICES whose order is ambiguous.
    """
    for target in targets:
        if target.suffix == "f" and target.plain.code in {other.code for other in targets}:
            diagnostics.refuse(
                f"nvcc cannot compile for both {target.plain} and {target}.",
                f"Keep one: code for {target} runs on {target.plain} GPUs too.",
            )
    for name, value in facts.machine.arch_variables.items():
        if targets and not _spells(value, targets):
            diagnostics.warn(
                f"{name}={value!r} in the environment is ignored: the targets are {torch_arch_list(targets)}."
            )
    if facts.machine.gpus.order_is_in_doubt and not facts.named_targets:
        diagnostics.warn(
            "CUDA_VISIBLE_DEVICES was read in PCI order, but CUDA puts the fastest of mixed GPUs first. "
            "Set CUDA_DEVICE_ORDER=PCI_BUS_ID, or select by UUID."
        )


def inherited_targets_hint(machine: Machine) -> str:
    """Return a hint to pass the targets of TORCH_CUDA_ARCH_LIST or a similar variable to `--arch`, if one is set."""
    for name, value in machine.arch_variables.items():
        with contextlib.suppress(InputError):
            return f"To take the targets in {name}, add --arch {shlex.quote(torch_arch_list(parse_targets(value)))}. "
    return ""


def _spells(text: str, targets: tuple[Target, ...]) -> bool:
    try:
        return parse_targets(text) == targets
    except InputError:
        return False


def check_machine(facts: Facts, required: Requirements, diagnostics: Diagnostics) -> None:
    """Record an error if a required program or Python.h is missing, or if the store's path would break a makefile."""
    machine, store = facts.machine, facts.store.root
    if required.compiler and (unfit := unfit_for_make(store)):
        diagnostics.refuse(
            f"make cannot take {unfit!r} in the store's path {store}.", "Set NCCL_BUILD_HOME to a plain path."
        )
    for program in required.programs:
        if not (program in machine.programs if program in USUAL_PROGRAMS else shutil.which(program)):
            diagnostics.refuse(f"{program} is not on PATH.", f"Install {program}.")
    if required.python_headers and not facts.python.has_headers:
        diagnostics.refuse(f"{facts.python.include} has no Python.h.", "Install Python's development package.")


def check_platform(machine: Machine, diagnostics: Diagnostics) -> None:
    """Warn if this machine is a Tegra system, which NCCL does not support."""
    if machine.host.tegra:
        diagnostics.warn(
            "This is a Tegra system, where NCCL is unsupported and may need patches of your own (--patch)."
        )


def check_disk(machine: Machine, needed_bytes: int, diagnostics: Diagnostics) -> None:
    """Record an error if the store's disk has less than `needed_bytes` free."""
    if (free := machine.resources.free_disk_bytes) < needed_bytes:
        diagnostics.refuse(
            f"The store's disk has {free / GIB:.1f} GiB free, and this build needs {needed_bytes / GIB:.3g} or more.",
            "Free some space (`nccl-build store prune`), or move the store with NCCL_BUILD_HOME.",
        )


def check_served(gpus: GpuSurvey, targets: tuple[Target, ...], cuda: Version | None, diagnostics: Diagnostics) -> None:
    """Warn if the targets cover none of this machine's GPUs, because the GPU checks then cannot run here."""
    if gpus.gpus and targets and not served_gpus(gpus, targets, cuda):
        diagnostics.warn("The targets do not cover this machine's GPUs, so the GPU checks cannot run here.")


def check_toolchain(
    toolchain: Toolchain, gpus: GpuSurvey, targets: tuple[Target, ...], diagnostics: Diagnostics
) -> None:
    """Record an error if a local GPU would have to run PTX from a CUDA toolkit that is newer than the driver.

    Also warn if the toolkit contains the headers of another NCCL.
    """
    if toolchain.installed and (headers := toolchain.installed.nccl_headers):
        names = ", ".join(header.name for header in headers)
        diagnostics.warn(f"{headers[0].parent} holds another NCCL's {names}; this build's own headers go first.")
    if not (gpus.driver_cuda and gpus.driver_cuda < series(toolchain.cuda)):
        return
    for gpu in served_gpus(gpus, targets, toolchain.cuda):
        if not any(target.sass_runs_on(gpu, toolchain.cuda) for target in targets):
            diagnostics.refuse(
                f"The {gpu} GPU would run from PTX, which a driver for CUDA {gpus.driver_cuda} cannot take from "
                f"CUDA {series(toolchain.cuda)}.",
                f"Add {gpu} to --arch, or update the driver.",
            )
