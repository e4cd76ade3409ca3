"""The C header of an export."""

import re
from collections.abc import Sequence

from tilewright.codegen.c_interface import NULL_ARGUMENT, OVERLAP, UNSUPPORTED
from tilewright.ir.operand import Operand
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
    operands, prefix = [*inputs, *outputs], name.upper()
    names = parameter_names(operands)
    types = [*(f"const {each.dtype.c_name}" for each in inputs), *(each.dtype.c_name for each in outputs)]
    parameters = [f"{c_type} *{parameter}" for c_type, parameter in zip(types, names, strict=True)]

    sizes = {f"INPUT_{place}": each.nbytes for place, each in enumerate(inputs)}
    sizes |= {f"OUTPUT_{place}": each.nbytes for place, each in enumerate(outputs)}
    sizes["WORKSPACE"] = workspace_bytes
    defines = "\n".join(f"#define {prefix}_{array}_BYTES {size}" for array, size in sizes.items())

    usage = [
        "Arrays are dense and row-major, and need only their elements' alignment.",
        *map(_describe, names, operands),
        f"`workspace` is scratch memory of {prefix}_WORKSPACE_BYTES, one for each concurrent call. If that",
        f"is 0, it may be NULL. Returns 0, or {NULL_ARGUMENT} if a pointer that it needs is NULL.",
        f"Returns {UNSUPPORTED} if this processor lacks the instructions that the code needs.",
        f"Returns {OVERLAP}, and writes nothing, if a result or the workspace overlaps another array.",
        *(f"Returns {NULL_ARGUMENT + number} if {text}." for number, text in enumerate(failures, 1)),
    ]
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
int {name}({", ".join([*parameters, "void *workspace"])});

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


def _comment(lines: Sequence[str]) -> str:
    """A C comment. Nothing in the text can end it, begin another, or join two lines by a backslash or a trigraph."""
    printable = (re.sub(r"[^ -~]|\\|\?(?=\?)", "_", line) for line in lines)
    safe = (line.replace("*/", "* /").replace("/*", "/ *") for line in printable)
    return "/* " + "\n * ".join(safe) + " */"
