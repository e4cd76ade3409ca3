"""Where packed weights lie in this process. Equal weights that are packed alike are held once.

Weights are known by their content, because each trace of a function and each graph of a PyTorch module has nodes of
its own for them.
"""

from collections.abc import Hashable, MutableMapping, Sequence
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
from xxhash import xxh3_128_digest

from tilewright.ir.dtypes import Array
from tilewright.ir.graph import Node
from tilewright.ir.weight_format import WeightFormat
from tilewright.runtime.buffers import allocate
from tilewright.schedules.layout import round_up
from tilewright.targets.target import CACHE_LINE

from .memory import note_weights
from .program import Constant

SHARED_BYTES = 1 << 16
"""A smaller constant is copied for each model. Sharing it would keep another model's whole buffer alive."""

_LARGE = 1 << 20
"""A constant of this size that needs no packing is read where it lies."""

_digests: MutableMapping[Node, bytes] = WeakKeyDictionary()
_placed: WeakValueDictionary[Hashable, Array] = WeakValueDictionary()
"""By the digest of the weights as given, and their packing."""
_formats: WeakValueDictionary[tuple[bytes, WeightFormat], Array] = WeakValueDictionary()
"""The same arrays, for those that have a format."""


def place(constants: Sequence[Constant]) -> list[Array]:
    """Give each constant's packed bytes.

    Those that are new go in one buffer, in the order of their use, so that they fill whole huge pages and are read as
    one stream.
    """
    note_weights(sum(each.node.nbytes for each in constants))
    identities = list(map(_identity, constants))
    distinct = dict(zip(identities, constants, strict=True))
    arrays = {identity: array for identity in distinct if (array := _placed.get(identity)) is not None}
    new = {identity: each for identity, each in distinct.items() if identity not in arrays}
    copied_bytes = sum(round_up(each.nbytes, CACHE_LINE) for each in new.values() if not _stays(each))
    memory, start = allocate(copied_bytes), 0
    for identity, each in new.items():
        if _stays(each):
            arrays[identity] = each.make()
        else:
            arrays[identity] = memory[start : start + each.nbytes]
            each.make(arrays[identity])
            start += round_up(each.nbytes, CACHE_LINE)
        if identity is not each:
            _placed[identity] = arrays[identity]
            if each.format:
                _formats[_digest(each.node), each.format] = arrays[identity]
    return [arrays[identity] for identity in identities]


def formats_held(weights: Node) -> list[WeightFormat]:
    """The formats in which some model of this process holds these weights, oldest first."""
    wanted = _digest(weights)
    return [held for digest, held in _formats.copy() if digest == wanted]


def _stays(constant: Constant) -> bool:
    return not constant.packing and constant.nbytes >= _LARGE


def _identity(constant: Constant) -> Hashable:
    """What other models know the packed bytes by. It is the constant itself if they must not share them."""
    if constant.nbytes < SHARED_BYTES or (_stays(constant) and _is_borrowed(constant.node.value)):
        return constant
    return _digest(constant.node), constant.packing


def _is_borrowed(array: object) -> bool:
    """Whether the memory is another library's, as a PyTorch module's weights are. Its owner may then change it."""
    while isinstance(array, np.ndarray) and array.base is not None:
        array = array.base
    return not isinstance(array, np.ndarray | bytes)


def _digest(node: Node) -> bytes:
    assert node.value is not None
    if node not in _digests:
        _digests[node] = xxh3_128_digest(node.value.view(np.uint8).data)
    return _digests[node]
