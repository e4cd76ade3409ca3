"""A product as calls to CBLAS: one for each batch, then one vectorised pass for the whole epilogue."""

from tilewright.ir.dtypes import F32
from tilewright.ir.matmul import Matmul
from tilewright.schedules.algorithms.plans import LibraryPlan
from tilewright.schedules.contraction.product import product_of

from ..kernel import Frame
from ..values import I32, VOID, Index, Pointer, Value, element_type
from ..vectors import Vectors
from .epilogue import epilogue_pass
from .phases import operand_views

PREFIX = "tilewright_blas_"
"""Of the symbols that whoever loads such a kernel must bind."""

_ROW_MAJOR, _NO_TRANS, _TRANS = 101, 111, 112


def call_library(plan: LibraryPlan, frame: Frame, _: Index) -> None:
    """The library's threads are a setting of the whole process, which is put back afterwards."""
    fn, wanted = frame.fn, frame.fn.value(I32(plan.schedule.threads))
    before = fn.call(f"{PREFIX}get_num_threads", I32)
    with fn.when(~before.equals(wanted)):
        fn.call(f"{PREFIX}set_num_threads", VOID, wanted)
    call_blas(frame, plan.matmul, "gemv" if 1 in (plan.matmul.m, plan.matmul.n) else "gemm")
    with fn.when(~before.equals(wanted)):
        fn.call(f"{PREFIX}set_num_threads", VOID, before)


def routine_name(matmul: Matmul, routine: str) -> str:
    return ("s" if matmul.dtype == F32 else "d") + routine


def call_blas(frame: Frame, matmul: Matmul, routine: str) -> None:
    """`routine` is `gemm` or `gemv`. Sizes pass as 64 bits, of which a library with 32 reads the low half."""
    fn, target, element = frame.fn, frame.fn.module.target, element_type(matmul.dtype)
    product = product_of(matmul.lower(), target.instructions(matmul.dtype)["fma"][target.vector_bits])
    views = operand_views(frame, product)

    def transposed(flag: bool) -> Value:
        return fn.value(I32(_TRANS if flag else _NO_TRANS))

    one, zero = fn.value(element(1.0)), fn.value(element(0.0))
    a_shape, b_shape = (operand.shape[-2:] for operand in matmul.inputs[:2])
    for batch in fn.loop(0, matmul.batch):
        a, b, out = (views[name].at(batch=batch).origin for name in ("a", "b", "out"))
        arguments: list[Value | Pointer | int]
        if routine == "gemm":
            arguments = [transposed(matmul.ta), transposed(matmul.tb), matmul.m, matmul.n, matmul.k]
            arguments += [one, a, a_shape[1], b, b_shape[1], zero, out, matmul.n]
        else:
            matrix, shape, flag, vector = (
                (a, a_shape, matmul.ta, b) if matmul.n == 1 else (b, b_shape, not matmul.tb, a)
            )
            arguments = [transposed(flag), *shape, one, matrix, shape[1], vector, 1, zero, out, 1]
        fn.call(PREFIX + routine_name(matmul, routine), VOID, fn.value(I32(_ROW_MAJOR)), *arguments)
    if product.has_epilogue:
        epilogue_pass(Vectors(fn, element, target.vector_bits // matmul.dtype.bits), product, views, [views["out"]])
