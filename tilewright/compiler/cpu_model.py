"""Calling a model on a CPU, whether its code was just compiled or came from a file. This must not import LLVM."""

import ctypes
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from tilewright.ir.dtypes import Array
from tilewright.ir.errors import OperandError
from tilewright.ir.operand import Operand
from tilewright.runtime.buffers import address_of, allocate
from tilewright.runtime.loaded import Loaded

from .description import Description
from .model import Model
from .model_file import Contents, from_bytes, read_file, to_bytes, write_file
from .operands import dense, match_arguments
from .results import destinations
from .saved_code import SavedCode


class Code(Protocol):
    """A model's machine code with its weights. The entry point is described in `codegen/program.py`."""

    def bind(self, operands: Sequence[Operand]) -> Callable[..., bool]:
        """A function of an array for each operand, and a workspace. It says whether it could use them as they are."""

    def with_clocks(self) -> tuple[Loaded, Array]:
        """An entry point that notes the time around each step, and where: as seconds and nanoseconds."""

    def contents(self, name: str) -> Contents:
        """What a saved model holds."""

    def export(self, stem: Path, shared: bool) -> list[Path]: ...


class CpuModel(Model):
    def __init__(self, description: Description, name: str, code: Code) -> None:
        super().__init__(description, name)
        self._code = code
        self._run = code.bind([*self._inputs, *self._outputs])
        self._names = dict.fromkeys(each.name for each in self._inputs).keys()
        self._results = [(each.shape, each.dtype.numpy) for each in self._outputs]
        self._idle: list[Array] = []
        """Workspaces. There are as many as calls have ever overlapped."""

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        if named and (other := self.overriding(named)):
            return other(*arrays, **named)
        if not arrays and named.keys() == self._names:
            arrays, named = tuple(map(named.get, self._names)), {}
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = allocate(self.workspace_bytes)
        try:
            if named or len(arrays) != len(self._inputs):
                results = self._call_carefully(arrays, named, workspace)
            else:
                results = [np.empty(*each) for each in self._results]
                if not self._run(*arrays, *results, workspace):
                    results = self._call_carefully(arrays, named, workspace)
                elif self._description.checks:
                    self._raise_failed_check(workspace)
        finally:
            self._idle.append(workspace)
        return results[0] if len(results) == 1 else tuple(results)

    def save(self, path: str | os.PathLike[str]) -> Path:
        return write_file(path, self._code.contents(self._name))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (to_bytes(self._code.contents(self._name)),)

    def _call_carefully(self, arrays: tuple[Any, ...], named: dict[str, Any], workspace: Array) -> list[Array]:
        """Raise the error that fits, or copy the arrays that the code cannot use as they are."""
        out = named.pop("out", None) if self._takes_out else None
        given = match_arguments(self._name, self._inputs, arrays, named)
        wanted = {} if out is None else destinations(self._name, self._outputs, out, given)
        inputs = [dense(each, given[each.name]) for each in self._inputs]
        direct = {name for name, array in wanted.items() if array.size and array.flags.carray and array.dtype.isnative}
        results = [
            dense(each, wanted[each.name]) if each.name in direct else np.empty(each.shape, each.dtype.numpy)
            for each in self._outputs
        ]
        ran = self._run(*inputs, *results, workspace)
        assert ran, "dense arrays of the right shapes and types pass the native checks"
        self._raise_failed_check(workspace)
        for operand, result in zip(self._outputs, results, strict=True):
            if operand.name in wanted and operand.name not in direct:
                wanted[operand.name][...] = result
        return [wanted.get(operand.name, result) for operand, result in zip(self._outputs, results, strict=True)]

    def _export(self, stem: Path, shared: bool) -> list[Path]:
        return self._code.export(stem, shared)

    def _time_calls(self, arrays: tuple[Any, ...], named: dict[str, Any], rounds: int) -> Array:
        entry, clocks = self._code.with_clocks()
        given = match_arguments(self._name, self._inputs, arrays, named)
        buffers = [
            *(dense(each, given[each.name]) for each in self._inputs),
            *(np.empty(*each) for each in self._results),
            allocate(self.workspace_bytes),
        ]
        addresses, samples = np.array(list(map(address_of, buffers)), np.uint64), []
        for _ in range(rounds):
            ctypes.CFUNCTYPE(None, ctypes.c_void_p)(entry.address)(address_of(addresses))
            self._raise_failed_check(buffers[-1])
            nanoseconds = clocks @ [10**9, 1]  # Each reading of the clock is its seconds and its nanoseconds.
            samples.append(np.diff(nanoseconds) / 1e9)
        return np.array(samples)

    def _raise_failed_check(self, workspace: Array) -> None:
        if status := int(workspace[:4].view(np.int32)[0]):
            raise OperandError(self._description.checks[status - 1])


def load(path: str | os.PathLike[str]) -> Model:
    """Open a file that `Model.save` wrote. Its weights are mapped into memory, and nothing is compiled.

    The file holds machine code, so load only one that you would run as a program.
    """
    return _model_of(read_file(path), os.fspath(path))


def _unpickle(content: bytes) -> Model:
    origin = "a pickled model"
    return _model_of(from_bytes(content, origin), origin)


def _model_of(contents: Contents, origin: str) -> Model:
    return CpuModel(contents.description, contents.name, SavedCode(contents, origin))
