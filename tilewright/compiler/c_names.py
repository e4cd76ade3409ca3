"""The names that an export may give to its functions and their parameters in C."""

import ctypes
import ctypes.util
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from tilewright.ir.errors import Error, quote
from tilewright.ir.operand import Operand
from tilewright.ir.sizes import Symbol

_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t class
    co_await co_return co_yield compl concept const consteval constexpr constinit const_cast continue decltype default
    delete do double dynamic_cast else enum explicit export extern false float for friend goto if inline int long
    mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected public register
    reinterpret_cast requires restrict return short signed sizeof static static_assert static_cast struct switch
    template this thread_local throw true try typedef typeid typename typeof typeof_unqual union unsigned using virtual
    void volatile wchar_t while xor xor_eq
"""
# Macros and types that compilers and the usual headers define. No library has a symbol for them.
_FROM_HEADERS = """
    EOF FILE INFINITY NAN NULL alloca assert complex double_t errno float_t fpclassify imaginary isfinite isgreater
    isgreaterequal isinf isless islessequal islessgreater isnan isnormal isunordered linux noreturn offsetof ptrdiff_t
    signbit size_t ssize_t std stderr stdin stdout unix va_arg va_copy va_end va_list va_start
"""
# Symbols that the linker adds to every program, or that the object calls on a system other than this one.
_LINKED = """
    _edata _end _etext _fini _init _start at_quick_exit atexit data_start getauxval main roundeven roundevenf
    sysctlbyname
"""
_RESERVED_WORDS = frozenset(f"{_KEYWORDS} {_FROM_HEADERS} {_LINKED}".split())
_RESERVED_PATTERNS = re.compile(
    r"""_[A-Z_]\w*                                                    # C keeps these for its implementations.
    | pthread_\w+ | tilewright_\w+
    | u?int(_least|_fast)?(\d+|ptr|max)_t | U?INT\w*_(MIN|MAX|C) | SIZE_MAX  # The header includes <stdint.h>.
    """,
    re.VERBOSE,
)


def function_name(stem: Path) -> str:
    """The name of the function that is exported to this path, if C allows it."""
    name = stem.name
    symbols = (name, support_test_name(name), *byte_count_names(name))
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,199}", name) or any(map(_is_reserved, symbols)):
        raise Error(
            f"{quote(name)} cannot name a C function; end the output path in a name of letters, digits and "
            "underscores that C does not reserve, with no extension, as in out/layer1"
        )
    if any(map(_is_in_the_c_library, symbols)):
        raise Error(
            f"{quote(name)} cannot name a C function, because it would replace the C library's own in every program "
            f"that links it; end the output path in another name, such as {name}_kernel"
        )
    return name


def support_test_name(name: str) -> str:
    """The name of the function that tells whether a processor can run the export `name`."""
    return f"{name}_supported"


def byte_count_names(name: str) -> tuple[str, str]:
    """The names of the functions that give the bytes of the workspace and of a result, if the export has ranges."""
    return f"{name}_workspace_bytes", f"{name}_output_bytes"


def parameter_names(operands: Sequence[Operand]) -> list[str]:
    return _free_names([each.name for each in operands], "array", ["workspace"])


def size_names(symbols: Sequence[Symbol], operands: Sequence[Operand]) -> list[str]:
    return _free_names([each.name for each in symbols], "size", [*parameter_names(operands), "workspace", "output"])


def _free_names(wanted: Sequence[str], stand_in: str, taken: Sequence[str]) -> list[str]:
    """Each name as it is, if that is surely no keyword, type or macro. Otherwise one is made from its place."""
    names: list[str] = []
    for place, own in enumerate(wanted):
        is_plain = re.fullmatch(r"[a-z][a-z0-9_]{0,60}", own) and not re.fullmatch(rf".*_t|{stand_in}\d+_*", own)
        name = own if is_plain and not _is_reserved(own) and own not in (*names, *taken) else f"{stand_in}{place}"
        while name in taken:
            name += "_"
        names.append(name)
    return names


def _is_reserved(name: str) -> bool:
    return name in _RESERVED_WORDS or _RESERVED_PATTERNS.fullmatch(name) is not None


def _is_in_the_c_library(name: str) -> bool:
    """This machine's libraries answer for every target, since C and POSIX fix nearly all of their names."""
    for library in _c_libraries():
        try:
            library[name]
        except AttributeError:
            continue
        return True
    return False


@cache
def _c_libraries() -> list[ctypes.CDLL]:
    return [ctypes.CDLL(ctypes.util.find_library(name)) for name in ("c", "m")]
