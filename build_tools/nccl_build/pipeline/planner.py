"""Makes the plan from the settings and the machine's facts. Planning changes nothing on the machine."""

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

from packaging.specifiers import SpecifierSet

from nccl_build.components.requests import check_unused_settings, requests_for
from nccl_build.components.toolkit.tools import tool_work
from nccl_build.cuda.targets import Target
from nccl_build.pipeline.drift import drift_from_lock
from nccl_build.pipeline.graph import cheapest_graph
from nccl_build.pipeline.origins import Origins
from nccl_build.pipeline.out import failures_to_out
from nccl_build.plan import rules
from nccl_build.plan.cache import choose_cache
from nccl_build.plan.context import BuildContext
from nccl_build.plan.diagnostics import Diagnostics
from nccl_build.plan.facts import Facts, Machine, gather_facts
from nccl_build.plan.gather import Configuration, gather_settings
from nccl_build.plan.model import Plan
from nccl_build.plan.package import Request
from nccl_build.plan.settings import Settings
from nccl_build.plan.toolchain import Requirements, choose_toolchain
from nccl_build.plan.usage import check_values, ignore
from nccl_build.sources.patching import try_patches
from nccl_build.store.entries import Store
from nccl_build.util.errors import CannotWorkError


def plan_build(options: Mapping[str, object], store: Store, *, inherit: bool = True, to_run: bool = False) -> Plan:
    """Return the build plan for these command-line options.

    With `inherit`, NCCL_BUILD_* variables and the recipe fill in the options that are left out. `to_run` says that the
    plan will be run at once, so a planning error is also reported in the `--out` folder.
    """
    named_out = options.get("out") or os.environ.get("NCCL_BUILD_OUT")
    with failures_to_out(str(named_out) if to_run and named_out else None, replaying=True):
        given = gather_settings(options, inherit=inherit)
    with failures_to_out(given.settings.out if to_run else None, replaying=given.locked.is_lock_file):
        return make_plan(given, gather_facts(given.settings, store))


def plan_on(machine: Machine, settings: Settings, store: Store) -> Plan:
    """Return the plan for exactly these settings, on a machine that has been surveyed already."""
    return make_plan(Configuration(settings), gather_facts(settings, store, machine))


def make_plan(
    given: Configuration, facts: Facts, requests: Sequence[Request] = (), origins: Origins | None = None
) -> Plan:
    """Return the build plan for these settings and facts, or raise one error that lists every problem found.

    A running build plans again as it learns more. It then passes the `requests` that it has resolved, and the `origins`
    that remember the answers of the remote stores.
    """
    requests = requests or requests_for(given.settings, facts)
    origins = origins or Origins(given.settings, Store(facts.store))
    plan = _plan_with(given, facts, requests, origins, Requirements())
    if major := origins.other_cuda_major(plan):  # What is compiled here must suit what was compiled elsewhere.
        limit = Requirements(cuda={"the remote's build": SpecifierSet(f"=={major}.*")})
        plan = _plan_with(given, facts, requests, origins, limit)
    warnings = (*given.warnings, *plan.warnings, *origins.warnings, *drift_from_lock(plan))
    return replace(plan, warnings=warnings, remote_warnings=tuple(origins.warnings))


def _plan_with(
    given: Configuration, facts: Facts, requests: Sequence[Request], origins: Origins, limit: Requirements
) -> Plan:
    diagnostics = Diagnostics()
    if_compiling = Diagnostics()  # A machine that takes every package from a remote needs no compiler.
    context = _build_context(given, facts, requests, limit, diagnostics, if_compiling)
    if diagnostics.problems:
        diagnostics.extend(if_compiling)
        rules.check_disk(facts.machine, context.requirements.disk_bytes, diagnostics)
        diagnostics.raise_problems()

    graph = cheapest_graph(requests, context, origins)
    diagnostics.extend(graph.diagnostics)
    plan = Plan(configuration=given, context=context, requests=tuple(requests), packages=tuple(graph.packages.values()))

    if is_compiling := any(package.compiles and plan.must_fetch(package) for package in plan.packages):
        diagnostics.extend(if_compiling)
    plan = replace(plan, tool_work=tool_work(context, is_needed=is_compiling))
    rules.check_disk(facts.machine, plan.estimate.bytes, diagnostics)
    diagnostics.raise_problems()
    for package in plan.packages:
        if package.source and package.origin == "build":
            diagnostics.warnings += try_patches(package.source, package.patches)
    return replace(plan, warnings=tuple(dict.fromkeys(diagnostics.warnings)))


def _build_context(
    given: Configuration,
    facts: Facts,
    requests: Sequence[Request],
    limit: Requirements,
    diagnostics: Diagnostics,
    if_compiling: Diagnostics,
) -> BuildContext:
    """Check the requests against each other and the machine, and choose the targets and the toolchain."""
    settings, machine = given.settings, facts.machine
    by_name = {request.name: request for request in requests}
    for request in requests:
        request.check_settings(settings, diagnostics)
    check_unused_settings(settings, requests, diagnostics)
    check_values(settings, by_name)

    targets = _targets(facts, requests, diagnostics)
    rules.check_targets(facts, targets, diagnostics)
    for request in requests:
        request.check(facts, targets, by_name, diagnostics)
    each = [*(request.requirements(targets) for request in requests), _driver_requirements(machine, targets), limit]
    requirements = functools.reduce(Requirements.joined, each)
    rules.check_machine(facts, requirements, if_compiling)
    rules.check_platform(machine, diagnostics)

    toolchain = None
    if requirements.compiler:
        toolchain = choose_toolchain(requirements, targets, machine, settings.cuda, if_compiling)
        rules.check_toolchain(toolchain, machine.gpus, targets, if_compiling)
    else:
        ignore(settings, diagnostics, "nothing is compiled", "cxx", "profile", "jobs", "cache", "distribute", "mirror")
    rules.check_served(machine.gpus, targets, toolchain.cuda if toolchain else None, diagnostics)
    return BuildContext(
        settings=settings,
        locked=given.locked,
        facts=facts,
        targets=targets,
        requirements=requirements,
        toolchain=toolchain,
        cache=choose_cache(settings, machine, toolchain, facts.store, if_compiling),
    )


def _targets(facts: Facts, requests: Sequence[Request], diagnostics: Diagnostics) -> tuple[Target, ...]:
    """Return the GPU targets that `--arch` names, or else those of this machine's GPUs.

    If there are none, record an error, unless the build compiles nothing.
    """
    try:
        return facts.named_targets or facts.machine.gpus.targets()
    except CannotWorkError as error:
        if compiled := [request.name for request in requests if request.requirements(()).compiler]:
            hint = rules.inherited_targets_hint(facts.machine) + error.hint
            if compiled == ["torch"]:
                hint += " Only PyTorch would be compiled, so --torch wheel and --torch none need no targets."
            diagnostics.refuse(error.message, hint)
        return ()


def _driver_requirements(machine: Machine, targets: tuple[Target, ...]) -> Requirements:
    gpus = machine.gpus
    if not (highest := rules.highest_cuda_major(gpus, targets)):
        return Requirements()
    return Requirements(cuda={f"the driver {gpus.driver}": SpecifierSet(f"<{highest + 1}")})
