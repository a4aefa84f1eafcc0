"""Parses NCCL and CUDA version numbers. They are `packaging` versions in memory, and strings in files."""

import re

from packaging.specifiers import SpecifierSet
from packaging.version import Version

_RELEASE = re.compile(r"v?(\d+\.\d+\.\d+)(?:-\d+)?")
_CODE = re.compile(r"[2-9]\d{4}")


def nccl_version_from_code(code: int) -> Version:
    """Decode what ncclGetVersion returns. Up to 2.8 the major number was multiplied by 1000."""
    major, rest = divmod(code, 10000 if code >= 10000 else 1000)
    return Version(f"{major}.{rest // 100}.{rest % 100}")


def parse_nccl_release(text: str) -> Version | None:
    """Parse a release number written as 2.28.3, v2.28.3, v2.28.3-1 or 22803. Return None for anything else."""
    text = text.strip().lower()
    if match := _RELEASE.fullmatch(text):
        return Version(match[1])
    return nccl_version_from_code(int(text)) if _CODE.fullmatch(text) else None


def series(version: Version) -> Version:
    """Return the first two numbers of a version: 13.0 for 13.0.88."""
    return Version(f"{version.major}.{version.minor}")


def allows_major(accepted: SpecifierSet, major: int) -> bool:
    """Return whether `accepted` contains any of the CUDA releases from `major`.0 to `major`.9."""
    return any(f"{major}.{minor}" in accepted for minor in range(10))
