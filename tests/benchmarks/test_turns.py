"""The benchmark's way of sharing the machine."""

import importlib
import subprocess
import sys
from itertools import groupby
from pathlib import Path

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


def test_only_one_command_runs_at_a_time_and_its_clock_stands_meanwhile(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")

    def ticks(player):
        with subprocess.Popen([sys.executable, "-c", TICKING], stdout=subprocess.PIPE) as child:
            player.follow(child.pid)
            return list(map(float, child.stdout))

    in_turns = importlib.import_module("turns").in_turns
    (first, one), (second, other) = in_turns(ticks, lambda player: ticks(player), seconds=0.2)

    def running(player, when):
        return player.clock(when + 1e-4) > player.clock(when)

    assert (len(first), len(second)) == (100, 100)
    assert len(list(groupby(sorted(first + second), key=first.__contains__))) > 4
    # A signal takes a moment to arrive, so a tick can slip past the end of its turn.
    assert sum(running(other, when) for when in first) + sum(running(one, when) for when in second) < 20
    assert not any(running(one, when) and running(other, when) for when in first + second)
    assert one.clock() > one.clock(first[0]) > 0
