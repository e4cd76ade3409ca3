"""A BLAS as a kernel: native code with our kernels' signature, so that the same native loop times both."""

from collections.abc import Iterator

from llvmlite import ir

from ..codegen.builder import Module
from ..codegen.contraction import operand_views
from ..codegen.epilogue import epilogue_pass
from ..codegen.kernel import ENTRY, Frame
from ..codegen.values import I32, PTR, VOID, Pointer, Value, element_type
from ..codegen.vectors import Vectors
from ..ir.dtypes import F32
from ..ir.matmul import Matmul
from ..runtime.loader import Loaded, load_module
from ..schedules.product import Product, product_of
from ..schedules.storage import Storage
from ..targets.host import host_target
from .blas import Blas

_ROW_MAJOR, _NO_TRANS, _TRANS = 101, 111, 112


def peer_kernels(blas: Blas, workload: Matmul) -> Iterator[Loaded]:
    """Each way in which this library can compute the workload: gemm, and gemv if one operand is a vector."""
    prefix = "s" if workload.dtype == F32 else "d"
    for routine in ("gemm", "gemv") if 1 in (workload.m, workload.n) else ("gemm",):
        yield load_module(_generate(blas, workload, routine), ENTRY, {routine: blas.address(prefix + routine)})


def _product(workload: Matmul) -> Product:
    target = host_target()
    return product_of(workload.lower(), target.instructions(workload.dtype)["fma"][target.vector_bits])


def _generate(blas: Blas, workload: Matmul, routine: str) -> Module:
    """The library's call for each batch, then one vectorised pass for the whole epilogue."""
    target, product, element = host_target(), _product(workload), element_type(workload.dtype)
    module = Module(target)
    fn = module.function(ENTRY, [PTR], exported=True)
    views = operand_views(Frame(fn, workload.operands, Storage([]), {}), product)

    def sizes(*values: int) -> list[Value]:
        return [fn.value(ir.IntType(blas.integer_bits)(value)) for value in values]

    def transposed(flag: bool) -> Value:
        return fn.value(I32(_TRANS if flag else _NO_TRANS))

    one, zero = fn.value(element(1.0)), fn.value(element(0.0))
    a_shape, b_shape = (operand.shape[-2:] for operand in workload.inputs[:2])
    for batch in fn.loop(0, workload.batch):
        a, b, out = (views[name].at(batch=batch).origin for name in ("a", "b", "out"))
        arguments: list[Value | Pointer]
        if routine == "gemm":
            arguments = [transposed(workload.ta), transposed(workload.tb), *sizes(workload.m, workload.n, workload.k)]
            arguments += [one, a, *sizes(a_shape[1]), b, *sizes(b_shape[1]), zero, out, *sizes(workload.n)]
        else:
            matrix, shape, flag, vector = (
                (a, a_shape, workload.ta, b) if workload.n == 1 else (b, b_shape, not workload.tb, a)
            )
            arguments = [transposed(flag), *sizes(*shape), one, matrix, *sizes(shape[1])]
            arguments += [vector, *sizes(1), zero, out, *sizes(1)]
        fn.call(routine, VOID, fn.value(I32(_ROW_MAJOR)), *arguments)
    if product.has_epilogue:
        vectors = Vectors(fn, element, target.vector_bits // workload.dtype.bits)
        epilogue_pass(vectors, product, views, [views["out"]])
    fn.ret()
    return module
