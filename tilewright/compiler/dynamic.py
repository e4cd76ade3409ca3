"""Models whose shapes are only known when they are called. Each set of shapes is compiled on its first call."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from tilewright.ir.forks import fork_safe_lock

from .memory import tidying

MAX_SHAPES = 16

T = TypeVar("T")


class Specialisations(Generic[T]):
    """Keeps what was compiled for the most recently used keys. A call that finds its key never waits for another."""

    def __init__(self) -> None:
        self._made: OrderedDict[Hashable, T] = OrderedDict()
        self._compiling = fork_safe_lock()
        self.latest: T | None = None

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        with contextlib.suppress(KeyError):
            self._made.move_to_end(key)
        if (found := self._made.get(key)) is None:
            with self._compiling, tidying():
                found = self._made.get(key) or make()
                self._made[key] = found
                if len(self._made) > MAX_SHAPES:
                    self._made.popitem(last=False)
        self.latest = found
        return found

    def __len__(self) -> int:
        return len(self._made)
