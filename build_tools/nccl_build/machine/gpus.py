"""Asks NVML about the GPUs and their driver."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal

import msgspec
import pynvml
from packaging.version import Version

from nccl_build.cuda.targets import Target, normalized
from nccl_build.util.errors import CannotWorkError

_KERNEL_MODULE = Path("/proc/driver/nvidia/version")
_NAME_TARGETS = "name the targets, as in --arch 9.0 or --arch h100"


class Gpu(msgspec.Struct, frozen=True, kw_only=True):
    """Describes one GPU. A field is None if NVML does not report it. A GPU with MIG instances counts as one GPU."""

    index: int
    name: str | None
    uuid: str | None
    capability: Target | None
    memory_bytes: int | None
    mig_uuids: tuple[str, ...] = ()


class GpuSurvey(msgspec.Struct, frozen=True, kw_only=True):
    """Describes the driver and the `gpus` that CUDA can use. Unless the state is "ok", `problem` says why not."""

    state: Literal["ok", "no-gpu", "broken-driver"]
    problem: str | None = None
    driver: str | None = None
    driver_cuda: Version | None = None
    gpus: tuple[Gpu, ...] = ()
    hidden: tuple[Gpu, ...] = ()
    """The GPUs that CUDA_VISIBLE_DEVICES leaves out."""
    without_mig_instance: tuple[int, ...] = ()
    """The indices of GPUs on which MIG is on and this process sees no instance. CUDA cannot use them."""
    order_is_in_doubt: bool = False
    """Whether CUDA_VISIBLE_DEVICES picks among mixed models by index, which CUDA may count in another order."""

    @property
    def capabilities(self) -> tuple[Target, ...]:
        """The compute capabilities that the driver tells for the `gpus`, sorted and without duplicates."""
        return normalized(gpu.capability for gpu in self.gpus if gpu.capability)

    def targets(self) -> tuple[Target, ...]:
        """Return the targets that `--arch auto` stands for. Raises CannotWorkError if they cannot be known."""
        if self.state == "broken-driver":
            raise CannotWorkError(
                f"The NVIDIA driver is broken: {self.problem}.",
                f"Reboot or reinstall the driver, or {_NAME_TARGETS}.",
            )
        if self.state == "no-gpu":
            raise CannotWorkError(f"No GPU found: {self.problem}.", f"To build for other machines, {_NAME_TARGETS}.")
        if silent := [str(gpu.index) for gpu in self.gpus if gpu.capability is None]:
            raise CannotWorkError(
                f"The driver does not tell the compute capability of GPU {', '.join(silent)}.",
                f"Instead of auto, {_NAME_TARGETS}.",
            )
        return self.capabilities


def survey_gpus() -> GpuSurvey:
    """Describe the GPUs and the driver. A missing or broken driver is reported in `state`, and raises nothing."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        return _without_nvml(error)
    try:
        return _survey()
    except pynvml.NVMLError as error:
        return GpuSurvey(state="broken-driver", problem=f"NVML says '{error}'")
    finally:
        _optional(pynvml.nvmlShutdown)


def describe_missing_mig(indices: Iterable[int]) -> str:
    """Return a clause that says that these GPUs are in MIG mode without an instance for CUDA to use, and what to do."""
    return (
        f"MIG is enabled on GPU {', '.join(map(str, indices))}, but there is no MIG instance to use "
        "(create one with `nvidia-smi mig`, or turn MIG off with `nvidia-smi -mig 0`)"
    )


def _without_nvml(error: Any) -> GpuSurvey:
    absent = error.value in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
    if error.value == pynvml.NVML_ERROR_NO_PERMISSION:
        return GpuSurvey(state="no-gpu", problem="this process has no permission to use the driver")
    if not absent:
        return GpuSurvey(state="broken-driver", problem=f"NVML says '{error}'")
    if _KERNEL_MODULE.exists():
        problem = f"its kernel module is loaded, but NVML says '{error}' (a container needs --gpus)"
        return GpuSurvey(state="broken-driver", problem=problem)
    return GpuSurvey(state="no-gpu", problem="no NVIDIA driver is loaded")


def _survey() -> GpuSurvey:
    installed, lost, forbidden, without_mig_instance = [], {}, 0, []
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            if gpu := _describe(index):
                installed.append(gpu)
            else:
                without_mig_instance.append(index)
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_NO_PERMISSION:  # Slurm hides GPUs so. CUDA does not count them.
                forbidden += 1
                continue
            installed.append(_nameless(index))
            lost[index] = error
    selection = os.environ.get("CUDA_VISIBLE_DEVICES")
    visible = installed if selection is None else visible_gpus(installed, selection)
    # A lost GPU has no UUID, so a selection that finds nothing may have meant that one.
    for gpu in visible or (installed if selection else ()):
        if gpu.index in lost:
            return GpuSurvey(state="broken-driver", problem=f"of GPU {gpu.index}, NVML says '{lost[gpu.index]}'")
    problem = None
    if installed and not visible:
        effect = "repeats a GPU, which hides them all" if _repeats(selection or "") else "hides them all"
        problem = f"CUDA_VISIBLE_DEVICES={selection!r} {effect}"
    elif without_mig_instance and not visible:
        problem = describe_missing_mig(without_mig_instance)
    elif not visible:
        problem = "this process has no permission to use any" if forbidden else "the driver lists none"
    # The _v2 call asks libcuda, which a forward compatibility package can make newer than the kernel's driver.
    cuda = _optional(pynvml.nvmlSystemGetCudaDriverVersion_v2) or _optional(pynvml.nvmlSystemGetCudaDriverVersion)
    return GpuSurvey(
        state="ok" if visible else "no-gpu",
        problem=problem,
        driver=_optional(pynvml.nvmlSystemGetDriverVersion),
        driver_cuda=Version(f"{cuda // 1000}.{cuda % 1000 // 10}") if cuda else None,
        gpus=tuple(visible),
        hidden=tuple(gpu for gpu in installed if gpu not in visible),
        without_mig_instance=tuple(without_mig_instance),
        order_is_in_doubt=len(visible) < len(installed)
        and len({gpu.capability for gpu in installed}) > 1
        and any(entry.strip().isdecimal() for entry in (selection or "").split(","))
        and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID",
    )


def visible_gpus(installed: list[Gpu], selection: str) -> list[Gpu]:
    """Return the GPUs that a value of CUDA_VISIBLE_DEVICES selects.

    Like CUDA, this stops at the first entry that does not name exactly one GPU. Indices count the GPUs that the process
    may use, in PCI order.
    """
    visible: list[Gpu] = []
    entries = [entry.strip() for entry in selection.split(",")]
    for count, entry in enumerate(entries, start=1):
        named = [gpu for position, gpu in enumerate(installed) if _names(entry, gpu, position)]
        if len(named) != 1:
            break
        if _repeats(",".join(entries[:count])):
            return []
        if named[0] not in visible:  # Two MIG slices can name one GPU.
            visible.append(named[0])
    return visible


def _repeats(selection: str) -> bool:
    entries = [entry.strip() for entry in selection.split(",")]
    return len(set(entries)) < len(entries)


def _names(entry: str, gpu: Gpu, position: int) -> bool:
    if entry.isdecimal():
        return int(entry) == position
    if entry.startswith("MIG-GPU-"):  # Drivers before 470 write MIG-<GPU's UUID>/<instance>/<instance>.
        entry = entry.removeprefix("MIG-").partition("/")[0]
    uuids = (gpu.uuid or "", *gpu.mig_uuids)
    return entry.startswith(("GPU-", "MIG-")) and any(uuid.startswith(entry) for uuid in uuids)


def _nameless(index: int) -> Gpu:
    return Gpu(index=index, name=None, uuid=None, capability=None, memory_bytes=None)


def _describe(index: int) -> Gpu | None:
    """Describe one GPU, or return None if MIG is on and it has no instance.

    Raises NVMLError for a GPU that is lost, or that this process may not use.
    """
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    capability = _optional(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
    memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
    slots = range(_optional(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0)
    slices = [_optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot) for slot in slots]
    current_mode, _ = _optional(pynvml.nvmlDeviceGetMigMode, handle) or (None, None)
    if current_mode == pynvml.NVML_DEVICE_MIG_ENABLE and not any(slices):
        return None
    return Gpu(
        index=index,
        name=_optional(pynvml.nvmlDeviceGetName, handle),
        uuid=_optional(pynvml.nvmlDeviceGetUUID, handle),
        capability=Target(*capability) if capability else None,
        memory_bytes=memory.total if memory else None,
        mig_uuids=tuple(_optional(pynvml.nvmlDeviceGetUUID, piece) or "" for piece in slices if piece),
    )


def _optional(query: Callable[..., Any], *arguments: object) -> Any:
    """Return the answer to an NVML query, or None if the driver or the GPU does not support it."""
    try:
        return query(*arguments)
    except UnicodeDecodeError:  # Some WSL drivers give garbage for a name.
        return None
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
            raise
        return None
