"""Implements `--for-torch`: gives the NCCL wheel a version that satisfies an official torch, installing no torch."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from nccl_build.binary.elf import read_dynamic
from nccl_build.catalog.torch import OfficialWheel, nearest_wheel
from nccl_build.components.torch.pairs import check_official_pair, official_version, series_of
from nccl_build.components.torch.wheel_choice import WheelChooser, labelled
from nccl_build.cuda.targets import Target
from nccl_build.install.official import read_nccl_pin
from nccl_build.install.wheels import lost_files_warning
from nccl_build.machine.python import PythonEnvironment
from nccl_build.plan.context import BuildContext
from nccl_build.plan.diagnostics import Diagnostics
from nccl_build.plan.facts import Facts
from nccl_build.plan.package import Files, Package, Pins, Request, Row, Work
from nccl_build.plan.settings import Settings
from nccl_build.plan.toolchain import Requirements
from nccl_build.plan.usage import forbid, ignore
from nccl_build.plan.workspace import Workspace
from nccl_build.tasks.task import Task
from nccl_build.util.errors import CannotWorkError, InputError
from nccl_build.which.conflicts import device_api_warning

_FIRST_WITH_DEVICE_API = Version("2.28")
_FIRST_WHEEL_WITH_BITCODE = Version("2.30.7")


def for_torch_request(text: str, nccl: Request, settings: Settings, facts: Facts) -> "ForTorchRequest":
    """Return the request for `--for-torch`, looking up which NCCL version that torch pins.

    The pin comes from the catalog, or else from the wheel's metadata on the package index.
    """
    if (settings.torch or "none").lower() != "none":
        raise InputError(f"--for-torch installs no PyTorch, and --torch {settings.torch} does.", "Drop one of them.")
    torch = official_version(text, "Write --for-torch 2.14.1, or 2.14.1+cu126.")
    series_of(torch)
    if wheel := WheelChooser.for_known_gpus(facts, nccl).choose(torch):
        return ForTorchRequest(
            asked=torch, torch=labelled(wheel, torch), pin=wheel.nccl, cuda_major=wheel.cuda.major, known=wheel
        )
    cuda_major, pin = read_nccl_pin(torch, offline=settings.offline, index=settings.torch_index)
    return ForTorchRequest(asked=torch, torch=torch, pin=pin, cuda_major=cuda_major, known=None)


@dataclass(frozen=True, kw_only=True)
class ForTorchRequest(Request):
    """Holds a `--for-torch` request for an NCCL wheel that declares the version `pin`, which the torch requires.

    `known` is the catalog's entry for that torch wheel, if there is one.
    """

    name: str = "nccl-for-torch"
    needs: tuple[str, ...] = ("nccl",)
    asked: Version
    torch: Version
    """The version that was `asked` for, with the label of the CUDA variant that has code for the targets."""
    pin: Version
    cuda_major: int
    known: OfficialWheel | None

    @property
    def version(self) -> Version:
        return self.pin

    def check_settings(self, settings: Settings, diagnostics: Diagnostics) -> None:
        forbid(settings, "a stock PyTorch cannot be relinked", "static")
        if self.known:
            ignore(settings, diagnostics, "the catalog has this torch's pin", "torch_index")

    def requirements(self, targets: tuple[Target, ...]) -> Requirements:
        return Requirements(cuda={f"torch {self.torch}": SpecifierSet(f"=={self.cuda_major}.*")})

    def check(
        self, facts: Facts, targets: tuple[Target, ...], others: Mapping[str, Request], diagnostics: Diagnostics
    ) -> None:
        WheelChooser(facts, targets, others["nccl"], "--for-torch ").check(self.asked, self.known, diagnostics)
        if not (nccl := others["nccl"].version) or nccl == self.pin:
            return
        like = self.known or nearest_wheel(self.torch)
        if self.known:
            check_official_pair(self.known, nccl, diagnostics)
        elif nccl < min(self.pin, like.lowest_nccl):  # A later torch calls all that an earlier one did.
            diagnostics.refuse(
                f"NCCL {nccl} lacks functions that torch has needed since {like.version}, so the import would fail.",
                f"Take NCCL {self.pin}, which torch {self.torch} pins, or a later one. To have {nccl}, "
                f"build PyTorch from source: nccl-build --nccl {nccl} --torch {self.torch.public}",
            )
        elif nccl < self.pin:
            diagnostics.refuse(
                f"The catalog does not say which functions torch {self.torch} needs, and NCCL {nccl} is older than "
                f"its own {self.pin}, so the wheel might break `import torch`.",
                f"Use --torch wheel:{self.torch} with --out, which makes the same wheel and tries it.",
            )
        if min(self.pin, like.lowest_nccl) >= _FIRST_WITH_DEVICE_API:
            diagnostics.warn(device_api_warning(str(self.torch), self.pin, nccl))

    def plan(self, context: BuildContext, planned: Mapping[str, Package], diagnostics: Diagnostics) -> "NcclForTorch":
        key = f"{planned['nccl'].key}-for-{self.torch}"
        return NcclForTorch(
            name=self.name, needs=self.needs, version=self.pin, key=key, lineage=str(self.pin), request=self
        )


@dataclass(frozen=True, kw_only=True)
class NcclForTorch(Package[None]):
    """Represents `--for-torch` in the plan: an NCCL wheel that declares the version which an official torch pins."""

    needs_environment = False

    request: ForTorchRequest

    @property
    def nccl_pin(self) -> Version:
        return self.request.pin

    def work(self, context: BuildContext) -> list[Work]:
        return []

    def rows(self, context: BuildContext) -> Iterator[Row]:
        yield "PyTorch", f"none; the wheel is for the official {self.request.torch}, which pins NCCL {self.nccl_pin}"

    def json_fields(self, context: BuildContext) -> dict[str, object]:
        asked = self.request
        return {
            "torch": {"mode": "for-torch", "version": asked.torch, "cuda_major": asked.cuda_major, "pin": asked.pin}
        }

    def pins(self, space: Workspace) -> Pins:
        return Pins({"for-torch": str(self.request.torch)})

    def fetch(self, space: Workspace, task: Task) -> None:
        """Do nothing, because this package needs only the NCCL that the build already has."""

    def build(self, space: Workspace, fetched: None, files: Files) -> None:
        """Check that the built NCCL exports every function that the torch needs, since a fork's version may mislead."""
        entry, torch, known = space.built("nccl"), self.request.torch, self.request.known
        if missing := sorted(set(known.nccl_functions.values() if known else ()) - read_dynamic(entry.library).defined):
            raise CannotWorkError(
                f"This NCCL lacks {missing[0]}, which torch {torch} needs, so `import torch` would fail.",
                f"Start from a newer NCCL, or build PyTorch from source with --torch {torch.public}.",
            )
        if self.nccl_pin >= _FIRST_WHEEL_WITH_BITCODE and not (entry.prefix / "lib/libnccl_device.bc").exists():
            space.progress.warn(lost_files_warning(["libnccl_device.bc"]))

    def advice(self, space: Workspace, environment: PythonEnvironment | None) -> Iterator[str]:
        yield (
            f"With the wheel in a folder DIR (--out), `pip install torch=={self.request.torch} --find-links DIR` "
            "takes this NCCL. For a team: nccl-build index DIR -o SITE"
        )
