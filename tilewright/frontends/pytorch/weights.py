"""Noticing that weights have changed since they were packed."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

WHOLE_BYTES = 8192
"""A tensor up to this size is compared whole. Of a larger one, `SAMPLES` elements are."""
SAMPLES = 32
_WORD = 8


class Watch:
    """PyTorch counts most changes. One through `.data` or NumPy, or in inference mode, shows only in the values."""

    def __init__(self, weights: Mapping[int, Any]) -> None:
        self._places = list(weights)
        self._kept = [each.untyped_storage() for each in weights.values()]
        self._counted = [place for place, each in weights.items() if not each.is_inference()]
        self._marks = self._mark(weights)
        # Whole aligned words never cross a page, and one gather from the lowest address reads all tensors.
        words = [_words(each) for each in weights.values()]
        self._owners = np.repeat(self._places, list(map(len, words)))
        addresses = np.concatenate([np.empty(0, np.int64), *words])
        lowest = int(addresses.min()) if len(addresses) else 0
        self._offsets = addresses - lowest
        self._memory = _memory_from(lowest * _WORD, int(self._offsets.max(initial=-1)) + 1)
        self._seen = self._memory.take(self._offsets).tobytes()

    def changed(self, arguments: Any) -> set[int]:
        """The places of those among a call's arguments that are not as they were."""
        marks, seen = self._mark(arguments), self._memory.take(self._offsets)
        if marks == self._marks and seen.tobytes() == self._seen:
            return set()
        moved = (x for x, old, new in zip(self._places + self._counted, self._marks, marks, strict=True) if old != new)
        return {*moved, *self._owners[seen != np.frombuffer(self._seen, seen.dtype)].tolist()}

    def _mark(self, arguments: Any) -> list[int]:
        return [arguments[x].data_ptr() for x in self._places] + [arguments[x]._version for x in self._counted]


def _words(tensor: Any) -> Any:
    """The addresses, in words, of the elements that are compared."""
    count, size = tensor.numel(), tensor.element_size()
    is_whole = count * size <= WHOLE_BYTES
    picks = np.arange(count) if is_whole else np.random.default_rng(0).integers(count, size=SAMPLES)
    indices = np.unravel_index(picks, tuple(tensor.shape)) if tensor.dim() and count else ()
    offsets = sum(map(np.multiply, indices, tensor.stride()), np.zeros(len(picks), np.int64))
    return np.unique((tensor.data_ptr() + size * offsets) // _WORD)


def _memory_from(address: int, words: int) -> Any:
    class Memory:
        __array_interface__ = {"data": (address, True), "shape": (1,), "typestr": "<u8", "version": 3}  # noqa: RUF012

    return as_strided(np.asarray(Memory()), (words,), (_WORD,), writeable=False) if words else np.empty(0, np.uint64)
