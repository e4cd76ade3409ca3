"""The C function of an exported BLAS routine. It takes CBLAS's row-major arguments, without the sizes and flags."""

from dataclasses import dataclass
from typing import Literal

from tilewright.ir.routines import Routine
from tilewright.ir.update import CALL_BYTES, CALL_OFFSETS, Matrix
from tilewright.schedules.updates.product import call_word
from tilewright.targets.target import CpuTarget

from .builder import Function, Module
from .c_interface import NULL_ARGUMENT, OVERLAP
from .values import I8, I32, I64, PTR, VOID, Pointer, Type, Value, element_type

BAD_STRIDE = -3
"""The status for a leading dimension that is shorter than a row, or for an increment or a result's stride of 0."""


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: Literal["scalar", "array", "leading", "batch_strides", "workspace"]
    c_type: str
    type: Type
    matrix: Matrix | None = None


def routine_parameters(routine: Routine) -> list[Parameter]:
    """As in CBLAS, complex arrays are untyped and complex scalars are passed by address."""
    number = routine.number
    c_element = "void" if number.is_complex else number.part.c_name

    def scalar(name: str) -> Parameter:
        if number.is_complex and not routine.has_real_scalars:
            return Parameter(name, "scalar", "const void *", PTR)
        return Parameter(name, "scalar", f"{number.part.c_name} ", element_type(number.part))

    parameters = [scalar("alpha")]
    for matrix in routine.matrices:
        (array, leading), is_result = routine.names[matrix.name], matrix.name == "out"
        parameters += [scalar("beta")] if is_result and routine.has_beta else []
        parameters.append(Parameter(array, "array", f"{'' if is_result else 'const '}{c_element} *", PTR, matrix))
        parameters.append(Parameter(leading, "leading", "int64_t ", I64, matrix))
        if routine.batches > 1:
            parameters.append(Parameter(f"stride_{array}", "batch_strides", "int64_t ", I64, matrix))
    return [*parameters, Parameter("workspace", "workspace", "void *", PTR)]


def generate_routine_interface(
    target: CpuTarget, name: str, entry: str, routine: Routine, workspace_bytes: int
) -> Module:
    """`int name(...)`, which checks its arguments, fills in the record of the call and runs `entry`."""
    module, parameters = Module(target), routine_parameters(routine)
    fn = module.function(name, [each.type for each in parameters], I32, exported=True, baseline=True)
    given = dict(zip((each.name for each in parameters), fn.arguments, strict=True))
    record = fn.local(I64, CALL_BYTES // 8)
    record.store(fn.zeros(I64, CALL_BYTES // 8))

    for parameter in parameters:
        value = given[parameter.name]
        if parameter.type == PTR and (parameter.kind != "workspace" or workspace_bytes):
            _refuse(fn, value.convert("ptrtoint", I64).equals(0), NULL_ARGUMENT)
        if parameter.kind == "scalar":
            number = Pointer(value, element_type(routine.number.part)).load(2) if parameter.type == PTR else value
            (record.to(I8) + CALL_OFFSETS[parameter.name]).store(number)
        elif parameter.matrix and parameter.kind != "array":
            _refuse(fn, _is_bad_stride(routine, parameter, value), BAD_STRIDE)
            (record + call_word(parameter.kind, parameter.matrix)).store(value)

    *inputs, result = (_first_element(routine, matrix, given) for matrix in routine.matrices)
    for other in inputs:
        # Blocks of one larger matrix interleave without sharing an element, so ranges of addresses prove nothing.
        _refuse(fn, other.convert("ptrtoint", I64).equals(result.convert("ptrtoint", I64)), OVERLAP)
    slots = [*inputs, record.address, result, given["workspace"]]
    table = fn.local(PTR, len(slots))
    for place, address in enumerate(slots):
        (table + place).store(address)
    fn.call(entry, VOID, table)
    fn.ret(0)
    return module


def _refuse(fn: Function, condition: Value | bool, status: int) -> None:
    if condition is not False:
        with fn.when(condition):
            fn.ret(status)


def _is_bad_stride(routine: Routine, parameter: Parameter, stride: Value) -> Value | bool:
    assert parameter.matrix
    if parameter.kind == "batch_strides":
        return parameter.matrix.name == "out" and stride.equals(0)
    return stride.equals(0) if parameter.matrix.name in routine.vectors else stride < parameter.matrix.columns


def _first_element(routine: Routine, matrix: Matrix, given: dict[str, Value]) -> Value:
    """BLAS passes a vector with a negative increment by its lowest address, which is its last element's."""
    array, stride = (given[name] for name in routine.names[matrix.name])
    if matrix.name not in routine.vectors:
        return array
    backwards = (stride < 0).select(stride, 0)
    return (Pointer(array, I8) + backwards * ((1 - matrix.rows) * routine.number.size)).address
