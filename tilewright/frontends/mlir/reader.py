"""From an MLIR module to a graph, for given shapes of its function's arguments."""

import itertools
from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tilewright.ir.assumptions import are_equal
from tilewright.ir.errors import Error, GraphError, UnsupportedError, quote
from tilewright.ir.graph import Check, Graph, Tensor
from tilewright.ir.sizes import Dim

from ..limits import OperationCount, expanded_size
from ..model_source import MALFORMED, Declared, ModelSource, blaming
from ..ops.measuring import Measurer
from ..ops.views import View
from . import buffers, flow, linalg, sorts, stablehlo, tensors  # noqa: F401  Each fills the table of translators.
from .parsing import parse
from .scalars import IN_REGIONS
from .step import TRANSLATORS, Padding, Step, Value, tensor_of
from .values import OPEN, constant, dtype_of, is_buffer, line_of, sizes_of, within

MAX_CALL_DEPTH = 64

_CALLS = {"func.call": "callee", "stablehlo.composite": "decomposition"}
_CONSTANTS = ("arith.constant", "stablehlo.constant", "chlo.constant")
_GLOBALS = ("ml_program.global_load_const", "ml_program.global_load", "util.global.load")


class MlirModel(ModelSource):
    """One function of a module. Its inputs are `arg0`, `arg1`, and so on."""

    def __init__(self, source: Path | str, constants: Mapping[str, object], function: str | None = None) -> None:
        """`source` is a file, or the text itself."""
        self.name = str(source) if isinstance(source, Path) else "the MLIR module"
        with blaming(self.name):
            self._module, self._resources = parse(_read(source) if isinstance(source, Path) else source)
            self._symbols = dict(_symbols(self._module.operation))
            self._entry = _entry(self._symbols, function)
            OperationCount().add(expanded_size(self._entry, self._callees, MAX_CALL_DEPTH))
            self._refuse_unsupported()
            self._declared = {
                f"arg{place}": Declared(dtype_of(x.type), tuple("" if n == OPEN else n for n in sizes_of(x.type)))
                for place, x in enumerate(_block(self._entry).arguments)
            }
            self._fixed = self.fixed(self._declared, constants)
        self.inputs = {name: each for name, each in self._declared.items() if name not in constants}
        self._constants: dict[Any, Tensor] = {}

    def graph(self, shapes: Mapping[str, Sequence[int]]) -> Graph:
        inputs = {name: Tensor.input(shapes[name], each.dtype) for name, each in self.inputs.items()}
        with blaming(self.name):
            translation = _Translation(self)
            given = {name: (inputs | self._fixed)[name] for name in self._declared}
            views = {
                name: View.of(
                    given[name], f"{name} is fixed as a constant, and cannot be changed" * (name in self._fixed)
                )
                for name, argument in zip(given, _block(self._entry).arguments, strict=True)
                if is_buffer(argument)
            }
            results = list(map(tensor_of, translation.call(self._entry, [views.get(x, given[x]) for x in given])))
            updates = {name: view.read() for name, view in views.items() if view.read().node is not given[name].node}
            if not results and not updates:
                raise GraphError("its function returns nothing, and changes none of its arguments")
        outputs = {f"out{place if len(results) > 1 else ''}": each for place, each in enumerate(results)}
        return Graph(inputs, outputs, tuple(translation.checks), updates)

    def callee(self, op: Any) -> Any:
        return self._symbols[op.attributes[_CALLS[op.name]].value]

    def constant(self, op: Any) -> Tensor:
        """Each constant is read once, so that the graphs for all shapes share it."""
        home = self._symbols[op.attributes["global"].value[-1]] if op.name in _GLOBALS else op
        home = self._symbols[op.attributes["name"].value] if op.name == "memref.get_global" else home
        if home not in self._constants:
            name = next((name for name in ("value", "initial_value") if name in home.attributes), None)
            if not name:
                raise GraphError("the global has no value")
            self._constants[home] = constant(home.attributes[name], self._resources)
        return self._constants[home]

    def _callees(self, function: Any) -> Iterator[Any]:
        for op in within(function):
            yield self.callee(op) if op.name in _CALLS else None

    def _refuse_unsupported(self) -> None:
        """Functions that are never called are not looked at."""
        known = {*TRANSLATORS, *IN_REGIONS, *_CALLS, *_CONSTANTS, *_GLOBALS, "func.return", "memref.get_global"}
        functions, unknown = [self._entry], dict[str, list[str]]()
        seen = {self._entry}
        for op in (op for function in functions for op in within(function)):
            if op.name in _CALLS and self.callee(op) not in seen:
                seen.add(self.callee(op))
                functions.append(self.callee(op))
            elif op.name not in known and not linalg.is_structured(op):
                target = op.attributes["call_target_name"].value if op.name == "stablehlo.custom_call" else ""
                unknown.setdefault(f"{op.name} {target}".strip(), []).append(line_of(op.location))
        if unknown:
            listed = (f"{name} ({', '.join(lines[:3])}{', ...' * (len(lines) > 3)})" for name, lines in unknown.items())
            raise UnsupportedError(f"these operations are not supported: {'; '.join(listed)}")


class _Translation:
    def __init__(self, model: MlirModel) -> None:
        self._model = model
        self.checks: list[Check] = []
        self.measurer, self._count = Measurer(self.checks), OperationCount()
        self._zero_padded: dict[Tensor, Padding] = {}

    def call(
        self, function: Any, arguments: Sequence[Value], path: tuple[int, ...] = (), depth: int = 0
    ) -> list[Value]:
        if depth > MAX_CALL_DEPTH:
            raise GraphError(f"its calls nest more than {MAX_CALL_DEPTH} deep")
        block = _block(function)
        return self.run(block, dict(zip(block.arguments, arguments, strict=True)), path, depth).values

    def run(self, block: Any, known: MutableMapping[Any, Value], path: tuple[int, ...], depth: int) -> Step:
        """Translate all but a block's last operation, and give that. `path` names this place in every reading."""
        ops = [each.operation for each in block.operations]
        self._count.add(len(ops))
        for number, op in enumerate(ops):
            step = Step(op, known, self.checks, self._zero_padded, _Place(self, known, (*path, number), depth))
            if number < len(ops) - 1:
                is_call = op.name in _CALLS
                results = (
                    self.call(self._model.callee(op), step.values, (*path, number), depth + 1)
                    if is_call
                    else self._translate(step)
                )
                known.update({value: x for value, x in zip(op.results, results, strict=True) if x})
        return step

    def _translate(self, step: Step) -> Sequence[Value | None]:
        op = step.op
        try:
            if op.name == "memref.get_global":
                return [View.of(self._model.constant(op), "a global cannot be changed, since a model has no state")]
            if op.name in (*_CONSTANTS, *_GLOBALS):
                return [self._model.constant(op)] if any(op.results[0].uses) else [None]
            given = TRANSLATORS.get(op.name, linalg.structured)(step)
            results = [given] if isinstance(given, Tensor | View) else given
            if op.name.startswith("linalg.") and not len(op.results):
                first = 1 if op.name.endswith("pack") else len(op.operands) - len(results)
                for place, result in enumerate(results, first):
                    assert isinstance(result, Tensor)
                    step.view(place).write(result)
                return []
            for value, result in zip(op.results, results, strict=True):
                x = result and tensor_of(result)
                if x and (x.dtype != dtype_of(value.type) or not _fits(x.shape, sizes_of(value.type))):
                    raise GraphError(f"its operands give {x}, not {value.type}")
            return results
        except (Error, *MALFORMED) as error:
            raise GraphError(f"{line_of(op.location)}: {op.name}: {error}") from None


@dataclass(frozen=True)
class _Place:
    """The `Surroundings` of one operation."""

    translation: _Translation
    known: MutableMapping[Any, Value]
    path: tuple[int, ...]
    depth: int
    _uses: "itertools.count[int]" = field(default_factory=itertools.count)

    def measure(self, value: Tensor, what: str) -> Dim:
        return self.translation.measurer.size(value, (*self.path, next(self._uses)), what)

    def run(self, block: Any, given: Mapping[Any, Value]) -> Step:
        known = ChainMap(dict(given), self.known)
        return self.translation.run(block, known, (*self.path, next(self._uses)), self.depth)


def _fits(shape: Sequence[int], stated: Sequence[int]) -> bool:
    pairs = zip(shape, stated, strict=False)
    return len(shape) == len(stated) and all(wanted == OPEN or are_equal(size, wanted) for size, wanted in pairs)


def _read(path: Path) -> str:
    try:
        return path.read_bytes().decode("utf-8-sig", errors="replace")
    except OSError as error:
        raise GraphError(f"it cannot be read: {error.strerror}") from None


def _symbols(module: Any) -> Iterator[tuple[str, Any]]:
    for op in (each.operation for each in module.regions[0].blocks[0].operations):
        if op.name == "builtin.module":
            yield from _symbols(op)
        elif "sym_name" in op.attributes:
            yield op.attributes["sym_name"].value, op


def _entry(symbols: Mapping[str, Any], chosen: str | None) -> Any:
    functions = {name: op for name, op in symbols.items() if op.name == "func.func" and len(op.regions[0].blocks)}
    if chosen is not None:
        if (name := chosen.removeprefix("@")) not in functions:
            raise GraphError(f"it has no function {quote(chosen)}; its functions are {', '.join(list(functions)[:20])}")
        return functions[name]
    public = [name for name, op in functions.items() if "private" not in str(op.opview.sym_visibility)]
    names = [name for name in ("main", "forward", "entry") if name in functions][:1] or public or list(functions)
    if len(names) != 1:
        raise GraphError(
            f"it has the functions {', '.join(names[:8])}; choose one with function= or --function"
            if names
            else "it has no function"
        )
    return functions[names[0]]


def _block(function: Any) -> Any:
    if len(blocks := function.regions[0].blocks) != 1:
        raise GraphError(f"the function on {line_of(function.location)} must have a body, with no branches")
    return blocks[0]
