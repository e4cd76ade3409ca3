"""Kernels and models for a CPU. Their native code runs in this process, on the caller's own arrays."""

import ctypes
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tilewright.backends.registry import device_for
from tilewright.codegen.kernel import ENTRY
from tilewright.ir.dtypes import Array
from tilewright.ir.errors import GraphError, OperandError
from tilewright.runtime.buffers import address_of, allocate
from tilewright.runtime.loader import load
from tilewright.runtime.pycall import MAX_SLOTS, Parameter, bind
from tilewright.targets.host import host_target
from tilewright.targets.target import Target

from .kernel import Kernel
from .linking import Linked
from .lookup import Choice
from .model import Model
from .operands import checked_output, dense, match_arguments
from .program import Program

TINY_FLOPS = 1 << 19
"""A smaller kernel keeps the GIL: it takes microseconds, and getting the GIL back can take milliseconds."""


class CpuKernel(Kernel):
    def __init__(self, choice: Choice, constants: Mapping[str, Array]) -> None:
        super().__init__(choice, constants)
        self._arity = len(self._inputs)
        self._result = (self._workload.output.shape, self._workload.output.dtype.numpy)
        self._run = self._bind()

    def __call__(self, *arrays: Any, out: Array | None = None, **named: Any) -> Array:
        if len(arrays) == self._arity and not named:
            result = np.empty(*self._result) if out is None else out
            if self._run(*arrays, result):
                return result
        return self._call_carefully(arrays, named, out)

    def _bind(self) -> Callable[..., bool]:
        """Give the native function. It takes the inputs and the result, and says whether it could use them."""
        target, workload = self._target, self._workload
        if not host_target().can_run(target):
            return _refusal(target)
        operands = list(enumerate(workload.operands))
        parameters = [Parameter(operand, slot) for slot, operand in operands if not operand.constant]
        fixed = {slot: self._constants[operand.name] for slot, operand in operands if operand.constant}
        native = bind(load(self._artifact.code, ENTRY), parameters, fixed, workload.flops >= TINY_FLOPS)
        return _with_workspaces(native, self.workspace_bytes) if self.workspace_bytes else native

    def _call_carefully(self, arrays: tuple[Any, ...], named: dict[str, Any], out: Array | None) -> Array:
        """Raise the error that fits, or copy the arrays that the kernel cannot use as they are."""
        inputs = match_arguments(self._workload, self._inputs, arrays, named)
        destination = None if out is None else checked_output(self._workload, out, inputs)
        usable = [dense(operand, inputs[operand.name]) for operand in self._inputs]
        if out is not None and self._run(*usable, destination):
            return out
        result = np.empty(*self._result)
        ran = self._run(*usable, result)
        assert ran, "dense arrays of the right shapes and types pass the native checks"
        if out is None or destination is None:
            return result[None] if any(inputs[x.name].shape != x.shape for x in self._inputs) else result
        destination[...] = result
        return out


class CpuModel(Model):
    def __init__(self, program: Program, name: str) -> None:
        super().__init__(program, name)
        operands = [*self._inputs, *self._outputs]
        if len(operands) > MAX_SLOTS:
            raise GraphError(f"{name} has more than {MAX_SLOTS} inputs and outputs")
        self._results = [(each.shape, each.dtype.numpy) for each in self._outputs]
        self._idle: list[Array] = []
        """Workspaces. There are as many as calls have ever overlapped."""
        self._run = _refusal(program.setting.target)
        if host_target().can_run(program.setting.target):
            self._linked = Linked(program)
            parameters = [Parameter(operand, slot) for slot, operand in enumerate(operands)]
            self._run = bind(self._linked.entry, parameters, {}, self.flops >= TINY_FLOPS)

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        if named and (other := self.overriding(named)):
            return other(*arrays, **named)
        results = [np.empty(*each) for each in self._results]
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = allocate(self.workspace_bytes)
        try:
            if named or len(arrays) != len(self._inputs) or not self._run(*arrays, *results, workspace):
                ran = self._run(*self._usable(arrays, named), *results, workspace)
                assert ran, "dense arrays of the right shapes and types pass the native checks"
            if self._program.graph.checks:
                self._raise_failed_check(workspace)
        finally:
            self._idle.append(workspace)
        return results[0] if len(results) == 1 else tuple(results)

    def _time_calls(self, arrays: tuple[Any, ...], named: dict[str, Any], rounds: int) -> Array:
        device_for(self._program.setting.target)  # It raises if this machine cannot run the code.
        entry, clocks = self._linked.with_clocks()
        buffers = [
            *self._usable(arrays, named),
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

    def _usable(self, arrays: tuple[Any, ...], named: dict[str, Any]) -> list[Array]:
        given = match_arguments(self._name, self._inputs, arrays, named)
        return [dense(operand, given[operand.name]) for operand in self._inputs]

    def _raise_failed_check(self, workspace: Array) -> None:
        if status := int(workspace[:4].view(np.int32)[0]):
            raise OperandError(self._program.graph.checks[status - 1].message)


def _refusal(target: Target) -> Callable[..., bool]:
    """Code for another processor can be exported but not called. Asking for its device raises the fitting error."""
    return lambda *_: bool(device_for(target))


def _with_workspaces(native: Callable[..., bool], nbytes: int) -> Callable[..., bool]:
    """Lend each call a workspace. There are as many as calls have ever overlapped."""
    idle: list[Array] = []

    def run(*arrays: Array) -> bool:
        try:
            workspace = idle.pop()
        except IndexError:
            workspace = allocate(nbytes)
        ran = native(*arrays, workspace)
        idle.append(workspace)
        return ran

    return run
