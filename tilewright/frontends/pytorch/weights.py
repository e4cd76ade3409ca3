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
from collections.abc import Sequence
from itertools import compress
from operator import attrgetter
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
import torch
from xxhash import xxh3_128_digest

from tilewright.ir.dtypes import Array

from .checkpoints import mapped_checkpoints
from .tensors import as_array, dtype_of, memory_of

_checksums: WeakKeyDictionary[Any, bytes] = WeakKeyDictionary()
"""The checksum of each storage when we marked it. All graphs share these, since any of them may renew a mark."""

_foreign: WeakSet[Any] = WeakSet()
"""The storages that PyTorch refuses to mark, because their memory belongs to NumPy, a file or other processes."""

_marks = SimpleNamespace(set_so_far=0)
_version_of = attrgetter("_version")

_OWN_REFERENCES = 2
"""A storage that nothing shares is held by its tensor and by its own Python object."""

_SMALL_BYTES = 1 << 16
"""A checksum of so many bytes takes a few microseconds."""


class Watch:
    """Some of a graph's arguments, by their places, as they were at one time."""

    def __init__(self, arguments: Sequence[Any], places: Sequence[int], is_frozen: bool) -> None:
        """If the weights are frozen, only the changes that PyTorch counts are looked for."""
        self._is_frozen = is_frozen
        self.places = list(places)
        weights = self._of(arguments)
        if not is_frozen:
            _move_out_of_checkpoints(weights)
        self._states = dict(zip(places, map(self._state, weights), strict=True))
        # While a storage is alive, no other can take its address.
        self._storages = {place: arguments[place].untyped_storage() for place in places}
        self._glance = _Glance(weights, is_frozen)

    def changed(self, arguments: Sequence[Any]) -> list[int]:
        """The places at which these arguments are not as they were."""
        weights = self._of(arguments)
        if self._glance.sees_no_change(weights):
            return []
        changed = [place for place in self.places if self._state(arguments[place]) != self._states[place]]
        if not changed:
            self._glance = _Glance(weights, self._is_frozen)
        return changed

    def ignore(self, places: Sequence[int]) -> None:
        self.places = [place for place in self.places if place not in places]

    def _of(self, arguments: Sequence[Any]) -> list[Any]:
        return list(map(arguments.__getitem__, self.places))

    def _state(self, weight: Any) -> object:
        counted_changes = None if weight.is_inference() else weight._version
        checksum = None if self._is_frozen else _checksum(weight)
        return torch._C._data_address(weight), weight.storage_offset(), counted_changes, checksum


class _Glance:
    """The usual outcome of a watch, which is that nothing has changed, found without a Python loop over the weights.

    It is made just after their states were taken. Whenever it is in doubt, they are taken again.
    """

    def __init__(self, weights: Sequence[Any], is_frozen: bool) -> None:
        self._marks = _marks.set_so_far
        self._is_counted = [not each.is_inference() for each in weights]
        self._is_marked = [not is_frozen and each.untyped_storage() in _checksums for each in weights]
        unmarked = (
            [] if is_frozen else [x for x, is_marked in zip(weights, self._is_marked, strict=True) if not is_marked]
        )
        # A large weight is shared for now. Taking its state marks it as soon as that ends.
        self._is_possible = all(each.nbytes <= _SMALL_BYTES for each in unmarked)
        self._memories = list(map(_bytes_of, unmarked)) if self._is_possible else []
        self._counters, self._sums = self._counters_of(weights), list(map(xxh3_128_digest, self._memories))

    def sees_no_change(self, weights: Sequence[Any]) -> bool:
        # A mark that another watch has renewed says nothing about the time before.
        if not self._is_possible or self._marks != _marks.set_so_far or len(weights) != len(self._is_counted):
            return False
        try:
            if self._counters_of(weights) != self._counters:
                return False
        except RuntimeError:  # A weight was replaced by an inference tensor, which has no counter.
            return False
        is_unwritten = all(map(torch._C._is_cow_tensor, compress(weights, self._is_marked)))
        return is_unwritten and list(map(xxh3_128_digest, self._memories)) == self._sums

    def _counters_of(self, weights: Sequence[Any]) -> list[int]:
        versions = map(_version_of, compress(weights, self._is_counted))
        return [*map(torch._C._data_address, weights), *map(torch.Tensor.storage_offset, weights), *versions]


def read_only_array(weight: Any) -> Array:
    """An array over a weight's memory that, unlike `as_array`, does not make PyTorch count that memory as shared."""
    if weight.is_neg() or not weight.numel():
        return as_array(weight)
    memory = _bytes_of(weight)
    memory.storage = weight.untyped_storage()  # The array keeps the storage alive through this.
    strides = [stride * weight.element_size() for stride in weight.stride()]
    return np.ndarray(weight.shape, dtype_of(weight.dtype).numpy, memoryview(memory).toreadonly(), strides=strides)


def _move_out_of_checkpoints(weights: Sequence[Any]) -> None:
    """Loaders leave weights in a mapping of their file, which cannot be marked. Move them to PyTorch's own memory."""
    mapped = [
        x for x in weights if x.nbytes > _SMALL_BYTES and not x.untyped_storage().resizable() and _is_only_holder(x)
    ]
    checkpoints = mapped_checkpoints() if mapped else []
    for weight in mapped:
        if any(memory_of(weight).start in each for each in checkpoints):
            with torch.inference_mode(weight.is_inference()), torch.no_grad():
                weight.data = weight.data.clone()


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
    if not _is_only_holder(weight) or storage in _foreign:
        return False
    _forbid_resizing(storage)
    _marks.set_so_far += 1
    try:
        torch._lazy_clone(weight.detach())  # The clone is dropped at once, and only the mark remains.
    except RuntimeError:
        _foreign.add(storage)
        return False
    return True


def _is_only_holder(weight: Any) -> bool:
    storage = weight.untyped_storage()
    is_alone = weight._use_count() == 1 and torch._C._storage_Use_Count(storage._cdata) == _OWN_REFERENCES
    return bool(is_alone and weight.nbytes == storage.nbytes())


def _forbid_resizing(storage: Any) -> None:
    """Resizing a marked storage corrupts it, so that every later write fails an assertion inside PyTorch.

    PyTorch refuses to resize a storage that NumPy has seen, which leaves it intact.
    """
    torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
