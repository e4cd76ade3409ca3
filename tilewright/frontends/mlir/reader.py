"""From an MLIR module to a graph, for given shapes of its function's arguments."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tilewright.ir.assumptions import are_equal
from tilewright.ir.errors import Error, GraphError, UnsupportedError
from tilewright.ir.graph import Check, Graph, Tensor

from ..limits import OperationCount, expanded_size
from ..model_source import MALFORMED, Declared, ModelSource, blaming
from . import linalg, stablehlo, tensors  # noqa: F401  Each fills the table of translators.
from .parsing import parse
from .scalars import IN_REGIONS
from .step import TRANSLATORS, Padding, Step
from .values import OPEN, constant, dtype_of, line_of, sizes_of

MAX_CALL_DEPTH = 64

_CALLS = {"func.call": "callee", "stablehlo.composite": "decomposition"}
_CONSTANTS = ("arith.constant", "stablehlo.constant", "chlo.constant")
_GLOBALS = ("ml_program.global_load_const", "ml_program.global_load", "util.global.load")


class MlirModel(ModelSource):
    """The function `main`, `forward` or `entry`, or else the only public one. Its inputs are `arg0`, `arg1`, ..."""

    def __init__(self, source: Path | str, constants: Mapping[str, object]) -> None:
        """`source` is a file, or the text itself."""
        self.name = str(source) if isinstance(source, Path) else "the MLIR module"
        with blaming(self.name):
            self._module, self._resources = parse(_read(source) if isinstance(source, Path) else source)
            self._symbols = dict(_symbols(self._module.operation))
            self._entry = _entry(self._symbols)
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
            results = translation.call(self._entry, [(inputs | self._fixed)[name] for name in self._declared], 0)
            if not results:
                raise GraphError("its function returns nothing; only functions on tensors are supported")
        outputs = {f"out{place if len(results) > 1 else ''}": each for place, each in enumerate(results)}
        return Graph(inputs, outputs, tuple(translation.checks))

    def callee(self, op: Any) -> Any:
        return self._symbols[op.attributes[_CALLS[op.name]].value]

    def constant(self, op: Any) -> Tensor:
        """Each constant is read once, so that the graphs for all shapes share it."""
        home = self._symbols[op.attributes["global"].value[-1]] if op.name in _GLOBALS else op
        if home not in self._constants:
            name = next((name for name in ("value", "initial_value") if name in home.attributes), None)
            if not name:
                raise GraphError("the global has no value")
            self._constants[home] = constant(home.attributes[name], self._resources)
        return self._constants[home]

    def _callees(self, function: Any) -> Iterator[Any]:
        for op in (each.operation for each in _block(function).operations):
            yield self.callee(op) if op.name in _CALLS else None

    def _refuse_unsupported(self) -> None:
        """Functions that are never called are not looked at."""
        known = {*TRANSLATORS, *IN_REGIONS, *_CALLS, *_CONSTANTS, *_GLOBALS, "func.return"}
        functions, unknown = [self._entry], dict[str, list[str]]()
        seen = {self._entry}
        for op in (op for function in functions for op in _within(function)):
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
        self._zero_padded: dict[Tensor, Padding] = {}

    def call(self, function: Any, arguments: Sequence[Tensor], depth: int) -> list[Tensor]:
        block = _block(function)
        known = dict(zip(block.arguments, arguments, strict=True))
        *body, last = (each.operation for each in block.operations)
        if depth > MAX_CALL_DEPTH:
            raise GraphError(f"its calls nest more than {MAX_CALL_DEPTH} deep")
        for op in body:
            step = Step(op, known, self.checks, self._zero_padded)
            results = self.call(self._model.callee(op), step.all, depth + 1) if op.name in _CALLS else self._run(step)
            known |= {value: result for value, result in zip(op.results, results, strict=True) if result}
        return [known[each] for each in last.operands]

    def _run(self, step: Step) -> Sequence[Tensor | None]:
        op = step.op
        try:
            if op.name in (*_CONSTANTS, *_GLOBALS):
                return [self._model.constant(op)] if any(op.results[0].uses) else [None]
            given = TRANSLATORS.get(op.name, linalg.structured)(step)
            results = [given] if isinstance(given, Tensor) else given
            for value, result in zip(op.results, results, strict=True):
                if result and (result.dtype != dtype_of(value.type) or not _fits(result.shape, sizes_of(value.type))):
                    raise GraphError(f"its operands give {result}, not {value.type}")
            return results
        except (Error, *MALFORMED) as error:
            raise GraphError(f"{line_of(op.location)}: {op.name}: {error}") from None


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


def _entry(symbols: Mapping[str, Any]) -> Any:
    functions = {name: op for name, op in symbols.items() if op.name == "func.func" and len(op.regions[0].blocks)}
    public = [name for name, op in functions.items() if "private" not in str(op.opview.sym_visibility)]
    names = [name for name in ("main", "forward", "entry") if name in functions][:1] or public or list(functions)
    if len(names) != 1:
        raise GraphError(
            f"it has the functions {', '.join(names[:8])}; call one of them main" if names else "it has no function"
        )
    return functions[names[0]]


def _block(function: Any) -> Any:
    if len(blocks := function.regions[0].blocks) != 1:
        raise GraphError(f"the function on {line_of(function.location)} must have a body, with no branches")
    return blocks[0]


def _within(op: Any) -> Iterator[Any]:
    for inner in (x.operation for region in op.regions for block in region.blocks for x in block.operations):
        yield inner
        yield from _within(inner)
