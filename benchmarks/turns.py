"""Commands take turns on the whole machine, so that a drift in its speed slows them all alike."""

import contextlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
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
        self.resume()
        yield
        while running := self._processes() - self._stopped:  # One may fork before it is stopped.
            self._stopped |= running
            for process in running:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.suspend()
        self._turns.append((start, time.time()))

    def resume(self) -> None:
        while self._stopped:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._stopped.pop().resume()

    def _processes(self) -> set[psutil.Process]:
        try:
            return {self._root, *self._root.children(recursive=True)} if self._root else set()
        except psutil.NoSuchProcess:
            return set()


def in_turns(*takes: Callable[[Player], Result], seconds: float = 5) -> list[tuple[Result, Player]]:
    """Each `take` starts one command and has its player follow it."""
    players = {take: Player() for take in takes}
    with ThreadPoolExecutor(len(takes)) as pool, contextlib.ExitStack() as leaving:
        for player in players.values():
            leaving.callback(player.resume)  # A stopped process could not act on Ctrl-C.
        runs = {}
        while waiting := [take for take in takes if take not in runs or not runs[take].done()]:
            for take in waiting:
                with players[take].turn():
                    if take not in runs:
                        runs[take] = pool.submit(take, players[take])
                    wait([runs[take]], seconds)
    return [(runs[take].result(), players[take]) for take in takes]
