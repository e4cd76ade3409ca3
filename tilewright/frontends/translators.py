"""The table in which a front end finds what translates each of its operators."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class Translators(dict[str, T]):
    def translates(self, *names: str) -> Callable[[T], T]:
        def register(translator: T) -> T:
            self.update(dict.fromkeys(names, translator))
            return translator

        return register
