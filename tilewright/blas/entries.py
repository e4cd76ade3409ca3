"""The functions that a program calls in place of its BLAS's, and the way on to the library's own.

On x86-64 and on AArch64, every integer or pointer takes one word of the arguments, and floats have registers of their
own. So an entry point only copies its arguments to an array, and one function can pass any such array on.
"""

import numpy as np
from llvmlite import ir

from tilewright.codegen.builder import Function, Module
from tilewright.codegen.values import I32, I64, PTR, VOID, Value

from .interfaces import (
    ARRAYS,
    ENTRIES,
    LEADING,
    OPTIONS,
    ROUTINE_NAMES,
    SCALARS,
    SIZES,
    STRIDES,
    Entry,
    Flag,
    routine_code,
)
from .words import WORD, Fields, Layout, address_of, call_at, constant, function, pointer

HANDLER = "tilewright_blas_handle"
"""`void handle(entry, arguments, return address)`, which the recorder and the server each define."""

MAX_WORDS = max(len(entry.words) for entry in ENTRIES)
ARGUMENT_WORDS = MAX_WORDS + len(SCALARS)
"""The floats come after the words."""

PARAMETERS = (*OPTIONS, *SIZES, *LEADING, *STRIDES, *ARRAYS, *SCALARS, "groups")
ABSENT = 255
_DOUBLE = ir.DoubleType()
_NAME_WORDS = 6
_PLACE_WORDS = -(-len(PARAMETERS) // WORD)

ENTRY = Layout(
    *("number", "routine", "code", "is_cblas", "is_wide", "is_grouped"),
    *("flips", "kept_flags", "refused_transa", "part_bytes", "number_bytes", "alpha_parts", "beta_parts"),
    row_major=_PLACE_WORDS,
    column_major=_PLACE_WORDS,
    symbol=_NAME_WORDS,
    isamax=_NAME_WORDS,
)
"""What the generated code knows of an entry point. For each storage order, a byte gives each parameter's place."""


def generate_entries(module: Module) -> None:
    table = ENTRY.pack([_describe(number, entry) for number, entry in enumerate(ENTRIES)])
    for number, entry in enumerate(ENTRIES):
        types = [I64] * len(entry.words) + [_DOUBLE] * len(entry.floats)
        fn = module.function(entry.symbol, types, exported=True, baseline=True)
        fn.raw.attributes.add("uwtable")
        arguments = fn.local(I64, ARGUMENT_WORDS)
        for name, value in zip([*entry.words, *entry.floats], fn.arguments, strict=True):
            (arguments + _place(entry, name)).store(value)
        description = constant(fn, "entries", table) + number * ENTRY.nbytes
        caller = fn.call("llvm.returnaddress", PTR, fn.value(I32(0)))
        fn.call(HANDLER, VOID, description, address_of(arguments), address_of(caller))
        fn.ret()


def begin_handler(module: Module) -> tuple[Function, Fields, Value, Value]:
    """The handler, with its entry's description, the address of the arguments, and the return address."""
    fn = function(module, HANDLER, 3, VOID, exported=True)
    return fn, ENTRY.at(fn.arguments[0]), fn.arguments[1], fn.arguments[2]


def forward(fn: Function, original: Value, arguments: Value) -> None:
    """Call a library's function. It ignores the arguments beyond its own. A float is the low half of a double."""
    words = [(pointer(arguments) + place).load() for place in range(MAX_WORDS)]
    floats = [(pointer(arguments, _DOUBLE) + place).load() for place in range(MAX_WORDS, ARGUMENT_WORDS)]
    call_at(fn, original, VOID, *words, *floats)


def _place(entry: Entry, parameter: str) -> int:
    if parameter in entry.floats:
        return MAX_WORDS + entry.floats.index(parameter)
    return entry.words.index(parameter) if parameter in entry.words else ABSENT


def _describe(number: int, entry: Entry) -> dict[str, object]:
    family, is_complex = entry.family, entry.number.is_complex
    is_rank_update = family.name in ("syrk", "herk", "syr2k", "her2k")
    # A complex rank update takes only one of T and C, and its name says whether it conjugates.
    refused_transa = Flag.TA if family.name.startswith("her") else Flag.TA | Flag.CONJA
    dropped_flags = Flag.CONJA | Flag.CONJB if is_rank_update or not is_complex else 0
    return {
        "number": number,
        "routine": ROUTINE_NAMES.index(entry.routine),
        "code": routine_code(family.operator, entry.number),
        "is_cblas": entry.spelling.is_cblas,
        "is_wide": entry.spelling.is_wide,
        "is_grouped": family.is_grouped,
        "flips": int(family.flips),
        "kept_flags": ~int(dropped_flags),
        "refused_transa": int(refused_transa) if is_rank_update and is_complex else -1,
        "part_bytes": entry.number.part.size,
        "number_bytes": entry.number.size,
        "alpha_parts": entry.parts("alpha"),
        "beta_parts": entry.parts("beta"),
        "row_major": _as_words(bytes(_place(entry, name) for name in PARAMETERS), _PLACE_WORDS),
        "column_major": _as_words(bytes(_place(entry, family.opposite(name)) for name in PARAMETERS), _PLACE_WORDS),
        "symbol": _as_words(entry.symbol.encode(), _NAME_WORDS),
        "isamax": _as_words(entry.spelling.pattern.format("isamax").encode(), _NAME_WORDS),
    }


def _as_words(data: bytes, words: int) -> object:
    return np.frombuffer(data.ljust(words * WORD, b"\0"), np.int64)
