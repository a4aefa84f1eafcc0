"""Plans a PyTorch build from source: checks its version constraints, and works out its variables and store key."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import msgspec
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from nccl_build.catalog.releases import nccl_catalog
from nccl_build.catalog.torch import TorchSeries, nearest_wheel, torch_catalog
from nccl_build.components import sources
from nccl_build.components.outside import outside_inputs
from nccl_build.components.toolkit.tools import machine_inputs
from nccl_build.components.torch.compiled.features import Features, plan_features
from nccl_build.components.torch.compiled.package import DISK_BYTES, CompiledTorch
from nccl_build.components.torch.pairs import series_of, swap_command
from nccl_build.cuda.targets import Target, torch_arch_list
from nccl_build.plan.context import BuildContext
from nccl_build.plan.diagnostics import Diagnostics
from nccl_build.plan.facts import Facts
from nccl_build.plan.jobs import size_jobs
from nccl_build.plan.keys import digest_of, key_for, key_inputs, prefixed
from nccl_build.plan.package import Package, Request
from nccl_build.plan.settings import Settings
from nccl_build.plan.toolchain import Requirements
from nccl_build.plan.usage import forbid, ignore
from nccl_build.plan.workspace import Workspace
from nccl_build.sources.patches import Diff, patch_hashes, read_patch
from nccl_build.sources.resolve import torch_source
from nccl_build.sources.source import Source
from nccl_build.sources.torch_checkout import pinned_nccl
from nccl_build.tasks.task import Task
from nccl_build.util.errors import InputError
from nccl_build.util.files import short_digest, text_or_empty
from nccl_build.util.versions import series

_GIB_A_JOB = 2.5
_GIB_A_MEMORY_HEAVY_JOB = 5
_MOST_TARGETS_THAT_LINK = 6
_NEWEST_BRANCHES = ("main", "nightly")
_NCCL_ASSERTION = "torch/csrc/distributed/c10d/NCCLUtils.hpp"
_CUDA_ASSERTION = "cmake/public/cuda.cmake"


def checkout_request(name: str, settings: Settings, facts: Facts) -> "TorchSourceRequest":
    """Return the request to compile PyTorch from `name`, which is a release, a git ref, a folder or an archive."""
    named = sources.named_in(settings, "torch", name)
    source = sources.with_stored_version(torch_source(named, facts.store), facts)
    patches = tuple(read_patch(patch, source, named, facts.store) for patch in settings.torch_patch)
    return TorchSourceRequest(source=source, limits=_limits_of(source), patches=patches)


@dataclass(frozen=True, kw_only=True)
class TorchSourceRequest(Request):
    """Holds the user's request to compile PyTorch from `source`.

    `limits` are the CUDA, NCCL, Python and GCC versions that it supports, from the catalog or the source's own files.
    """

    name: str = "torch"
    needs: tuple[str, ...] = ("nccl",)
    source: Source
    limits: TorchSeries
    patches: tuple[Diff, ...]

    @property
    def version(self) -> Version | None:
        return self.source.version

    @property
    def _title(self) -> str:
        return f"PyTorch {self.version or self.source.ref}"

    def check_settings(self, settings: Settings, diagnostics: Diagnostics) -> None:
        sources.check_source(self.source, settings, diagnostics)
        ignore(settings, diagnostics, "no official PyTorch is downloaded", "torch_index")
        if settings.editable:
            forbid(settings, "--editable builds in your checkout, which is never patched", "torch_patch")
            if self.source.kind != "folder":
                raise InputError("--editable needs a checkout.", "Give --torch its folder, or run the command in it.")

    def requirements(self, targets: tuple[Target, ...]) -> Requirements:
        return Requirements(
            cuda={self._title: self.limits.cuda},
            preferred_cuda=nearest_wheel(self.version).cuda,
            compiler=True,
            libraries=True,
            python_headers=True,
            lowest_gcc=self.limits.lowest_gcc,
            programs=("git",) if self.patches else (),
            disk_bytes=DISK_BYTES,
        )

    def check(
        self, facts: Facts, targets: tuple[Target, ...], others: Mapping[str, Request], diagnostics: Diagnostics
    ) -> None:
        limits, python, nccl = self.limits, facts.python, others["nccl"].version
        for target in targets:
            if target.suffix == "f" and not limits.family_targets:
                diagnostics.refuse(
                    f"PyTorch {limits.version} does not know family targets such as {target}.",
                    f"Use {target.plain}, or a newer PyTorch.",
                )
        if nccl and nccl < limits.lowest_nccl:
            diagnostics.refuse(
                f"{self._title} needs NCCL {limits.lowest_nccl} or later, not {nccl}.",
                f"Use a newer NCCL, or --torch {nccl_catalog().nearest(nccl).torch}.",
            )
        if python.version < limits.lowest_python:
            diagnostics.refuse(
                f"{self._title} needs Python {limits.lowest_python} or later.", "Name a newer one with --python."
            )
        if len(targets) > _MOST_TARGETS_THAT_LINK:
            diagnostics.warn(f"With {len(targets)} targets, PyTorch may overflow its relocations at the last link.")
        self._check_that_it_compiles(nccl, targets, diagnostics)

    def resolve(self, space: Workspace, task: Task, *, is_built: bool) -> "TorchSourceRequest":
        source = sources.resolve(self.source, space, task, is_built=is_built)
        return replace(self, source=source, limits=_limits_of(source))

    def plan(self, context: BuildContext, planned: Mapping[str, Package], diagnostics: Diagnostics) -> CompiledTorch:
        settings, facts, source, nccl = context.settings, context.facts, self.source, planned["nccl"]
        sources.check_locked_patches(context.locked, self.patches)
        self._warn_of_another_nccl(nccl.version, diagnostics)
        features = plan_features(context, source, diagnostics)
        variables = _variables(context, features)
        tools = {
            name: context.locked.packages.get(name, pin)
            for name, pin in self.limits.pinned_tools(facts.python.version).items()
        }
        outside = outside_inputs(settings.torch_env, context.compilers)
        machine = machine_inputs(context, libraries=True)
        inputs = key_inputs(
            {
                "source": source.identity,
                "version": self.version if source.kind == "folder" else None,
                "patches": patch_hashes(self.patches),
                "nccl": nccl.key,
                **prefixed("torch-env", settings.torch_env),
                "profile": settings.profile,
                "static": settings.static,
                "editable": settings.editable,
            },
            {
                **machine,
                "python": facts.python.abi,
                "libraries": digest_of(features.variables),
                "library versions": [f"{name}=={version}" for name, version in features.versions.items()],
                "build tools": [f"{name}=={version}" for name, version in tools.items()],
                "files that the variables name": outside,
            },
        )
        key, mode = key_for("torch", self.version or "git", inputs), ["editable"] if settings.editable else []
        folder = f"torch-{short_digest(source.location, facts.python.abi, *mode)}"
        wheelhouse = digest_of(self.limits.version, features.versions, series(context.compilers.cuda), facts.python.abi)
        content = [source.identity, patch_hashes(self.patches), inputs.machine]
        is_customised = settings.torch_patch or settings.torch_env or settings.static or settings.editable
        is_official = source.kind == "release" and not is_customised
        jobs = size_jobs(settings.jobs, facts.machine.resources, _GIB_A_JOB)
        fewer_jobs = size_jobs(None, facts.machine.resources, _GIB_A_MEMORY_HEAVY_JOB)
        return CompiledTorch(
            name=self.name,
            needs=self.needs,
            version=self.version,
            key=key,
            inputs=None if settings.editable else inputs,
            # Only a release has all that its key needs in the catalog. Any other source states its own triton.
            provisional=not source.identity or not (source.kind == "release" or sources.is_here(source)),
            lineage=digest_of(folder, variables, None if source.kind == "folder" else content),
            source=source,
            patches=self.patches,
            folder=facts.store.work / folder,
            wheelhouse=facts.store.downloads / f"torch-wheels-{wheelhouse}",
            variables=variables,
            features=features,
            build_tools=tools,
            placeholders=self.limits.placeholders,
            python_requirements=(*torch_catalog().python_requirements, self.limits.sympy),
            jobs=jobs,
            memory_heavy_jobs=min(jobs, fewer_jobs, key=lambda limit: limit.count),
            is_dev=settings.profile == "dev",
            outside_digest=digest_of(machine["toolkit"], outside),
            shortcut=swap_command(context, self.version, nccl.version) if is_official else None,
        )

    def _check_that_it_compiles(
        self, nccl: Version | None, targets: tuple[Target, ...], diagnostics: Diagnostics
    ) -> None:
        """Refuse a pair that is known not to compile for the targets. Only warn if a version is not known yet."""
        if not (failure := torch_catalog().compile_failure(self.version, nccl, targets)):
            return
        problem = f"for GPUs below {failure.below}: {failure.reason}."
        hint = f"Use NCCL {failure.last_nccl_that_works}, or leave those GPUs out of --arch."
        if nccl and (self.version or self.source.ref in _NEWEST_BRANCHES):
            diagnostics.refuse(f"{self._title} does not compile against NCCL {nccl} {problem}", hint)
        else:
            diagnostics.warn(f"{self._title} may not compile against this NCCL {problem} {hint}")

    def _warn_of_another_nccl(self, nccl: Version | None, diagnostics: Diagnostics) -> None:
        own_pin = pinned_nccl(self.source) if self.source.kind == "folder" else None
        if nccl and own_pin and nccl != own_pin:
            diagnostics.warn(
                f"This checkout pins NCCL {own_pin}, and is built against {nccl}. Without --nccl it gets its pin."
            )
        elif nccl and self.version and series(nccl) != series(pin := own_pin or self.limits.wheel_nccl):
            risk = "may not compile against it" if nccl > pin else "silently drops the features that need a newer one"
            diagnostics.warn(f"PyTorch {self.limits.version} ships with NCCL {pin}; with {nccl} it {risk}.")


def _limits_of(source: Source) -> TorchSeries:
    """Return the CUDA, NCCL and other versions that a PyTorch source supports.

    They come from the catalog's entry for its release series, unless the source's own files state a minimum.
    """
    limits = series_of(source.version)
    if nccl := re.search(r"NCCL version must be (\d+(?:\.\d+)+)", text_or_empty(source.folder / _NCCL_ASSERTION)):
        # Before 2.13 the assertion says 2.7, but the code needs the catalog's 2.17.
        oldest = torch_catalog().series[0].lowest_nccl
        limits = msgspec.structs.replace(limits, lowest_nccl=max(Version(nccl[1]), oldest))
    if cuda := re.search(r"requires CUDA (\d+\.\d+) or above", text_or_empty(source.folder / _CUDA_ASSERTION)):
        ceilings = [str(limit) for limit in limits.cuda if limit.operator == "<"]
        limits = msgspec.structs.replace(limits, cuda=SpecifierSet(",".join([f">={cuda[1]}", *ceilings])))
    return limits


def _variables(context: BuildContext, features: Features) -> dict[str, str]:
    return {
        **dict.fromkeys(["BUILD_TEST", "USE_ROCM", "USE_XPU"], "0"),
        **features.variables,
        **dict.fromkeys(["USE_CUDA", "USE_DISTRIBUTED", "USE_NCCL", "USE_SYSTEM_NCCL"], "1"),
        "USE_STATIC_NCCL": str(int(context.settings.static)),
        "TORCH_CUDA_ARCH_LIST": torch_arch_list(context.targets),
    }
