"""Namespaces, and in one a small disk that a test can fill without touching the machine's."""

import contextlib
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOMY = 2 << 30


def unshare(*flags):
    trial = subprocess.run(["unshare", *flags, "true"], capture_output=True, text=True)
    if trial.returncode:
        pytest.skip(f"NOT RUN: this user cannot make a namespace: {trial.stderr.strip()}")
    return ["unshare", *flags]


@dataclass
class SmallDisk:
    """It is at `folder` for what `run` starts, and at `from_outside` for the test."""

    folder: Path
    holder: int

    @property
    def from_outside(self):
        return Path(f"/proc/{self.holder}/root{self.folder}")

    def run(self, *command):
        enter = ["nsenter", f"--target={self.holder}", "--user", "--mount", "--preserve-credentials"]
        return subprocess.run([*enter, *map(str, command)], capture_output=True, text=True)

    def leave_free(self, size):
        disk = os.statvfs(self.from_outside)
        used = (disk.f_blocks - disk.f_bfree) * disk.f_frsize
        self.run("mount", "-o", f"remount,size={max(1, used + size)}", self.folder).check_returncode()


@contextlib.contextmanager
def small_disk(folder):
    folder.mkdir()
    script = f'mount -t tmpfs -o size={ROOMY} tmpfs "$0" && echo mounted && exec cat'
    command = [*unshare("--map-root-user", "--mount"), "sh", "-c", script, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"mounted\n"
        yield SmallDisk(folder, holder.pid)


def assert_full_disk_was_named(run, disk):
    said = run.stderr.rpartition("error: ")[2]
    assert (run.returncode != 0, "Traceback" in run.stderr) == (True, False), run.stderr
    assert ("No space left" in run.stderr, str(disk.folder) in said) == (True, True), run.stderr
