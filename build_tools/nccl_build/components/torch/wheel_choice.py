"""Chooses the CUDA variant of an official PyTorch wheel that suits the GPUs, the driver and the NCCL."""

from collections.abc import Sequence
from dataclasses import dataclass

from packaging.version import Version

from nccl_build.catalog.cuda import cuda_catalog
from nccl_build.catalog.torch import (
    OfficialWheel,
    cuda_of_variant,
    official_wheel,
    official_wheels,
    release_commits,
    wheels_with_code_for,
)
from nccl_build.cuda.targets import Target, torch_arch_list
from nccl_build.plan.diagnostics import Diagnostics
from nccl_build.plan.facts import Facts
from nccl_build.plan.package import Request
from nccl_build.plan.rules import highest_cuda_major


@dataclass(frozen=True)
class WheelChooser:
    """Chooses and checks an official torch wheel for the GPU `targets`, this machine and the requested `nccl`.

    `flag` is the option with which a hint names another wheel.
    """

    facts: Facts
    targets: tuple[Target, ...]
    nccl: Request
    flag: str = "--torch wheel:"

    @classmethod
    def for_known_gpus(cls, facts: Facts, nccl: Request) -> "WheelChooser":
        """Return a chooser for the targets that `--arch` names, or else for whichever GPUs this machine has."""
        return cls(facts, facts.named_targets or facts.machine.gpus.capabilities, nccl)

    def choose(self, asked: Version) -> OfficialWheel | None:
        """Return the variant that `asked` names, or else the most suitable one. Return None if the catalog lacks it."""
        if asked.local:
            return official_wheel(asked, self._cpu)
        candidates = wheels_with_code_for(asked, self.targets, self._cpu) or official_wheels(asked, self._cpu)
        return min(candidates, key=lambda wheel: bool(self._fault_of(wheel)), default=None)

    def check(self, asked: Version, wheel: OfficialWheel | None, diagnostics: Diagnostics) -> None:
        """Record an error if the chosen wheel cannot work, or warn if it is not the default one that was asked for."""
        if not wheel:
            if Version(asked.public) in release_commits() and (not asked.local or official_wheel(asked)):
                diagnostics.refuse(f"The official torch {asked} has no CUDA on {self._cpu}.", self.hint(asked))
            else:
                self.check_unknown(str(asked), asked, diagnostics)
        elif fault := self._fault_of(wheel):
            diagnostics.refuse(f"The official torch {labelled(wheel, asked)} {fault}.", self.hint(asked))
        elif not (asked.local or wheel.is_default):
            default = official_wheel(asked, self._cpu)
            fault = self._fault_of(default) if default else f"has no CUDA on {self._cpu}"
            diagnostics.warn(f"{wheel.name} is taken, because the default wheel of torch {asked} {fault}.")

    def check_unknown(self, name: str, near: Version, diagnostics: Diagnostics) -> None:
        """Check a wheel that the catalog lacks, as far as the CUDA variant in its `name` tells which GPUs it can have.

        The hint names a wheel of the release that is nearest to `near`.
        """
        if cuda := cuda_of_variant(name.partition("+")[2]):
            possible = [Target.from_number(int(code)) for code in cuda_catalog().codes_of(cuda) if code.isdecimal()]
            if lacking := [one for one in self.targets if not any(own.serves(one.plain, cuda) for own in possible)]:
                diagnostics.refuse(f"The official torch {name} {_no_code_for(lacking)}.", self.hint(near))
                return
        if self.targets:
            diagnostics.warn(f"The catalog lacks torch {name}, so the plan cannot tell whether it runs on these GPUs.")

    def hint(self, torch: Version) -> str:
        """Return a hint that names an official wheel that would work, from the release nearest to `torch`."""
        release, nccl = Version(torch.base_version), self.nccl.version
        nearest = sorted(release_commits(), key=lambda one: (one != release, abs(one.minor - torch.minor), -one.micro))
        for one in nearest:
            for wheel in wheels_with_code_for(one, self.targets, self._cpu):
                if not self._fault_of(wheel) and not (nccl and wheel.function_missing_from(nccl)):
                    return f"Use {self.flag}{wheel.name}, which would work, or compile PyTorch with --torch {release}."
        return f"No official wheel suits these GPUs and this NCCL. Compile PyTorch with --torch {release}."

    @property
    def _cpu(self) -> str:
        return self.facts.machine.host.cpu

    def _fault_of(self, wheel: OfficialWheel) -> str | None:
        """Return why this wheel cannot work, as the end of a sentence about it, or None if it can."""
        gpus, major = self.facts.machine.gpus, wheel.cuda.major
        if lacking := wheel.lacks_code_for(self.targets, self._cpu):
            return _no_code_for(lacking)
        if (highest := highest_cuda_major(gpus, self.targets)) and highest < major:
            return f"needs CUDA {major}, and the driver {gpus.driver} has CUDA {gpus.driver_cuda}"
        if not self.nccl.can_use_cuda(major, self.facts):
            return f"needs CUDA {major}, which this NCCL is not available for"
        return None


def labelled(wheel: OfficialWheel, asked: Version) -> Version:
    """Return the version to ask pip for to get this wheel, keeping any label such as +cu126 that the user gave."""
    return asked if asked.local else Version(wheel.name)


def _no_code_for(lacking: Sequence[Target]) -> str:
    return f"has no code for {torch_arch_list(lacking)}, so it would fail with 'no kernel image'"
