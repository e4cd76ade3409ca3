"""A compiled kernel: the callable that `tilewright.compile` returns."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.backends.registry import backend_for, device_for
from tilewright.codegen.kernel import ENTRY
from tilewright.database.files import PathLike
from tilewright.database.queries import is_stale
from tilewright.ir.dtypes import Array
from tilewright.runtime.buffers import aligned_copy, allocate
from tilewright.runtime.loader import load
from tilewright.runtime.pycall import Parameter, bind
from tilewright.targets.host import host_target

from .export import export_kernel
from .lookup import Choice
from .operands import checked_output, dense, match_arguments

TINY_FLOPS = 1 << 19
"""A smaller kernel keeps the GIL: it takes microseconds, and getting the GIL back can take milliseconds."""


class Kernel:
    """One workload, compiled. Call it with its inputs, by position or by name. Threads may share it."""

    def __init__(self, choice: Choice, constants: Mapping[str, Array]) -> None:
        self._choice, self._workload, self._target = choice, choice.key.workload, choice.key.setting.target
        self._artifact = backend_for(self._target).compile(self._workload, choice.schedule, self._target)
        self._constants = {name: aligned_copy(self._artifact.prepare(name, x)) for name, x in constants.items()}
        self._inputs = [operand for operand in self._workload.inputs if not operand.constant]
        self._arity = len(self._inputs)
        self._result = (self._workload.output.shape, self._workload.output.dtype.numpy)
        self._run = self._bind()

    def __call__(self, *arrays: Any, out: Array | None = None, **named: Any) -> Array:
        """Compute the result, into `out` if it is given, and return it."""
        if len(arrays) == self._arity and not named:
            result = np.empty(*self._result) if out is None else out
            if self._run(*arrays, result):
                return result
        return self._call_carefully(arrays, named, out)

    @property
    def workload(self) -> str:
        """The canonical spec."""
        return str(self._workload)

    @property
    def schedule(self) -> dict[str, Any]:
        return self._choice.schedule.knobs()

    @property
    def origin(self) -> str:
        """Where the schedule came from: `tuned`, `borrowed`, `predicted` or `default`."""
        return self._choice.origin

    @property
    def code_hash(self) -> str:
        """The SHA-256 of the kernel's object code, as the tuning database records it."""
        return self._artifact.code_hash

    @property
    def workspace_bytes(self) -> int:
        return self._artifact.workspace_bytes

    def explain(self) -> str:
        """The workload, its schedule, and where that came from."""
        choice = self._choice
        lines = {"for": str(choice.key.setting), "schedule": str(choice.schedule), "source": choice.explanation}
        if (record := choice.record) and choice.origin != "predicted" and is_stale(record):
            lines["stale"] = "it was measured under another generator; the next campaign re-times it"
        elif record and not choice.is_miss and record["code_hash"] != self.code_hash:
            lines["stale"] = "this LLVM compiles it to other code than was measured"
        lines["code"] = f"{self.code_hash}, with {self.workspace_bytes:,} bytes of workspace"
        return "\n".join([self.workload, *(f"  {name + ':':10}{text}" for name, text in lines.items())])

    def export(self, path: PathLike, shared: bool = False) -> list[Path]:
        """Write `PATH.o`, or if `shared` `PATH.so`, and `PATH.h`. The last part of the path names the function."""
        return export_kernel(self._choice, self._constants, self.workspace_bytes, Path(path).expanduser(), shared)

    def __repr__(self) -> str:
        return f"<tilewright.Kernel {self.workload} ({self.origin})>"

    def _bind(self) -> Callable[..., bool]:
        """The function that takes the inputs and the result, and says whether it could use them."""
        target, workload = self._target, self._workload
        if not host_target().can_run(target):
            return lambda *_: bool(device_for(target))  # It raises: such a kernel can only be exported.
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
