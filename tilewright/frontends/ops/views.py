"""Arrays that can be changed in place, and views of them, on top of tensors that never change.

A change gives the storage a new tensor. A view is a chain of lenses: each takes its part of an array, and can also
put a changed part back.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.ir.errors import GraphError
from tilewright.ir.graph import Tensor

from . import movement
from .elementwise import axes_of
from .slices import Run
from .windows import with_slice


@dataclass(eq=False)
class Storage:
    tensor: Tensor
    refusal: str = ""
    """If it must not be changed, why."""


class Lens(NamedTuple):
    take: Callable[[Tensor], Tensor]
    put: Callable[[Tensor, Tensor], Tensor]
    """From the whole and the changed part, to the changed whole."""


class View:
    def __init__(self, storage: Storage, parent: "View | None" = None, lens: Lens | None = None) -> None:
        self.storage, self._parent, self._lens = storage, parent, lens
        self._read: tuple[Tensor, Tensor] | None = None
        """What the storage held when the view was last read, and what that gave."""

    @staticmethod
    def of(tensor: Tensor, refusal: str = "") -> "View":
        return View(Storage(tensor, refusal))

    @property
    def is_whole(self) -> bool:
        return self._parent is None

    def through(self, lens: Lens) -> "View":
        return View(self.storage, self, lens)

    def read(self) -> Tensor:
        """Views may be chained thousands deep, as by `x = x[1:]` in a loop, so this does not recurse."""
        whole, stale, view = self.storage.tensor, [], self
        while view._parent and not (view._read and view._read[0] is whole):
            stale.append(view)
            view = view._parent
        tensor = view._read[1] if view._read else whole
        for each in reversed(stale):
            assert each._lens
            tensor = each._lens.take(tensor)
            each._read = whole, tensor
        return tensor

    def write(self, tensor: Tensor) -> None:
        if self.storage.refusal:
            raise GraphError(self.storage.refusal)
        view = self
        while view._parent and view._lens:
            tensor, view = view._lens.put(view._parent.read(), tensor), view._parent
        self.storage.tensor = tensor


def reshaping(shape: Sequence[int]) -> Lens:
    return Lens(lambda x: movement.reshape(x, shape), lambda x, part: Tensor(part.node, x.shape))


def transposing(order: Sequence[int]) -> Lens:
    axes = axes_of(order, len(order))
    undoing = list(map(axes.index, range(len(axes))))
    return Lens(lambda x: movement.transpose(x, axes), lambda _, part: movement.transpose(part, undoing))


def slicing(runs: Mapping[int, range | Run]) -> Lens:
    return Lens(lambda x: movement.take_ranges(x, runs), lambda x, part: with_slice(x, runs, part))


def read_only(take: Callable[[Tensor], Tensor], what: str) -> Lens:
    def refuse(*_: Tensor) -> Tensor:
        raise GraphError(f"{what} is read-only")

    return Lens(take, refuse)
