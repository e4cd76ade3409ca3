"""The buffers that kernels are timed on, placed as they will be when deployed."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from tilewright.backends.protocols import Artifact, Buffer, Device
from tilewright.ir.dtypes import F32, Array
from tilewright.ir.operand import Operand
from tilewright.ir.samples import sample
from tilewright.schedules.key import Key
from tilewright.schedules.layout import round_up
from tilewright.targets.target import CACHE_LINE

NUMPY_OFFSET = 16
"""How far past a cache line NumPy's arrays usually begin. Some schedules lose a third of their speed there."""

_MAX_COPIES = 1 << 16
_NOISE = 1 << 16
_WORKSPACE = "the workspace"
"""No operand can have this name."""


def cold_bytes(key: Key) -> int:
    """The memory that weights must be spread over for none to be found in a cache."""
    caches = key.setting.target.caches
    return (
        2 * (caches.l3 + key.setting.threads * caches.l2) if key.setting.cache == "cold" and key.workload.weights else 0
    )


class Rig:
    """Every kernel gets the same buffers, so none is luckier in its pages than another.

    The buffers hold ordinary numbers in no particular layout, except for the inputs whose values decide the time, such
    as the indices that a user's own kernel reads.
    """

    def __init__(self, key: Key, device: Device) -> None:
        self._key, self._device = key, device
        self._buffers: dict[str, tuple[int, Buffer]] = {}
        self._outgrown: list[Buffer] = []
        self._given = key.workload.timing_inputs()
        self._placed: dict[tuple[str, int], Buffer] = {}
        self._dtypes = {operand.name: operand.dtype for operand in key.workload.operands}

    def arguments(
        self,
        artifact: Artifact | None,
        offsets: Sequence[int] = (0, NUMPY_OFFSET),
        resized: Mapping[str, int] | None = None,
    ) -> Array:
        """Rows of addresses to call a kernel with. The caller's arrays take each of `offsets` in turn.

        `resized` gives the bytes of operands that a peer keeps in a format of its own.
        """
        workload = self._key.workload
        packings, workspace = (artifact.packings, artifact.workspace_bytes) if artifact else ({}, 0)
        sizes = {operand.name: operand.nbytes for operand in workload.operands}
        sizes |= {name: packing.nbytes for name, packing in packings.items()}
        sizes |= resized or {}
        weights = workload.weights or "out"
        stride = round_up(sizes[weights] + max(offsets), CACHE_LINE)
        copies = max(1, math.ceil(cold_bytes(self._key) / stride))
        sizes |= {weights: copies * stride, _WORKSPACE: workspace}

        # Cold weights are visited in a shuffled order, which no hardware prefetcher can follow.
        places = np.random.default_rng(0).permutation(copies)[:_MAX_COPIES] * stride
        turns = np.arange(math.lcm(len(places), len(offsets)))
        ours = {_WORKSPACE, *(operand.name for operand in workload.inputs if operand.constant)}
        columns = []
        for name, nbytes in sizes.items():
            if name in self._given:
                # Given values can only lie at one offset, since a second copy would crowd the caches.
                starts = places if name == weights else [0]
                column = np.full(len(turns), self._place(name, nbytes, starts, offsets[-1]))
            else:
                column = np.full(len(turns), self._buffer(name, nbytes + CACHE_LINE).address)
                if name not in ours:
                    column += np.take(offsets, turns, mode="wrap")
            if name == weights:
                column += np.take(places, turns, mode="wrap")
            columns.append(column)
        columns += [np.full(len(turns), size) for size in (artifact.sizes if artifact else ())]
        return np.column_stack(columns)

    def release(self) -> None:
        """Free the buffers that larger ones replaced. Earlier rows of addresses are no longer valid."""
        self._outgrown.clear()

    def _place(self, name: str, nbytes: int, starts: Iterable[int], offset: int) -> int:
        """The address of a buffer that holds a copy of a given input at each of `starts`."""
        if (name, offset) not in self._placed:
            buffer = self._placed[name, offset] = self._device.allocate(nbytes + CACHE_LINE)
            for start in starts:
                buffer.write(self._given[name], start + offset)
        return self._placed[name, offset].address + offset

    def _buffer(self, name: str, nbytes: int) -> Buffer:
        capacity, buffer = self._buffers.get(name, (0, None))
        if buffer is None or capacity < nbytes:
            self._outgrown += [buffer] if buffer else []
            noise = sample(Operand(name, (_NOISE,), self._dtypes.get(name, F32)), np.random.default_rng(0))
            if name == self._key.workload.weights and self._key.workload.times_on_zeros:
                noise[:] = 0
            capacity = round_up(nbytes + nbytes // 4, noise.nbytes)
            buffer = self._device.allocate(capacity)
            for offset in range(0, capacity, noise.nbytes):
                buffer.write(noise, offset)
            self._buffers[name] = capacity, buffer
        return buffer
