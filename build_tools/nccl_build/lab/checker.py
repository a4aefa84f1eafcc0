"""Checks, before a job starts, that the job will really load the chosen NCCL and can work with it."""

import contextlib
import sys
from collections.abc import Mapping
from pathlib import Path

from nccl_build.binary.blob import reading
from nccl_build.binary.device_code import read_device_code
from nccl_build.binary.elf import read_dynamic
from nccl_build.binary.nccl import identify_nccl
from nccl_build.install.swap.checks import check_fits
from nccl_build.lab.job import Job, nccl_imports
from nccl_build.lab.names import Nccl
from nccl_build.lab.preload import preloading
from nccl_build.machine.gpus import GpuSurvey, survey_gpus
from nccl_build.machine.python import PythonEnvironment
from nccl_build.scan.coverage import coverage_of
from nccl_build.store.layout import StoreLayout
from nccl_build.tasks.progress import Progress
from nccl_build.util.errors import CannotWorkError, InputError
from nccl_build.util.process import capture
from nccl_build.which.conflicts import Conflict
from nccl_build.which.inventory import Inventory, take_inventory
from nccl_build.which.probe import probe_torch
from nccl_build.which.torch_files import TorchFiles

_EACH_NAME_LEADS_TO_IT = """
import ctypes, os, sys
def address(library): return ctypes.cast(library.ncclGetVersion, ctypes.c_void_p).value
ours = address(ctypes.CDLL(sys.argv[1], os.RTLD_NOLOAD))
for name in (None, *sys.argv[2:]):
    if address(ctypes.CDLL(name)) != ours:
        sys.exit(f"{name} still gives another NCCL" if name else "another NCCL comes before it")
"""


class PreloadChecker:
    """Checks that an NCCL can be preloaded into one job, and is compatible with the job's GPUs and packages.

    `torch` is None if the job has no PyTorch that uses NCCL. PyTorch needs an NCCL for its own CUDA major version,
    `required_cuda`. Other packages only have a `preferred_cuda`.
    """

    def __init__(self, job: Job, store: StoreLayout, progress: Progress) -> None:
        self.job, self.store, self.progress = job, store, progress
        self._inventory = take_inventory(job.python) if job.python else None
        self.torch = self._inventory.torch if self._inventory else None
        self.required_cuda = self.torch.cuda if self.torch else None
        self.preferred_cuda = self._inventory.cuda if self._inventory else None

    def environment_for(self, nccl: Nccl) -> dict[str, str]:
        """Return the environment variables that make the job load `nccl`. Raise CannotWorkError if it cannot use it."""
        for program in self.job.programs:
            _check_program(program, nccl)
        warnings = _check_gpus(survey_gpus(), nccl)
        env = preloading(nccl.library, self.job.nccl_copies, self.store)
        if self._inventory:
            warnings += self._check_packages(self._inventory, nccl, env)
        _check_loader(self.job, nccl, env)
        for warning in warnings:
            if warning not in self.progress.warnings:
                self.progress.warn(warning)
        return env

    def _check_packages(self, inventory: Inventory, nccl: Nccl, env: Mapping[str, str]) -> list[str]:
        python = inventory.environment
        cuda = nccl.cuda if inventory.torch else inventory.cuda or nccl.cuda  # Without a torch, any major will do.
        try:
            warnings = check_fits(inventory, nccl.library, nccl.version, cuda.major, tolerates=_lets_start)
            if inventory.torch:
                _check_import(python, inventory.torch, nccl, env)
        except CannotWorkError as error:
            if not self.job.python_was_named:
                error.hint += f"\nThat is the environment of {python.executable}. --python names another, or none."
            raise
        return warnings


def _lets_start(conflict: Conflict) -> bool:
    """Return whether a job may start despite this conflict, because it need not use that package or plugin."""
    return conflict.kind != "requirement" and not (conflict.dependent and conflict.dependent.is_torch)


def _check_program(program: Path, nccl: Nccl) -> None:
    if (imports := nccl_imports(program)) and (missing := imports - read_dynamic(nccl.library).defined):
        raise CannotWorkError(
            f"NCCL {nccl.version} lacks {len(missing)} of the functions that {program} calls, such as {min(missing)}.",
            "Compile that program against the oldest NCCL that you will give it.",
        )
    with contextlib.suppress(InputError):  # A script is no ELF file.
        if own := identify_nccl(program):
            raise CannotWorkError(
                f"{program} has NCCL {own.version} linked into it statically, so no other can serve it.",
                "Link it with the shared library.",
            )


def _check_gpus(survey: GpuSurvey, nccl: Nccl) -> list[str]:
    """Refuse a library that has no code for a visible GPU, and return a warning if the driver looks too old."""
    if gpus := survey.capabilities:
        with reading(nccl.library):
            units = read_device_code(nccl.library).units
        for gpu in gpus:
            # A few of NCCL's kernels are for Blackwell alone, whatever it was built for, so the majority decides.
            coverage = coverage_of(units, gpu, nccl.cuda)
            if len(coverage.missing) > len(coverage.sass | coverage.ptx):
                raise CannotWorkError(
                    f"{nccl.name} has no code for this machine's GPUs of compute capability {gpu}.",
                    f"Take an NCCL that is built for {gpu}, as with --from-source --arch {gpu}. "
                    "If the job does not use those GPUs, hide them with CUDA_VISIBLE_DEVICES.",
                )
    # This is no refusal, because the job may bring a compatibility package that runs a newer CUDA.
    if (driver := survey.driver_cuda) and driver.major < nccl.cuda.major:
        return [f"The driver is for CUDA {driver}, and this NCCL for {nccl.cuda.major}. Try --cuda {driver.major}."]
    return []


def _check_import(python: PythonEnvironment, torch: TorchFiles, nccl: Nccl, env: Mapping[str, str]) -> None:
    probe = probe_torch(python, torch, env)
    if probe.error:
        raise CannotWorkError(
            f"`import torch` fails with {nccl.name}: {probe.error}",
            f"See whether it works as it is: nccl-build which --python {python.executable}",
        )
    if (others := set(probe.mapped) - {nccl.library}) or not probe.mapped:
        raise CannotWorkError(
            f"torch would load NCCL from {min(others, default='elsewhere')}, and not only from {nccl.library}.",
            "Look for it in LD_PRELOAD and /etc/ld.so.preload. A library's path cannot hold a $.",
        )


def _check_loader(job: Job, nccl: Nccl, env: Mapping[str, str]) -> None:
    """Check in a test process that `nccl` is preloaded ahead of any other NCCL.

    Also check that opening another installed copy of NCCL by its path yields `nccl`.
    """
    python = job.python.executable if job.python else sys.executable
    outcome = capture([python, "-I", "-S", "-B", "-c", _EACH_NAME_LEADS_TO_IT, nccl.library, *job.nccl_copies], env=env)
    if not outcome.ok:
        cause = next((line for line in outcome.stderr.splitlines() if "ld.so" in line), outcome.complaint)
        raise CannotWorkError(
            f"{nccl.library} cannot be preloaded: {cause}",
            "Put what it needs on LD_LIBRARY_PATH, and take any other NCCL out of LD_PRELOAD.",
        )
