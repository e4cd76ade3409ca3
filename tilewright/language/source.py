"""A kernel's source: its syntax, the names that it takes from outside, its hash, and the blame for a mistake."""

import ast
import contextlib
import dis
import functools
import hashlib
import inspect
import linecache
import sys
import sysconfig
import traceback
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.ir.errors import Error, KernelError

_LIBRARIES = (
    *map(Path, map(sysconfig.get_path, ("stdlib", "purelib"))),
    *(Path(__file__).parents[1] / x for x in ("ir", "language")),
)


@dataclass(frozen=True)
class ParsedFunction:
    """The syntax tree of a kernel's `def`, with the values of the global and enclosing names that it uses."""

    file: str
    tree: ast.FunctionDef
    names: dict[str, Any]

    @staticmethod
    def of(function: Callable[..., Any]) -> "ParsedFunction":
        if not isinstance(tree := _syntax(function), ast.FunctionDef):
            raise KernelError("a kernel must be a `def` whose source Python can find: in a file or in a notebook")
        return ParsedFunction(function.__code__.co_filename, tree, _outer_names(function))


def digest(*parts: object) -> str:
    """A hash of values and functions, and of all that those functions name.

    Comments, layout and decorators do not count.
    """
    seen: set[int] = set()

    def words(value: Any) -> Iterator[str]:
        if isinstance(value, dict | list | tuple):
            yield from (word for x in (value.items() if isinstance(value, dict) else value) for word in words(x))
        elif isinstance(value, set | frozenset):
            yield from sorted(map(repr, value))
        elif isinstance(value, np.ndarray):
            yield value.tobytes().hex()
        elif isinstance(value, functools.partial):
            yield from words([value.func, value.args, value.keywords])
        elif not (is_own(value) or is_own(type(value))):
            is_plain = " at 0x" not in repr(value) and not inspect.ismodule(value)
            yield repr(value) if is_plain else getattr(value, "__name__", "")
        elif id(value) not in seen:
            seen.add(id(value))
            yield from own_words(inspect.unwrap(value) if callable(value) else value)

    def own_words(value: Any) -> Iterator[str]:
        if isinstance(value, types.FunctionType):
            tree = _syntax(value)
            yield _spelling(tree) if tree else value.__code__.co_code.hex()
            yield from words([value.__defaults__, value.__kwdefaults__, _outer_names(value)])
        else:
            attributes = {name: x for name, x in getattr(value, "__dict__", {}).items() if not name.startswith("_")}
            yield from words([attributes, type(value)])

    return hashlib.sha256("\n".join(words(parts)).encode()).hexdigest()[:16]


def blamed(error: Exception, file: str, line: int) -> KernelError:
    """The error as a `KernelError` that names the line of the author's own code nearest to the mistake."""
    if getattr(error, "is_placed", False):
        assert isinstance(error, KernelError)
        return error
    own = [each for each in traceback.extract_tb(error.__traceback__) if not is_library(each.filename)]
    file, line = (own[-1].filename, own[-1].lineno or line) if own else (file, line)
    kind = "" if isinstance(error, Error) else f"{type(error).__name__}: "
    hint = "; a name that is new in a loop or a branch ends with it" * isinstance(error, NameError)
    placed = KernelError(
        f"{file}, line {line}: {kind}{error}{hint}\n    {linecache.getline(file, line).strip()}".rstrip()
    )
    vars(placed)["is_placed"] = True
    return placed


def is_library(file: str) -> bool:
    path = Path(file)
    return bool({"site-packages", "dist-packages"} & set(path.parts)) or any(map(path.is_relative_to, _LIBRARIES))


def is_own(value: object) -> bool:
    """Whether a module, a class or a function is the author's."""
    if isinstance(value, types.FunctionType):
        return not is_library(value.__code__.co_filename)
    if not isinstance(value, types.ModuleType | type):
        return hasattr(value, "__wrapped__") and is_own(value.__wrapped__)
    name = value.__module__ if isinstance(value, type) else value.__name__
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__") or ""
    is_ours = name.partition(".")[0] == __name__.partition(".")[0]
    return name in ("__main__", "<run_path>") or (not is_ours and file.endswith(".py") and not is_library(file))


def _syntax(function: Callable[..., Any]) -> ast.FunctionDef | ast.Lambda | None:
    if not isinstance(function, types.FunctionType):
        return None
    code = function.__code__
    linecache.checkcache(code.co_filename)
    with contextlib.suppress(SyntaxError):
        for node in ast.walk(ast.parse("".join(linecache.getlines(code.co_filename, function.__globals__)))):
            if isinstance(node, ast.FunctionDef | ast.Lambda) and getattr(node, "name", "<lambda>") == code.co_name:
                first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
                is_like = [each.arg for each in node.args.args] == list(code.co_varnames[: code.co_argcount])
                if first == code.co_firstlineno and (is_like or isinstance(node, ast.FunctionDef)):
                    return node
    return None


def _spelling(tree: ast.FunctionDef | ast.Lambda) -> str:
    body = tree.body[bool(ast.get_docstring(tree)) :] if isinstance(tree, ast.FunctionDef) else [tree.body]
    return "\n".join([*(each.arg for each in (*tree.args.args, *tree.args.kwonlyargs)), *map(ast.unparse, body)])


def _outer_names(function: Any) -> dict[str, Any]:
    def used(code: types.CodeType) -> Iterator[str]:
        yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
        yield from (name for each in code.co_consts if isinstance(each, types.CodeType) for name in used(each))

    names = {name: function.__globals__[name] for name in used(function.__code__) if name in function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It has no value yet.
            names[name] = cell.cell_contents
    return dict(sorted(names.items()))
