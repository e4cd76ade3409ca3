"""The C header of an export."""

import re
from collections.abc import Mapping, Sequence

from tilewright.codegen.c_interface import NULL_ARGUMENT, OVERLAP, UNSUPPORTED
from tilewright.codegen.routine_interface import BAD_STRIDE, routine_parameters
from tilewright.ir.operand import Operand
from tilewright.ir.routines import Routine
from tilewright.ir.update import Kind, Matrix
from tilewright.targets.target import CpuTarget

from .c_names import parameter_names, support_test_name


def header(
    name: str,
    target: CpuTarget,
    about: Sequence[str],
    inputs: Sequence[Operand],
    outputs: Sequence[Operand],
    workspace_bytes: int,
    failures: Sequence[str] = (),
) -> str:
    """`about` opens the header, and `failures` describes a model's checks in order. Both may hold any text."""
    operands = [*inputs, *outputs]
    names = parameter_names(operands)
    types = [*(f"const {each.dtype.c_name}" for each in inputs), *(each.dtype.c_name for each in outputs)]
    parameters = [f"{c_type} *{parameter}" for c_type, parameter in zip(types, names, strict=True)]

    sizes = {f"INPUT_{place}": each.nbytes for place, each in enumerate(inputs)}
    sizes |= {f"OUTPUT_{place}": each.nbytes for place, each in enumerate(outputs)}
    sizes["WORKSPACE"] = workspace_bytes

    usage = [
        "Arrays are dense and row-major, and need only their elements' alignment.",
        *map(_describe, names, operands),
        *_common_usage(name),
        f"Returns {OVERLAP}, and writes nothing, if a result or the workspace overlaps another array.",
        *(f"Returns {NULL_ARGUMENT + number} if {text}." for number, text in enumerate(failures, 1)),
    ]
    return _file(name, target, about, sizes, usage, [*parameters, "void *workspace"])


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
    return _file(name, target, about, {"WORKSPACE": workspace_bytes}, usage, parameters)


def _common_usage(name: str) -> list[str]:
    return [
        f"`workspace` is scratch memory of {name.upper()}_WORKSPACE_BYTES, one for each concurrent call. If that",
        f"is 0, it may be NULL. Returns 0, or {NULL_ARGUMENT} if a pointer that it needs is NULL.",
        f"Returns {UNSUPPORTED} if this processor lacks the instructions that the code needs.",
    ]


def _file(
    name: str,
    target: CpuTarget,
    about: Sequence[str],
    sizes: Mapping[str, int],
    usage: Sequence[str],
    parameters: Sequence[str],
) -> str:
    defines = "\n".join(f"#define {name.upper()}_{array}_BYTES {size}" for array, size in sizes.items())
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
