"""Turns the user's settings into a list of `Request` objects, one for each package to build."""

from collections.abc import Sequence
from pathlib import Path

from nccl_build.catalog.releases import nccl_catalog
from nccl_build.components.nccl.external import external_request
from nccl_build.components.nccl.prebuilt import wheel_request
from nccl_build.components.nccl.request import NcclRequest
from nccl_build.components.nccl.source import source_request
from nccl_build.components.packages.graph import needing_torch, ordered_specs
from nccl_build.components.packages.request import package_request
from nccl_build.components.torch.compiled.request import TorchSourceRequest, checkout_request
from nccl_build.components.torch.for_torch import ForTorchRequest, for_torch_request
from nccl_build.components.torch.installed import installed_request
from nccl_build.components.torch.official import official_request
from nccl_build.plan.diagnostics import Diagnostics
from nccl_build.plan.facts import Facts, cuda_version_in
from nccl_build.plan.package import Request
from nccl_build.plan.settings import Settings
from nccl_build.plan.usage import forbid, ignore
from nccl_build.sources.torch_checkout import pinned_nccl
from nccl_build.util.errors import InputError
from nccl_build.util.files import user_path


def requests_for(settings: Settings, facts: Facts, resolved: Sequence[Request] = ()) -> list[Request]:
    """Return a `Request` for each package that the settings ask for, in build order, reusing those in `resolved`."""
    kept = {request.name: request for request in resolved}
    specs = ordered_specs(settings)
    nccl = kept.get("nccl") or _nccl_request(settings, facts)
    torch = kept.get("torch") or _torch_request(settings, facts, nccl)
    # What does not need PyTorch is built before it, so that a fault there does not take hours to show.
    before: list[Request] = []
    after: list[Request] = []
    on_torch = needing_torch(specs)
    for name, spec in specs.items():
        with_torch = name in on_torch
        request = kept.get(name) or package_request(name, spec, settings, facts, torch=torch, with_torch=with_torch)
        (after if with_torch else before).append(request)
    return [nccl, *before, *([torch] if torch else []), *after]


def check_unused_settings(settings: Settings, requests: Sequence[Request], diagnostics: Diagnostics) -> None:
    """Reject or warn of settings that do not apply to this build, such as --torch-patch when no PyTorch is compiled."""
    if not any(isinstance(request, TorchSourceRequest) for request in requests):
        forbid(settings, "no PyTorch is compiled", "torch_patch", "torch_env", "editable", "torch_repo")
        ignore(settings, diagnostics, "no PyTorch is compiled", "torch_commit", "torch_tree")
        mode, _, version = (settings.torch or "").partition(":")
        if version and mode.lower() != "wheel":
            diagnostics.warn(f"The version in --torch {settings.torch} is ignored: only wheel: takes one.")
    if all(isinstance(request, NcclRequest | ForTorchRequest) for request in requests):
        ignore(settings, diagnostics, "nothing is installed", "python", "force")
    if not any(request.name == "torch" or isinstance(request, ForTorchRequest) for request in requests):
        ignore(settings, diagnostics, "no PyTorch is downloaded", "torch_index")


def _nccl_request(settings: Settings, facts: Facts) -> Request:
    if not (name := settings.nccl or _pinned_by_checkout(settings, facts)):
        raise InputError("No NCCL was named.", "Add --nccl 2.29.7, say. `nccl-build list` shows the releases.")
    if external := external_request(name):
        return external
    return (wheel_request if settings.prebuilt else source_request)(name, settings, facts)


def _pinned_by_checkout(settings: Settings, facts: Facts) -> str | None:
    """If a PyTorch checkout is being built, return the NCCL release that the checkout pins."""
    checkout = settings.torch or _enclosing_checkout()
    if not (checkout and settings.for_torch is None and _is_checkout(user_path(checkout))):
        return None
    pin = pinned_nccl(checkout_request(checkout, settings, facts).source, cuda_version_in(settings.cuda))
    return str(pin) if pin else None


def _torch_request(settings: Settings, facts: Facts, nccl: Request) -> Request | None:
    if settings.for_torch is not None:
        return for_torch_request(settings.for_torch, nccl, settings, facts)
    default = str(nccl_catalog().nearest(nccl.version).torch)
    text = settings.torch or _enclosing_checkout() or default
    mode, _, version = text.lower().partition(":")
    if mode == "none":
        return None
    if mode == "installed":
        return installed_request(settings, facts)
    if mode == "wheel":
        return official_request(version.strip() or default, nccl, facts)
    return checkout_request(text, settings, facts)


def _enclosing_checkout() -> str | None:
    """Return the PyTorch checkout that contains the current directory, or None."""
    return next((str(folder) for folder in (Path.cwd(), *Path.cwd().parents) if _is_checkout(folder)), None)


def _is_checkout(folder: Path) -> bool:
    return (folder / "version.txt").is_file() and (folder / "torch/csrc").is_dir()
