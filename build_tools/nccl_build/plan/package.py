"""Defines the nodes of the build graph: a `Request` is what the user asked for, and is planned into a `Package`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, TypeAlias

import msgspec
from packaging.version import Version
from typing_extensions import TypeVar

from nccl_build.cuda.targets import Target
from nccl_build.install.stack import InstallOptions
from nccl_build.machine.python import PythonEnvironment
from nccl_build.plan.context import BuildContext
from nccl_build.plan.diagnostics import Diagnostics
from nccl_build.plan.facts import Facts
from nccl_build.plan.locked import Locked
from nccl_build.plan.settings import Settings
from nccl_build.plan.toolchain import Requirements
from nccl_build.plan.workspace import Workspace
from nccl_build.remote.offers import Offer
from nccl_build.sources.backports import patch_paths
from nccl_build.sources.patches import Diff
from nccl_build.sources.source import Source
from nccl_build.store.entries import KeyInputs
from nccl_build.tasks.task import Task
from nccl_build.util.versions import allows_major

Fetched = TypeVar("Fetched", default=Any)
Files: TypeAlias = Mapping[str, Path]
"""Maps the name of each file of a patched source to the path of its content."""
Origin: TypeAlias = Literal["store", "remote", "build"]
Row: TypeAlias = tuple[str, str]
"""A heading and its text in the printed plan."""


class Estimate(msgspec.Struct, frozen=True):
    """Holds an estimate of some work's wall-clock time on this machine, and of the extra disk space that it needs."""

    seconds: int = 0
    bytes: int = 0


@dataclass(frozen=True)
class Work:
    """Describes what one build step does for one package, as shown in the printed plan.

    `stored` is true if the results are in the store already, so that no work remains.
    """

    step: str
    title: str
    estimate: Estimate = field(default_factory=Estimate)
    stored: bool = False


@dataclass(frozen=True)
class Pins:
    """Holds a package's entries for the lock file: recipe keys, and the tables under [locked]."""

    settings: dict[str, Any] = field(default_factory=dict)
    locked: Locked = field(default_factory=Locked)


@dataclass(frozen=True, kw_only=True)
class Package(ABC, Generic[Fetched]):
    """Describes one planned package, and knows how to build it.

    Its fields are plain data. The pipeline calls `fetch` and then `build`, and only if neither the store nor a remote
    has the package. `Fetched` is the type of what `fetch` hands to `build`.
    """

    compiles: ClassVar[bool] = False
    """Whether building the package needs the CUDA toolkit and a host compiler."""
    needs_environment: ClassVar[bool] = True
    """Whether a build with this package ends by installing into a Python environment."""

    name: str
    version: Version | None
    key: str
    needs: tuple[str, ...] = ()
    inputs: KeyInputs | None = None
    """What the key is a digest of. A package without inputs, such as an installed torch, has no store entry."""
    provisional: bool = False
    """Whether a fetch may still change the key."""
    lineage: str
    """A name that stays the same while a source folder is edited, so that those builds share one venv."""
    source: Source | None = None
    patches: tuple[str | Diff, ...] = ()
    origin: Origin = "build"
    offer: Offer | None = None
    """The finished build from a remote store that is used instead of compiling the package here."""

    @abstractmethod
    def work(self, context: BuildContext) -> Iterable[Work]:
        """Return this package's `Work` items: first its downloads, and then the steps that build it."""

    @abstractmethod
    def rows(self, context: BuildContext) -> Iterable[Row]:
        """Return the (heading, text) rows that describe this package in the printed plan."""

    @abstractmethod
    def pins(self, space: Workspace) -> Pins:
        """Return this package's entries for the lock file."""

    def json_fields(self, context: BuildContext) -> dict[str, object]:
        """Return the top-level fields that this package adds to the output of `plan --json`."""
        return {}

    def prefix(self, context: BuildContext) -> Path | None:
        """Return the store folder with this package's bin/ and lib/, or None if it is only installed as a wheel."""
        return None

    def downloads(self) -> list[Path]:
        """Return the paths in the store that this package's source and other downloads are saved to."""
        return [*(self.source.stored_paths if self.source else []), *patch_paths(self.patches)]

    def from_index(self) -> list[str]:
        """Return the requirements that this package's fetch step installs directly from a package index."""
        return []

    @property
    def replaces(self) -> tuple[str, ...]:
        """Return the names of the installed distributions that this package's wheel will replace.

        The checks before an NCCL swap ignore them, since the new NCCL cannot break a distribution that is replaced too.
        """
        return ()

    @property
    def nccl_pin(self) -> Version | None:
        """Return the NCCL version that this package pins, which our NCCL wheel must then declare as its own.

        None means that the wheel can declare NCCL's real version.
        """
        return None

    def preflight(self, space: Workspace, task: Task) -> None:
        """Run quick checks, before anything is compiled, for problems that would make this package's build fail."""

    @abstractmethod
    def fetch(self, space: Workspace, task: Task) -> Fetched:
        """Download what this package's build needs, other than its source."""

    def check_fetched(self, space: Workspace, files: Files, task: Task) -> None:
        """Run the early checks that need this package's fetched and patched source. Nothing is compiled yet."""

    @abstractmethod
    def build(self, space: Workspace, fetched: Fetched, files: Files) -> None:
        """Build this package and save the result in the store. Its dependencies are in the store already."""

    def check_stored(self, space: Workspace) -> None:
        """Raise an error if this package's stored build contradicts a pin that the store key does not cover."""

    def python_for_builds(self, space: Workspace, task: Task) -> PythonEnvironment | None:
        """Return a Python environment in which other packages' builds can import this package.

        None means that installing this package's wheels is enough.
        """
        return None

    def prepare_install(self, space: Workspace, options: InstallOptions, task: Task) -> InstallOptions:
        """Prepare for installing the built wheels, and return `options` with this package's install options added."""
        return options

    def advice(self, space: Workspace, environment: PythonEnvironment | None) -> Iterable[str]:
        """Return the tips about this package that are printed in the summary at the end of the build."""
        return ()


@dataclass(frozen=True, kw_only=True)
class Request(ABC):
    """Describes a package as the user asked for it. It is planned into a `Package` once the toolchain is chosen."""

    name: str
    needs: tuple[str, ...] = ()

    @property
    @abstractmethod
    def version(self) -> Version | None:
        """Return the requested package's version, or None if it is unknown until the source is fetched."""

    @property
    def compiled_with(self) -> Version | None:
        """Return the CUDA release, such as 12.4, that an already compiled package was built with, if it is known."""
        return None

    @abstractmethod
    def check_settings(self, settings: Settings, diagnostics: Diagnostics) -> None:
        """Record an error for each setting that contradicts this request, and a warning for each that it ignores."""

    def check(  # noqa: B027 - Not every request has something to check.
        self, facts: Facts, targets: tuple[Target, ...], others: Mapping[str, "Request"], diagnostics: Diagnostics
    ) -> None:
        """Record an error if this request conflicts with this machine, the GPU targets or the other requests."""

    @abstractmethod
    def requirements(self, targets: tuple[Target, ...]) -> Requirements:
        """Return what this package requires of the CUDA toolkit, the host compiler and the machine."""

    def can_use_cuda(self, major: int, facts: Facts) -> bool:
        """Return whether this package can be had for some CUDA release of this major version."""
        return all(allows_major(accepted, major) for accepted in self.requirements(()).cuda.values())

    @abstractmethod
    def plan(self, context: BuildContext, planned: Mapping[str, Package], diagnostics: Diagnostics) -> Package:
        """Return the planned `Package` for this request. `planned` has the earlier packages, including its needs."""

    def resolve(self, space: Workspace, task: Task, *, is_built: bool) -> "Request":
        """Fetch what can change the plan, such as a branch's version, and return a request updated with it."""
        return self
