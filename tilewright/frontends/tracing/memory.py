"""Which traced arrays share their memory, as they would in NumPy."""

from dataclasses import dataclass, field

from tilewright.ir.errors import GraphError
from tilewright.ir.graph import Tensor

from ..ops.views import Storage, View
from .trace import TRACE


@dataclass(eq=False)
class Memory(Storage):
    is_reshaped: bool = False
    """Whether it has a view that depends on its lying in row-major order."""
    twins: list["Memory"] = field(default_factory=list)
    """Those that may or may not be the same memory in NumPy, whose `reshape` copies only if strides demand it."""
    is_in_doubt: bool = False
    """Whether a twin has been changed."""


def memory_of(view: View) -> Memory:
    assert isinstance(view.storage, Memory)
    return view.storage


def read(view: View) -> Tensor:
    if memory_of(view).is_in_doubt:
        raise GraphError(
            "an array was changed that may or may not share its memory with this one, through a reshape of a slice "
            "or of a transpose; add .copy() to the reshape, or change the array itself"
        )
    return view.read()


def write(view: View, tensor: Tensor) -> None:
    memory = memory_of(view)
    view.write(tensor)
    TRACE.get().assumes_row_major |= memory.is_reshaped
    reached, waiting = {memory}, list(memory.twins)
    for twin in waiting:
        if twin not in reached:
            twin.is_in_doubt = True
            reached.add(twin)
            waiting += twin.twins


def twin_of(view: View, tensor: Tensor) -> View:
    twin = Memory(tensor, twins=[memory_of(view)])
    memory_of(view).twins.append(twin)
    return View(twin)
