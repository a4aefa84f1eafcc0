"""The benchmark's way of sharing the machine."""

import importlib
import signal
import subprocess
import sys
from itertools import groupby
from pathlib import Path

import pytest

# A grandchild in a session of its own, as a build's compilers are.
TICKING = """
import os, sys, time
if os.fork():
    sys.exit(os.wait()[1])
os.setsid()
for _ in range(100):
    print(time.time(), flush=True)
    time.sleep(0.01)
"""


@pytest.fixture
def in_turns(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("turns").in_turns


def test_a_failure_ends_the_other_command(in_turns):
    codes = []

    def sleeps(player):
        with subprocess.Popen(["sleep", "60"]) as child:
            player.follow(child.pid)
        codes.append(child.returncode)

    with pytest.raises(SystemExit):
        in_turns(sleeps, lambda player: sys.exit("failed"), seconds=0.5)
    assert codes == [-signal.SIGTERM]


def test_only_one_command_runs_at_a_time_and_its_clock_stands_meanwhile(in_turns):
    def ticks(player):
        with subprocess.Popen([sys.executable, "-c", TICKING], stdout=subprocess.PIPE) as child:
            player.follow(child.pid)
            return list(map(float, child.stdout))

    (first, one), (second, other) = in_turns(ticks, ticks, seconds=0.2)

    def running(player, when):
        return player.clock(when + 1e-4) > player.clock(when)

    assert (len(first), len(second)) == (100, 100)
    assert len(list(groupby(sorted(first + second), key=first.__contains__))) > 4
    # A signal takes a moment to arrive, so a tick can slip past the end of its turn.
    assert sum(running(other, when) for when in first) + sum(running(one, when) for when in second) < 20
    assert one.clock() > one.clock(first[0]) > 0
