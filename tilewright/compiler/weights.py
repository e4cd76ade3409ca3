"""Where packed weights lie in this process."""

from collections.abc import MutableMapping, Sequence
from weakref import WeakValueDictionary

from tilewright.ir.dtypes import Array
from tilewright.runtime.buffers import allocate
from tilewright.schedules.layout import round_up
from tilewright.targets.target import CACHE_LINE

from .program import Constant

_LARGE = 1 << 20
"""A constant of this size that needs no packing is read where it lies."""

_placed: MutableMapping[Constant, Array] = WeakValueDictionary()
"""Programs that were built from one graph's nodes share their packed weights."""


def place(constants: Sequence[Constant]) -> list[Array]:
    """In one buffer, in the order of their use, so that they fill whole huge pages and are read as one stream."""
    placed = {each: array for each in constants if (array := _placed.get(each)) is not None}
    placed |= {each: each.make() for each in constants if not each.packing and each.nbytes >= _LARGE}
    missing = [each for each in constants if each not in placed]
    memory, start = allocate(sum(round_up(each.nbytes, CACHE_LINE) for each in missing)), 0
    for each in missing:
        placed[each] = memory[start : start + each.nbytes]
        placed[each][:] = each.make()
        _placed[each] = placed[each]
        start += round_up(each.nbytes, CACHE_LINE)
    return [placed[each] for each in constants]
