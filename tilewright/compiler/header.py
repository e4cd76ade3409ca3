"""The C header of an export."""

import re
from collections.abc import Sequence
from pathlib import Path

from tilewright.codegen.c_interface import NULL_ARGUMENT
from tilewright.ir.errors import Error, quote
from tilewright.ir.functions import LIBM
from tilewright.ir.operand import Operand
from tilewright.targets.target import CpuTarget

_C_TYPES = {"f32": "float", "f64": "double", "bf16": "uint16_t", "f16": "uint16_t", "bool": "uint8_t"}
"""The integer types have the names of <stdint.h>."""

# The keywords of C and C++, and the functions that the object itself calls.
_RESERVED = re.compile(
    r"""alignas|alignof|and|and_eq|asm|auto|bitand|bitor|bool|break|case|catch|char|class|compl|concept|const
    |consteval|constexpr|constinit|const_cast|continue|decltype|default|delete|do|double|dynamic_cast|else|enum
    |explicit|export|extern|false|float|for|friend|goto|if|inline|int|long|mutable|namespace|new|noexcept|not
    |not_eq|nullptr|operator|or|or_eq|private|protected|public|register|reinterpret_cast|requires|restrict|return
    |short|signed|sizeof|static|static_assert|static_cast|struct|switch|template|this|thread_local|throw|true|try
    |typedef|typeid|typename|typeof|union|unsigned|using|virtual|void|volatile|while|xor|xor_eq
    |main|getpid|getauxval|sysctlbyname|memmove|sched_yield|memcpy|memset|pthread_\w+|tilewright_\w+|_[A-Z_]\w*""",
    re.VERBOSE,
)
_LIBM = {name + suffix for name in (*LIBM, "floor", "ceil", "roundeven") for suffix in ("", "f")}


def function_name(stem: Path) -> str:
    name = stem.name
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,199}", name) or _RESERVED.fullmatch(name) or name in _LIBM:
        raise Error(
            f"{quote(name)} cannot name a C function; end the output path in a name of letters, digits and "
            "underscores that C does not reserve, with no extension, as in out/layer1"
        )
    return name


def header(
    name: str,
    target: CpuTarget,
    about: Sequence[str],
    inputs: Sequence[Operand],
    outputs: Sequence[Operand],
    workspace_bytes: int,
    failures: Sequence[str] = (),
) -> str:
    """`about` and `failures` may hold any text."""
    operands, macro = [*inputs, *outputs], name.upper()
    names = _parameter_names(operands)
    types = [
        f"{'const ' * (at < len(inputs))}{_C_TYPES.get(x.dtype.name, f'{x.dtype}_t')}" for at, x in enumerate(operands)
    ]
    parameters = [*(f"{type_} *{each}" for type_, each in zip(types, names, strict=True)), "void *workspace"]
    sizes = {
        f"{role}_{at}": x.nbytes for role, own in (("INPUT", inputs), ("OUTPUT", outputs)) for at, x in enumerate(own)
    }
    defines = "\n".join(
        f"#define {macro}_{what}_BYTES {size}" for what, size in (sizes | {"WORKSPACE": workspace_bytes}).items()
    )
    usage = [
        "Arrays are dense and row-major, and need only their elements' alignment. No result may overlap another array.",
        *(
            f"  {each}: {' x '.join(map(str, x.shape)) or 'one'} {x.dtype}{f' ({x.name})' * (each != x.name)}"
            for each, x in zip(names, operands, strict=True)
        ),
        f"`workspace` is scratch memory of {macro}_WORKSPACE_BYTES, one for each concurrent call. If that",
        f"is 0, it may be NULL. Returns 0, or {NULL_ARGUMENT} if a pointer that it needs is NULL.",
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
int {name}({", ".join(parameters)});

/* Whether this processor can run {name}. Safe to call on any {target.architecture.name} one. */
int {name}_supported(void);

#ifdef __cplusplus
}}
#endif

#endif
"""


def _parameter_names(operands: Sequence[Operand]) -> list[str]:
    """An operand's own name where that is surely no keyword, type or macro. Otherwise one is made from its place."""
    names: list[str] = []
    for place, operand in enumerate(operands):
        name = operand.name
        is_plain = re.fullmatch(r"[a-z][a-z0-9_]{0,60}", name) and not re.fullmatch(r".*_t|array\d+", name)
        is_free = not _RESERVED.fullmatch(name) and name not in (
            *names,
            "workspace",
            "errno",
            "linux",
            "unix",
            "complex",
        )
        names.append(name if is_plain and is_free else f"array{place}")
    return names


def _comment(lines: Sequence[str]) -> str:
    """Nothing in the text can end the comment, begin another, or join two lines."""
    safe = (re.sub(r"[^ -~]|\\|\?(?=\?)", "_", line).replace("*/", "* /").replace("/*", "/ *") for line in lines)
    return "/* " + "\n * ".join(safe) + " */"
