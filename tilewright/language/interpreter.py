"""Running a kernel's source on blocks. Python evaluates its expressions; its loops and branches are taken here."""

import ast
import builtins
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import Any

from tilewright.ir.dtypes import BOOL, INT64
from tilewright.ir.errors import KernelError
from tilewright.ir.expr import operations

from .blocks import Block, as_block
from .functions import maximum, minimum
from .loops import run_loop
from .source import ParsedFunction, blamed

_WORTH_KEEPING = 10
"""A value of more operations than this is computed once if its name is read twice."""
MAX_UNROLLED = 1024


@dataclass(frozen=True)
class _Range:
    start: Any
    stop: Any
    step: int

    def __iter__(self) -> Iterator[int]:
        return iter(static_range(self.start, self.stop, self.step))


def range(start: Any, stop: Any = None, step: int = 1) -> _Range:
    """A loop in the kernel. Its ends may be computed there, but its step is fixed."""
    start, stop = (0, start) if stop is None else (start, stop)
    if any(x.shape or x.dtype.is_real for x in map(as_block, (start, stop))) or not operator.index(step):
        raise KernelError("range takes single whole numbers, and a step that is not zero")
    return _Range(start, stop, operator.index(step))


def static_range(*bounds: int) -> builtins.range:
    """A loop that is written out, so that its variable is known at compile time."""
    if len(steps := builtins.range(*bounds)) > MAX_UNROLLED:
        raise KernelError(f"a loop of over {MAX_UNROLLED} steps cannot be written out")
    return steps


def _on_blocks(ours: Callable[[Any, Any], Block], python: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *x, **named: reduce(ours, x) if any(isinstance(each, Block) for each in x) else python(*x, **named)


_BUILT_IN = {"range": range, "min": _on_blocks(minimum, min), "max": _on_blocks(maximum, max)}


class _ReturnError(Exception):
    pass


class Interpreter:
    def __init__(self, source: ParsedFunction, arguments: dict[str, Any]) -> None:
        self._source, self._scope = source, dict(arguments)
        names = (each for each in ast.walk(source.tree) if isinstance(each, ast.Name))
        self._reads = Counter(each.id for each in names if isinstance(each.ctx, ast.Load))

    def run(self) -> None:
        self._guarded(self._source.tree.body)

    def _guarded(self, body: Sequence[ast.stmt]) -> None:
        """`if condition: return` leaves the rest to the other programs."""
        for place, statement in enumerate(body):
            with self._blaming(statement):
                match statement:
                    case ast.If(test, [ast.Return(None)], []) if _is_open(condition := self._value(test)):
                        rest = body[place + 1 :]
                        self._branch(~_single(condition), [], lambda: self._guarded(rest))  # noqa: B023
                        return
                try:
                    self._statement(statement, is_top=True)
                except _ReturnError:
                    return

    def _all(self, body: Sequence[ast.stmt], is_top: bool = False) -> None:
        for statement in body:
            with self._blaming(statement):
                self._statement(statement, is_top)

    def _statement(self, statement: ast.stmt, is_top: bool) -> None:
        match statement:
            case ast.Expr(value):
                self._value(value)
            case ast.Assign(targets, value):
                result = self._value(value)
                for target in targets:
                    self._assign(target, result)
            case ast.AnnAssign(target, _, ast.expr() as value):
                self._assign(target, self._value(value))
            case ast.AugAssign(ast.Name(name) as target, sign, value):
                self._assign(target, self._value(ast.BinOp(ast.Name(name, ast.Load()), sign, value), statement))
            case ast.For(target, steps, body, []):
                self._loop(target, self._value(steps), body, is_top)
            case ast.If(test, body, otherwise) if _is_open(condition := self._value(test)):
                for name in set(_assigned(body)) & set(_assigned(otherwise)):
                    self._scope.setdefault(name, False)  # It widens to whatever the branches make it.
                for holds, branch in ((_single(condition), body), (~_single(condition), otherwise)):
                    self._branch(holds, branch, lambda: self._all(branch))  # noqa: B023
            case ast.If(test, body, otherwise):
                self._all(body if self._value(test) else otherwise, is_top)
            case ast.Assert(test, message):
                if not self._value(test):
                    raise KernelError(str(self._value(message)) if message else "the assertion fails")
            case ast.Return(None) if is_top:
                raise _ReturnError
            case ast.Return():
                raise KernelError("a kernel stores its result, and can only return early by `if condition: return`")
            case ast.Pass():
                pass
            case _:
                raise KernelError(f"a kernel cannot have this {type(statement).__name__} statement")

    def _assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(name):
                is_costly = (
                    isinstance(value, Block) and value.dtype.is_real and operations(value.value) > _WORTH_KEEPING
                )
                self._scope[name] = value.kept() if is_costly and self._reads[name] > 1 else value
            case ast.Tuple(parts) | ast.List(parts):
                if len(parts) != len(values := list(value)):
                    raise KernelError(f"{len(values)} values cannot be given to {len(parts)} names")
                for part, each in zip(parts, values, strict=True):
                    self._assign(part, each)
            case _:
                raise KernelError("only names can be assigned; use tl.where to change a block, and tl.store for memory")

    def _loop(self, target: ast.expr, steps: Any, body: Sequence[ast.stmt], is_top: bool) -> None:
        if not isinstance(steps, _Range):
            for each in steps:
                self._assign(target, each)
                self._all(body, is_top)
            return
        start, stop = (as_block(each).to(INT64) for each in (steps.start, steps.stop))
        count = ((stop - start if steps.step > 0 else start - stop) + (abs(steps.step) - 1)) // abs(steps.step)

        def iteration(number: Block) -> None:
            self._assign(target, start + number * steps.step)
            self._all(body)

        for name in _assigned([target]):
            self._scope.pop(name, None)
        run_loop(count, _assigned(body), self._scope, iteration)

    def _branch(self, holds: Block, body: Sequence[ast.stmt], run: Callable[[], None]) -> None:
        """It is a loop of one trip or none."""
        run_loop(holds, _assigned(body), self._scope, lambda _: run())

    def _value(self, tree: ast.expr, place: ast.stmt | None = None) -> Any:
        if any(isinstance(each, ast.NamedExpr) for each in ast.walk(tree)):
            raise KernelError("a kernel cannot assign with :=")
        whole = ast.fix_missing_locations(ast.Expression(ast.copy_location(tree, place or tree)))
        return eval(compile(whole, self._source.file, "eval"), {**_BUILT_IN, **self._source.names, **self._scope})

    @contextmanager
    def _blaming(self, statement: ast.stmt) -> Iterator[None]:
        try:
            yield
        except _ReturnError:
            raise
        except Exception as error:
            raise blamed(error, self._source.file, statement.lineno) from None


def _is_open(condition: Any) -> bool:
    return isinstance(condition, Block) and condition.value.op != "constant"


def _single(condition: Block) -> Block:
    if condition.shape:
        raise KernelError(f"`if` takes one value, not {condition}; use tl.where, or a mask")
    return condition.to(BOOL)


def _assigned(trees: Sequence[ast.AST]) -> list[str]:
    names = (each for tree in trees for each in ast.walk(tree) if isinstance(each, ast.Name))
    return list(dict.fromkeys(each.id for each in names if isinstance(each.ctx, ast.Store)))
