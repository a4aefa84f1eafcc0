"""Commands take turns on the whole machine, so that a drift in its speed slows them all alike."""

import contextlib
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import TypeVar

import psutil

Result = TypeVar("Result")


class Player:
    """A command and all its descendants, with a clock that runs only in their turns."""

    def __init__(self) -> None:
        self._root: psutil.Process | None = None
        self._stopped: set[psutil.Process] = set()
        self._turns: list[tuple[float, float]] = []

    def follow(self, pid: int) -> None:
        self._root = psutil.Process(pid)

    def clock(self, when: float = float("inf")) -> float:
        return sum(min(end, when) - start for start, end in self._turns if start < when)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        start = time.time()
        self._resume()
        yield
        while running := self._processes() - self._stopped:  # One may fork before it is stopped.
            self._stopped |= running
            for process in running:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.suspend()
        self._turns.append((start, time.time()))

    def end(self) -> None:
        self._resume()
        if self._root:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._root.terminate()

    def _resume(self) -> None:
        while self._stopped:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._stopped.pop().resume()

    def _processes(self) -> set[psutil.Process]:
        try:
            return {self._root, *self._root.children(recursive=True)} if self._root else set()
        except psutil.NoSuchProcess:
            return set()


def in_turns(*takes: Callable[[Player], Result], seconds: float = 5) -> list[tuple[Result, Player]]:
    """Each `take` starts one command and has its player follow it. The last to finish runs its end alone."""
    players = {Player(): take for take in takes}
    with futures.ThreadPoolExecutor(len(takes)) as pool, contextlib.ExitStack() as leaving:
        for player in players:
            leaving.callback(player.end)
        runs, results = {}, {}
        while waiting := [player for player in players if player not in results]:
            for player in waiting:
                with player.turn():
                    if player not in runs:
                        runs[player] = pool.submit(players[player], player)
                    with contextlib.suppress(futures.TimeoutError):
                        results[player] = runs[player].result(seconds)
    return [(results[player], player) for player in players]
