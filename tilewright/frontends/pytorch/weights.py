"""Noticing that weights have changed since they were packed.

PyTorch counts most changes to a tensor, but not those made through `.data` or NumPy, or in inference mode. Only the
values show those, so each call compares a checksum of every weight.

A checksum reads the whole weight, so it is computed again only when a write may have happened. PyTorch can mark a
storage as copy-on-write, and it removes the mark whenever it hands out a pointer for writing. With no copy alive, the
mark moves no memory and serves as a dirty bit. It cannot show a write through an array that existed before it was
set, or by another process. Memory that is shared in such a way is never marked, and is read on every call.
So is a small weight, for which that costs little.
"""

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
import torch
from xxhash import xxh3_128_digest

from tilewright.ir.dtypes import Array

from .tensors import as_array, dtype_of, memory_of

_checksums: WeakKeyDictionary[Any, bytes] = WeakKeyDictionary()
"""The checksum of each storage when we marked it. All graphs share these, since any of them may renew a mark."""

_foreign: WeakSet[Any] = WeakSet()
"""The storages that PyTorch refuses to mark, because their memory belongs to NumPy, a file or other processes."""

_OWN_REFERENCES = 2
"""A storage that nothing shares is held by its tensor and by its own Python object."""

_SMALL_BYTES = 1 << 16
"""A checksum of so many bytes takes a few microseconds."""


class Watch:
    """Some of a graph's arguments, by their places, as they were at one time."""

    def __init__(self, arguments: Sequence[Any], places: Sequence[int], is_frozen: bool) -> None:
        """If the weights are frozen, only the changes that PyTorch counts are looked for."""
        self._is_frozen = is_frozen
        self._states: Mapping[int, object] = {place: self._state(arguments[place]) for place in places}
        # While a storage is alive, no other can take its address.
        self._storages = {place: arguments[place].untyped_storage() for place in places}

    @property
    def places(self) -> list[int]:
        return list(self._states)

    def changed(self, arguments: Sequence[Any]) -> list[int]:
        """The places at which these arguments are not as they were."""
        return [place for place, state in self._states.items() if self._state(arguments[place]) != state]

    def ignore(self, places: Sequence[int]) -> None:
        self._states = {place: state for place, state in self._states.items() if place not in places}

    def _state(self, weight: Any) -> object:
        counted_changes = None if weight.is_inference() else weight._version
        checksum = None if self._is_frozen else _checksum(weight)
        return torch._C._data_address(weight), weight.storage_offset(), counted_changes, checksum


def read_only_array(weight: Any) -> Array:
    """An array over a weight's memory that, unlike `as_array`, does not make PyTorch count that memory as shared."""
    if weight.is_neg() or not weight.numel():
        return as_array(weight)
    memory = _bytes_of(weight)
    memory.storage = weight.untyped_storage()  # The array keeps the storage alive through this.
    strides = [stride * weight.element_size() for stride in weight.stride()]
    return np.ndarray(weight.shape, dtype_of(weight.dtype).numpy, memoryview(memory).toreadonly(), strides=strides)


def _bytes_of(tensor: Any) -> Any:
    memory = memory_of(tensor)
    return (ctypes.c_uint8 * len(memory)).from_address(memory.start)


def _checksum(weight: Any) -> bytes:
    storage = weight.untyped_storage()
    if torch._C._is_cow_tensor(weight) and (known := _checksums.get(storage)):
        return known
    # The old checksum goes before the mark is set, so that no other thread finds the two together.
    _checksums.pop(storage, None)
    is_marked = _mark(weight, storage)
    checksum = xxh3_128_digest(_bytes_of(weight))
    if is_marked:
        _checksums[storage] = checksum
    return checksum


def _mark(weight: Any, storage: Any) -> bool:
    """Marks a large weight's storage if the weight is the only way to reach it, and says whether it did."""
    if weight.nbytes <= _SMALL_BYTES:
        return False
    is_only_holder = weight._use_count() == 1 and torch._C._storage_Use_Count(storage._cdata) == _OWN_REFERENCES
    if not is_only_holder or weight.nbytes != storage.nbytes() or storage in _foreign:
        return False
    _forbid_resizing(storage)
    try:
        torch._lazy_clone(weight.detach())  # The clone is dropped at once, and only the mark remains.
    except RuntimeError:
        _foreign.add(storage)
        return False
    return True


def _forbid_resizing(storage: Any) -> None:
    """Resizing a marked storage corrupts it, so that every later write fails an assertion inside PyTorch.

    PyTorch refuses to resize a storage that NumPy has seen, which leaves it intact.
    """
    torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
