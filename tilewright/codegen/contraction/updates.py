"""The phases of a BLAS routine: the contraction's own, between the handling of alpha = 0 and of strided vectors.

The nest reads a vector's elements side by side. A call with another increment goes through a copy in the scratch.
"""

from functools import partial

from tilewright.ir.dtypes import INT64
from tilewright.ir.update import CALL, CALL_BYTES, Matrix
from tilewright.schedules.updates.plan import UpdatePlan
from tilewright.schedules.updates.product import call_word

from ..kernel import Frame, Phase, Phases
from ..values import I64, Index, Pointer, Value, element_type
from ..vectors import Vectors
from .phases import contraction_phases, operand_views
from .scaling import scalars_of, update_pass


def update_phases(plan: UpdatePlan) -> Phases:
    product = [(partial(_on_dense_vectors, plan, phase), threads) for phase, threads in contraction_phases(plan)]
    return [(partial(_begin, plan), 1), *product, (partial(_scatter_result, plan), 1)]


def _begin(plan: UpdatePlan, frame: Frame, _: Index) -> None:
    """It runs in the kernel's entry, and returns from there if alpha is 0."""
    fn, product, result = frame.fn, plan.product, plan.update.out.matrix
    vectors = Vectors(fn, element_type(product.dtype), plan.schedule.lanes)
    views = operand_views(_with_dense_vectors(plan, frame), product)
    alpha, beta = scalars_of(vectors, product, views)
    with fn.when(~beta.equals(0.0)):
        _move(plan, frame, result, gathers=True)
    with fn.when(alpha.equals(0.0)):
        with fn.when(~beta.equals(1.0)):
            update_pass(vectors, product, views, [])
            _move(plan, frame, result, gathers=False)
        fn.ret()
    for matrix in dict.fromkeys(use.matrix for use in (plan.update.a, plan.update.b)):
        _move(plan, frame, matrix, gathers=True)


def _scatter_result(plan: UpdatePlan, frame: Frame, _: Index) -> None:
    _move(plan, frame, plan.update.out.matrix, gathers=False)


def _on_dense_vectors(plan: UpdatePlan, phase: Phase, frame: Frame, thread: Index) -> None:
    phase(_with_dense_vectors(plan, frame), thread)


def _with_dense_vectors(plan: UpdatePlan, frame: Frame) -> Frame:
    """The frame of the same call in which each strided vector is replaced by its copy."""
    if not plan.gathered:
        return frame
    words = CALL_BYTES // INT64.size
    homes = {CALL: frame.fn.local(I64, words)}
    for word in range(words):
        (homes[CALL] + word).store((frame.pointer(CALL, INT64) + word).load())
    for matrix in plan.gathered:
        is_dense, own, copy = _stride(frame, "leading", matrix).equals(1), *_homes(plan, frame, matrix)
        homes[matrix.name] = Pointer(is_dense.select(own.address, copy.address), own.element)
        batch_stride = is_dense.select(_stride(frame, "batch_strides", matrix), matrix.rows)
        (homes[CALL] + call_word("batch_strides", matrix)).store(batch_stride)
    return frame.within(homes, frame.scratch)


def _move(plan: UpdatePlan, frame: Frame, matrix: Matrix, gathers: bool) -> None:
    """Copy a strided vector into the scratch, or back. A dense one, or a matrix, needs nothing."""
    if matrix not in plan.gathered:
        return
    fn, parts, increment = frame.fn, plan.product.parts, _stride(frame, "leading", matrix)
    own, copy = _homes(plan, frame, matrix)
    with fn.when(~increment.equals(1)):
        for batch in fn.loop(0, plan.update.batch):
            first = own + _stride(frame, "batch_strides", matrix) * batch * parts
            for row in fn.loop(0, matrix.rows):
                strided, dense = first + increment * row * parts, copy + (batch * matrix.rows + row) * parts
                read, written = (strided, dense) if gathers else (dense, strided)
                written.store(read.load(parts))


def _homes(plan: UpdatePlan, frame: Frame, matrix: Matrix) -> tuple[Pointer, Pointer]:
    """The caller's vector, and the room for its copy."""
    own = frame.pointer(matrix.name, plan.product.dtype)
    return own, (frame.scratch + plan.gathered[matrix]).to(own.element)


def _stride(frame: Frame, field: str, matrix: Matrix) -> Value:
    return (frame.pointer(CALL, INT64) + call_word(field, matrix)).load()
