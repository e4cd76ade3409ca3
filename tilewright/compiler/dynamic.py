"""Models whose shapes are only known when they are called. Each set of shapes is compiled on its first call."""

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

MAX_SHAPES = 16

T = TypeVar("T")


class Specialisations(Generic[T]):
    """The most recently used. Calls that find theirs never wait for a compilation."""

    def __init__(self) -> None:
        self._made: OrderedDict[Hashable, T] = OrderedDict()
        self._compiling = threading.RLock()
        self.latest: T | None = None

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        with contextlib.suppress(KeyError):
            self._made.move_to_end(key)
        if (found := self._made.get(key)) is None:
            with self._compiling:
                found = self._made.get(key) or make()
                self._made[key] = found
                if len(self._made) > MAX_SHAPES:
                    self._made.popitem(last=False)
        self.latest = found
        return found

    def __len__(self) -> int:
        return len(self._made)
