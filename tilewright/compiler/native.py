"""Kernels for a CPU. Their native code runs in this process, on the caller's own arrays."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tilewright.backends.registry import device_for
from tilewright.codegen.kernel import ENTRY
from tilewright.ir.dtypes import Array
from tilewright.runtime.buffers import allocate
from tilewright.runtime.loader import load
from tilewright.runtime.pycall import Parameter, bind
from tilewright.targets.host import host_target
from tilewright.targets.target import Target

from .kernel import Kernel
from .lookup import Choice
from .operands import checked_output, dense, match_arguments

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
            return refusal(target)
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


def refusal(target: Target) -> Callable[..., bool]:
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
