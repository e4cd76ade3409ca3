"""The function that C programs call: it gathers its arguments and the constants, and runs the kernel."""

from collections.abc import Mapping

import numpy as np

from ..ir.dtypes import Array
from ..ir.workload import Workload
from ..targets.target import CACHE_LINE, Target
from .builder import Module
from .kernel import ENTRY
from .values import I8, I32, I64, PTR, VOID

NULL_ARGUMENT = 1


def generate_interface(
    workload: Workload, target: Target, name: str, constants: Mapping[str, Array], needs_workspace: bool
) -> list[str]:
    """Modules that define `int name(inputs..., out, workspace)` and hold the constants, already packed."""
    module = Module(target)
    operands = workload.operands
    fn = module.function(name, [PTR] * (len(operands) - len(constants) + 1), I32, exported=True, baseline=True)
    arguments = fn.local(PTR, len(operands) + 1)
    for pointer in fn.arguments if needs_workspace else fn.arguments[:-1]:
        with fn.when(pointer.convert("ptrtoint", I64).equals(0)):
            fn.ret(NULL_ARGUMENT)
    passed = iter(fn.arguments)
    for slot, operand in enumerate(operands):
        is_constant = operand.name in constants
        (arguments + slot).store(fn.value(module.external(_symbol(operand.name), I8)) if is_constant else next(passed))
    (arguments + len(operands)).store(next(passed))
    fn.call(ENTRY, VOID, arguments)
    fn.ret(0)
    return [str(module), *(_data(target, _symbol(name), array) for name, array in constants.items())]


def _symbol(name: str) -> str:
    return f"tilewright_constant_{name}"


def _data(target: Target, symbol: str, array: Array) -> str:
    """Written as text directly: llvmlite would spell out megabytes of weights byte by byte in Python."""
    escaped = np.ascontiguousarray(array).tobytes().hex("\\")
    return (
        f'target triple = "{target.triple}"\n'
        f'@{symbol} = constant [{array.nbytes} x i8] c"\\{escaped}", align {CACHE_LINE}'
    )
