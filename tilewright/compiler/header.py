"""The C header of an export."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType

from tilewright.codegen.c_interface import BAD_SIZE, NULL_ARGUMENT, OVERLAP, UNSUPPORTED
from tilewright.codegen.routine_interface import BAD_STRIDE, routine_parameters
from tilewright.ir.operand import Operand
from tilewright.ir.rooms import widest
from tilewright.ir.routines import Routine
from tilewright.ir.sizes import Dim, Symbol, is_fixed, value_of
from tilewright.ir.statuses import NEEDS_ROOM
from tilewright.ir.update import Kind, Matrix
from tilewright.targets.target import CpuTarget

from .c_names import byte_count_names, parameter_names, size_names, support_test_name


def header(
    name: str,
    target: CpuTarget,
    about: Sequence[str],
    inputs: Sequence[Operand],
    outputs: Sequence[Operand],
    workspace_bytes: int,
    failures: Sequence[str] = (),
    symbols: Sequence[Symbol] = (),
    rooms: Mapping[Symbol, Dim] = MappingProxyType({}),
    updated: Sequence[str] = (),
) -> str:
    """`about` opens the header, and `failures` describes a model's checks in order. Both may hold any text.

    With `rooms`, the last output takes the sizes that the model measures.
    """
    operands = [*inputs, *outputs]
    names = parameter_names(operands)
    types = ["const " * (x.name not in updated) + x.dtype.c_name for x in inputs] + [x.dtype.c_name for x in outputs]
    in_c = [replace(x, name=own) for x, own in zip(symbols, size_names(symbols, operands), strict=True)]
    renamed = {old.name: new.size for old, new in zip(symbols, in_c, strict=True)}
    shown = [replace(each, shape=tuple(value_of(size, renamed) for size in each.shape)) for each in operands]
    parameters = [f"{c_type} *{parameter}" for c_type, parameter in zip(types, names, strict=True)]

    sizes = {f"INPUT_{place}": each.nbytes for place, each in enumerate(inputs)}
    sizes |= {f"OUTPUT_{place}": widest(each.nbytes, rooms) for place, each in enumerate(outputs)}
    sizes |= {} if symbols else {"WORKSPACE": workspace_bytes}
    defines = {f"{array}_BYTES": size for array, size in sizes.items() if is_fixed(size)}
    for each in in_c:
        defines |= {f"{each.name.upper()}_MIN": each.low, f"{each.name.upper()}_MAX": each.high}

    usage = [
        "Arrays are dense and row-major, and need only their elements' alignment.",
        *map(_describe, names, shown),
        *(f"{own} is changed in place." for own, each in zip(names, inputs, strict=False) if each.name in updated),
        *_measured_usage(names[-1], {each: value_of(room, renamed) for each, room in rooms.items()}),
        *_common_usage(name, in_c),
        f"Returns {OVERLAP}, and writes nothing, if a result or the workspace overlaps another array.",
        *(f"Returns {NULL_ARGUMENT + number} if {text}." for number, text in enumerate(failures, 1)),
    ]
    counts = [f"int64_t {each}" for each in in_c]
    more = _byte_counts(name, ", ".join(counts)) if symbols else ""
    return _file(name, target, about, defines, usage, [*counts, *parameters, "void *workspace"], more)


def routine_header(name: str, target: CpuTarget, about: Sequence[str], routine: Routine, workspace_bytes: int) -> str:
    usage = [
        "As BLAS's routine in row-major order, with the sizes and options above. Strides count elements.",
        *(_describe_matrix(routine, each) for each in routine.matrices),
        "With alpha 0, the factors are not read." + " With beta 0, the result is not read." * routine.has_beta,
        *_common_usage(name),
        f"Returns {OVERLAP} if the result is one of the inputs. It must share no element with them.",
        f"Returns {BAD_STRIDE} if a leading dimension is shorter than a row, or if an increment or the",
        "result's batch stride is 0. After an error, nothing has been written.",
    ]
    parameters = [each.c_type + each.name for each in routine_parameters(routine)]
    return _file(name, target, about, {"WORKSPACE_BYTES": workspace_bytes}, usage, parameters)


def _measured_usage(parameter: str, rooms: Mapping[Symbol, Dim]) -> list[str]:
    lines = [
        "Some sizes follow from the inputs' values. A result with such a size lies dense at the start of its room.",
        *(
            f"  {parameter}[{place}] is set to {each}, which has room up to {rooms[each]}"
            for place, each in enumerate(rooms)
        ),
        f"Returns {NEEDS_ROOM} if one of them exceeds the room that you gave. Call again with at least that much.",
    ]
    return lines if rooms else []


def _byte_counts(name: str, sizes: str) -> str:
    workspace, output = byte_count_names(name)
    return f"""
/* The bytes of the workspace, and of the result with this number from 0, for a call with these sizes.
 * Both give {BAD_SIZE} for sizes that {name} would refuse, or if there is no such result. */
int64_t {workspace}({sizes});
int64_t {output}(int output, {sizes});
"""


def _common_usage(name: str, symbols: Sequence[Symbol] = ()) -> list[str]:
    workspace_bytes = f"{byte_count_names(name)[0]}(...) bytes" if symbols else f"{name.upper()}_WORKSPACE_BYTES"
    return [
        *(f"Returns {BAD_SIZE}, and writes nothing, unless {x} is from {x.low} to {x.high}." for x in symbols),
        f"`workspace` is scratch memory of {workspace_bytes}, one for each concurrent call. If that",
        f"is 0, it may be NULL. Returns 0, or {NULL_ARGUMENT} if a pointer that it needs is NULL.",
        f"Returns {UNSUPPORTED} if this processor lacks the instructions that the code needs.",
    ]


def _file(
    name: str,
    target: CpuTarget,
    about: Sequence[str],
    numbers: Mapping[str, int],
    usage: Sequence[str],
    parameters: Sequence[str],
    more: str = "",
) -> str:
    defines = "\n".join(f"#define {name.upper()}_{label} {number}" for label, number in numbers.items())
    return f"""\
{_comment(about)}
#ifndef TILEWRIGHT_{name}_H
#define TILEWRIGHT_{name}_H

#include <stdint.h>

{defines}

#ifdef __cplusplus
extern "C" {{
#endif

{_comment(usage)}
int {name}({", ".join(parameters)});
{more}
/* Whether this processor can run {name}. Safe to call on any {target.architecture.name} one. */
int {support_test_name(name)}(void);

#ifdef __cplusplus
}}
#endif

#endif
"""


def _describe(parameter: str, operand: Operand) -> str:
    shape = " x ".join(map(str, operand.shape)) or "one"
    own_name = "" if parameter == operand.name else f" ({operand.name})"
    return f"  {parameter}: {shape} {operand.dtype}{own_name}"


def _describe_matrix(routine: Routine, matrix: Matrix) -> str:
    array, leading = routine.names[matrix.name]
    sizes = [routine.batches] * (routine.batches > 1) + [matrix.rows]
    sizes += [] if matrix.name in routine.vectors else [matrix.columns]
    words = [f"{' x '.join(map(str, sizes))} {routine.number}"]
    if matrix.structure:
        words.append(f"only its {'upper' if matrix.structure.upper else 'lower'} triangle")
        words += ["without the diagonal"] * (matrix.structure.kind is Kind.UNIT_TRIANGULAR)
    return f"  {array}: {', '.join(words)}; tuned for {leading} = {matrix.leading}"


def _comment(lines: Sequence[str]) -> str:
    """A C comment. Nothing in the text can end it, begin another, or join two lines by a backslash or a trigraph."""
    printable = (re.sub(r"[^ -~]|\\|\?(?=\?)", "_", line) for line in lines)
    safe = (line.replace("*/", "* /").replace("/*", "/ *") for line in printable)
    return "/* " + "\n * ".join(safe) + " */"
