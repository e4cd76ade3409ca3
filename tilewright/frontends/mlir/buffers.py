"""The dialects `memref` and `bufferization`. A memref is a view, whatever layout its type states."""

from collections.abc import Sequence

from iree.compiler import ir

from tilewright.ir.errors import GraphError
from tilewright.ir.graph import Tensor

from ..ops.elementwise import is_same_shape
from ..ops.views import View, reshaping, transposing
from .maps import as_kind
from .step import Step, Value, translates
from .tensors import regrouped_shape, slice_lens, with_element, zeros
from .values import is_buffer, sizes_of


@translates("memref.alloc", "memref.alloca")
def _allocate(step: Step) -> View:
    return View.of(zeros(step))


@translates("memref.dealloc", "bufferization.dealloc_tensor")
def _free(_: Step) -> Sequence[Value]:
    return ()


@translates("memref.cast", "memref.assume_alignment")
def _same(step: Step) -> Sequence[Value]:
    return [step.view(0)] * len(step.op.results)


@translates("memref.subview")
def _subview(step: Step) -> View:
    return step.view(0).through(slice_lens(step, 1, step[0], len(sizes_of(step.op.results[0].type))))


@translates("memref.expand_shape", "memref.collapse_shape")
def _regrouped(step: Step) -> View:
    return step.view(0).through(reshaping(regrouped_shape(step)))


@translates("memref.transpose")
def _transpose(step: Step) -> View:
    order = [as_kind(ir.AffineDimExpr, each).position for each in step.op.attributes["permutation"].value.results]
    return step.view(0).through(transposing(order))


@translates("memref.store")
def _store(step: Step) -> Sequence[Value]:
    step.view(1).write(with_element(step))
    return ()


@translates("memref.copy", "bufferization.materialize_in_destination")
def _copy(step: Step) -> Sequence[Value]:
    if not is_same_shape(step[0].shape, step[1].shape):
        raise GraphError(f"{step[0]} does not fit {step[1]}")
    if not is_buffer(step.op.operands[1]):
        return [step[0]]
    step.view(1).write(step[0])
    return ()


@translates("bufferization.to_tensor")
def _to_tensor(step: Step) -> Tensor:
    return step[0]


@translates("bufferization.to_buffer", "bufferization.clone")
def _to_buffer(step: Step) -> View:
    return View.of(step[0])
