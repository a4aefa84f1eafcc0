"""Implements `verify`: runs every check on a Python environment, or on an NCCL prefix."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import msgspec
from packaging.version import Version

from nccl_build.cuda.target_spelling import named_targets, parse_targets
from nccl_build.cuda.targets import Target
from nccl_build.machine.gpus import GpuSurvey, survey_gpus
from nccl_build.machine.host import describe_host
from nccl_build.store.entries import Store
from nccl_build.store.records import BuildRecord, InstallRecord, build_record_of, install_record_of
from nccl_build.tasks.progress import Progress
from nccl_build.util.errors import CannotWorkError, InputError, explaining_os_errors
from nccl_build.util.files import sha256_of, user_path
from nccl_build.verify.check import Check, failures
from nccl_build.verify.checks import consumers, pairing, provenance
from nccl_build.verify.checks.kernels import KernelScan, KernelScanner
from nccl_build.verify.checks.library import NcclPrefix
from nccl_build.verify.checks.packages import check_packages
from nccl_build.verify.checks.plugins import check_plugins
from nccl_build.verify.checks.settings import check_settings
from nccl_build.verify.diagnosis import a_switch_could_help, diagnose
from nccl_build.verify.ranks.gpus import GpuChoice, check_driver, check_platform, check_shared_memory, choose_gpus
from nccl_build.verify.ranks.nodes import Nodes
from nccl_build.verify.ranks.programs import LibraryProgram, Program, TorchProgram
from nccl_build.verify.ranks.suite import DEFAULT_TIMEOUT, GpuSuite
from nccl_build.verify.report import VerifyReport
from nccl_build.which.environment import find_environment
from nccl_build.which.plugins import find_plugins
from nccl_build.which.run import NcclCopy, WhichReport, which_in

Arch = str | Sequence[Target] | None

_DECLINED = GpuChoice(obstacle="--no-gpu was given")
_GLOO_RANKS = 2


@explaining_os_errors()
def verify(
    python: str | Path | None = None,
    arch: Arch = None,
    *,
    no_gpu: bool = False,
    offline: bool = False,
    backend: Literal["nccl", "gloo"] = "nccl",
    ranks: int | None = None,
    nodes: Nodes | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    retry: bool = True,
    cuobjdump: Path | None = None,
    progress: Progress | None = None,
    store: Store | None = None,
    imported: WhichReport | None = None,
) -> VerifyReport:
    """Check the NCCL of an environment, and every package there that uses it. PyTorch need not be among them.

    `python` is chosen as for `which`. `arch` is spelled as for `--arch`, and defaults to this machine's GPUs, then
    the build's record, then torch's own list. `ranks` is the number on this node, and defaults to one for each GPU
    that the targets serve. `timeout` is the deadline of each run, in seconds. `imported` is what `which` has just
    found there, and saves importing torch again. The ranks' logs go into `store`.

    A failed check is reported, not raised. Raises CannotWorkError if nothing in the environment is or uses NCCL.
    """
    if backend not in ("nccl", "gloo"):
        raise InputError(f"There is no backend {backend!r}.", "Use nccl or gloo.")
    progress, store, survey = progress or Progress(), store or Store.default(), survey_gpus()
    targets = targets_of(arch, survey)
    environment = find_environment(python, progress)
    progress.note("Finding the packages that use NCCL.")
    found = imported or which_in(environment)
    if not found.torch_version and (nodes or backend == "gloo"):
        raise CannotWorkError(
            f"Several nodes and --backend gloo need PyTorch, and {pairing.NO_TORCH}.",
            "Leave those options out, to check this node's GPUs.",
        )
    installed = install_record_of(environment.prefix)
    record, record_check = provenance.check_record(found, installed)
    targets = targets or _targets_built_for(record, found.torch_arch_flags or "")
    cuda_versions = [found.torch_cuda, found.loaded.cuda if found.loaded else None]
    declined = no_gpu or backend == "gloo"
    gpus = _DECLINED if declined else choose_gpus(survey, targets, ranks, next(filter(None, cuda_versions), None))

    progress.note("Scanning kernels.")
    scanner = KernelScanner(
        targets=targets,
        offline=offline,
        cuobjdump=cuobjdump,
        store=store,
        record=record if record_check.status == "pass" else None,
        torch_cuda=found.torch_cuda,
    )
    checks: list[Check | KernelScan] = [
        pairing.check_import(found),
        pairing.check_identity(found, installed),
        pairing.check_symbols(found),
        consumers.check_extensions(found),
        consumers.check_copies(found),
        check_plugins(found.plugins),
        check_settings(found.loaded_path if found.loaded_version else None, found.plugins),
        consumers.check_requirements(found),
        record_check,
        *provenance.check_completeness(record, found.torch_version or ""),
        *_kernel_scans(scanner, found, installed),
        *check_packages(environment, found.loaded_path, scanner),
        *_host_checks(survey, gpus, cuda_versions),
    ]

    program: Program
    if found.loaded_path and not found.torch_version:
        program = LibraryProgram(found.loaded_path)
    else:
        program = TorchProgram(
            python=found.python, backend=backend, fingerprint=_fingerprint(found.loaded), nodes=nodes, timeout=timeout
        )
    suite = _suite(program, timeout, progress, store, retry=retry and backend == "nccl")
    if found.import_error:
        suite.skip("torch does not import")
    elif not found.loaded_version:
        suite.skip("there is no NCCL to run")
    elif backend == "gloo":
        suite.run_over_gloo(ranks or _GLOO_RANKS)
    else:
        _run_on(gpus, suite, record)
    checks = [_without_repeats(check, progress) for check in checks]
    return _report(checks, suite, gpus, targets, found.compiled_version, found.loaded_version, found.loaded_path)


@explaining_os_errors()
def verify_library(
    prefix: str | Path,
    arch: Arch = None,
    *,
    no_gpu: bool = False,
    offline: bool = False,
    ranks: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    retry: bool = True,
    cuobjdump: Path | None = None,
    progress: Progress | None = None,
    store: Store | None = None,
) -> VerifyReport:
    """Check the NCCL in `prefix`, which holds include/nccl.h and lib/libnccl.so.2, with no Python environment.

    Its GPU checks need only CUDA's driver. The other arguments are those of `verify`.
    """
    progress, store, survey = progress or Progress(), store or Store.default(), survey_gpus()
    targets = targets_of(arch, survey)
    nccl = NcclPrefix(user_path(prefix).resolve())
    record = build_record_of(nccl.library)
    if not (targets := targets or (record.targets if record else ())):
        raise InputError("With no GPU and no build record, the targets are unknown.", "Name them with --arch.")
    gpus = _DECLINED if no_gpu else choose_gpus(survey, targets, ranks, nccl.identity.cuda)

    progress.note("Scanning kernels.")
    scanner = KernelScanner(targets=targets, offline=offline, cuobjdump=cuobjdump, store=store)
    checks: list[Check | KernelScan] = [
        nccl.check_identity(),
        nccl.check_symbols(),
        check_plugins(plugins := find_plugins(nccl.library)),
        check_settings(nccl.library, plugins),
        provenance.check_build_record(sha256_of(nccl.library), record, nccl.archive),
        *provenance.check_completeness(record),
        scanner.scan("nccl-kernels", nccl.library, cross_check=True),
    ]
    if record and nccl.archive:  # Our builds have an archive only on request. Someone else's may never be linked.
        checks.append(scanner.scan("archive-kernels", nccl.archive, cross_check=False).check())
    checks += _host_checks(survey, gpus, [nccl.identity.cuda])
    suite = _suite(LibraryProgram(nccl.library), timeout, progress, store, retry=retry)
    _run_on(gpus, suite, record)
    return _report(checks, suite, gpus, targets, nccl.header_version, nccl.identity.version, nccl.library)


def targets_of(arch: Arch, survey: GpuSurvey) -> tuple[Target, ...]:
    """Return the targets that `arch` names, or if it is left out, those of this machine's GPUs."""
    if arch is None or not (arch or isinstance(arch, str)):
        return survey.capabilities
    return named_targets(arch) or survey.targets()


def _kernel_scans(scanner: KernelScanner, found: WhichReport, installed: InstallRecord | None) -> Iterator[KernelScan]:
    static = found.linkage == "static"
    if not static:
        yield scanner.scan("nccl-kernels", found.loaded_path, cross_check=True)
    if found.torch_library:  # cuobjdump needs gigabytes of memory for an official torch, so it reads only ours.
        built_here = bool(installed and installed.torch_from_source)
        yield scanner.scan("torch-kernels", found.torch_library, cross_check=static or built_here)


def _without_repeats(check: Check | KernelScan, progress: Progress) -> Check | KernelScan:
    """Drop a check's advice if an earlier step of the same command has given it already."""
    if isinstance(check, Check) and check.advice in (*progress.warnings, *progress.advice):
        return msgspec.structs.replace(check, advice=None)
    return check


def _targets_built_for(record: BuildRecord | None, torch_arch_flags: str) -> tuple[Target, ...]:
    """Return the GPU targets that NCCL was built for, or without a build record those that torch was built for.

    For a prebuilt NCCL, keep only the targets that torch has too, unless they have none in common.
    """
    sass = [flag for flag in torch_arch_flags.split() if flag.startswith("sm_")]
    of_torch = parse_targets(" ".join(sass)) if sass else ()
    if record and (record.prebuilt or record.origin):
        return tuple(target for target in record.targets if target in of_torch) or record.targets
    return (record.targets if record else ()) or of_torch


def _fingerprint(nccl: NcclCopy | None) -> str:
    return f"{nccl.version}+cuda{nccl.cuda} (sha256 {nccl.sha256[:16]})" if nccl else "no NCCL"


def _host_checks(survey: GpuSurvey, gpus: GpuChoice, cuda_versions: list[Version | None]) -> list[Check]:
    host = describe_host()
    return [
        check_driver(survey, cuda_versions, in_use=bool(gpus.ranks)),
        check_shared_memory(host, gpus.ranks),
        check_platform(host),
    ]


def _suite(program: Program, timeout: float, progress: Progress, store: Store, *, retry: bool) -> GpuSuite:
    worth_retrying = a_switch_could_help if retry else lambda _: False
    return GpuSuite(
        program=program, layout=store.layout, timeout=timeout, worth_retrying=worth_retrying, announce=progress.note
    )


def _run_on(gpus: GpuChoice, suite: GpuSuite, record: BuildRecord | None) -> None:
    if gpus.obstacle:
        suite.skip(gpus.obstacle)
    else:
        suite.run(gpus, provenance.checks_left_out(record))


def _report(
    without_gpu: list[Check | KernelScan],
    suite: GpuSuite,
    gpus: GpuChoice,
    targets: tuple[Target, ...],
    compiled: Version | None,
    loaded: Version | None,
    path: Path | None,
) -> VerifyReport:
    tested_on = gpus.capability if suite.passed("smoke-test") else None
    checks = [each.check(tested_on) if isinstance(each, KernelScan) else each for each in without_gpu] + suite.checks
    scans = [each for each in without_gpu if isinstance(each, KernelScan)]
    scanned = [finding for each in scans for finding in each.findings_for(gpus.capability)]
    return VerifyReport(
        status="fail" if failures(checks) else "incomplete" if suite.not_run else "pass",
        not_run=suite.not_run,
        untested=suite.untested,
        compiled_version=compiled,
        loaded_version=loaded,
        loaded_path=path,
        arch=targets,
        checks=tuple(checks),
        diagnosis=diagnose(checks, suite, scanned),
    )
