"""Produces the warnings that `doctor` prints about this machine and about a Python environment."""

import re
from collections.abc import Iterator

from nccl_build.cuda.target_spelling import parse_targets
from nccl_build.machine.gpus import GpuSurvey, describe_missing_mig
from nccl_build.machine.host import Host
from nccl_build.machine.resources import GIB
from nccl_build.which.run import WhichReport


def machine_warnings(host: Host, gpus: GpuSurvey) -> Iterator[str]:
    """Yield a warning for each thing about this machine that is known to trouble NCCL."""
    if gpus.state == "broken-driver":
        yield f"The NVIDIA driver is broken: {gpus.problem}. Reboot, or reinstall it."
    if host.shm_free_bytes is None or host.shm_free_bytes < GIB:
        yield "/dev/shm has under 1 GiB free, so jobs may die of SIGBUS. Give a container --shm-size=8g."
    if host.wsl:
        yield "Under WSL2, NCCL may fail with CUDA error 999. If it does, set NCCL_CUMEM_ENABLE=0."
    if host.tegra:
        yield "NCCL does not support Tegra, and may need patches of your own (--patch)."
    if gpus.without_mig_instance:
        yield f"{describe_missing_mig(gpus.without_mig_instance)}."
    if any(gpu.mig_uuids for gpu in gpus.gpus):
        yield "MIG is on. NCCL can use only one instance of each GPU, apart from an experimental mode from 2.30.3 on."


def environment_warnings(found: WhichReport, gpus: GpuSurvey) -> Iterator[str]:
    """Yield a warning for each installed package or NCCL plugin that cannot work with the loaded NCCL or the GPUs."""
    if found.import_error:
        yield f"`import torch` fails: {found.import_error}"
    elif found.loaded_version and found.compiled_version and found.loaded_version < found.compiled_version:
        yield f"torch loads NCCL {found.loaded_version}, but was built for {found.compiled_version}."
    yield from filter(None, (consumer.problem for consumer in found.consumers))
    yield from filter(None, [found.shared_file, why_torch_cannot_run(found, gpus)])
    yield from (f"With this NCCL, {plugin}." for plugin in found.plugins if not plugin.usable)


def why_torch_cannot_run(found: WhichReport, gpus: GpuSurvey) -> str | None:
    """Return why the installed torch cannot run on this machine's driver or GPUs, or None if no reason is known."""
    if gpus.gpus and gpus.driver_cuda and found.torch_cuda and found.torch_cuda.major > gpus.driver_cuda.major:
        return f"torch {found.torch_version} needs a driver for CUDA {found.torch_cuda.major}, and this one is older."
    if not found.torch_arch_flags:
        return None
    built_for = parse_targets(re.sub(r"compute_\w+", r"\g<0>+PTX", found.torch_arch_flags))
    present = gpus.capabilities
    if lacking := [str(gpu) for gpu in present if not any(each.serves(gpu, found.torch_cuda) for each in built_for)]:
        return f"torch {found.torch_version} has no code for this machine's GPUs of capability {', '.join(lacking)}."
    return None
