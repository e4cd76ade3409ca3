"""A kernel for a range of sizes on a CPU. Each call takes its sizes from the shapes of its arrays."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from tilewright.codegen.kernel import ENTRY
from tilewright.ir.dtypes import UINT8, Array
from tilewright.ir.errors import OperandError
from tilewright.ir.operand import Operand
from tilewright.ir.sizes import value_of
from tilewright.runtime.buffers import allocate
from tilewright.runtime.loaded import bind_plainly
from tilewright.runtime.loader import load
from tilewright.targets.host import host_target
from tilewright.targets.limits import require_memory

from .binding import Binding, Shape, operands_at
from .cpu_model import MAX_FORMS
from .kernel import Kernel
from .lookup import Choice
from .native import refusal
from .operands import checked, checked_destination, dense, name_arguments, refuse_overlaps, shape_of


@dataclass(frozen=True)
class _Form:
    """The kernel at the sizes of one call."""

    inputs: list[Operand]
    output: Operand
    workspace_bytes: int
    run: Callable[..., bool]


class RangedKernel(Kernel):
    def __init__(self, choice: Choice, constants: Mapping[str, Array]) -> None:
        super().__init__(choice, constants)
        self._names = [each.name for each in self._inputs]
        self._slots = [each.name for each in self._workload.inputs]
        self._packed = {name: array.reshape(-1).view(np.uint8) for name, array in self._constants.items()}
        self._entry = load(self._artifact.code, ENTRY) if host_target().can_run(self._target) else None
        self._form_for = lru_cache(MAX_FORMS)(self._form_at)
        self._idle: list[Array] = []
        """Workspaces. There are as many as calls have ever overlapped."""

    def __call__(self, *arrays: Any, out: Array | None = None, **named: Any) -> Array:
        given = name_arguments(self._workload, self._names, arrays, named)
        form = self._form_for(tuple(shape_of(name, given[name]) for name in self._names))
        result = np.empty(form.output.shape, form.output.dtype.numpy) if out is None else out
        if out is None and self._run(form, given, result):
            return result
        inputs = {each.name: checked(self._workload, each, given[each.name]) for each in form.inputs}
        destination = checked_destination(self._workload, form.output, result, "out")
        refuse_overlaps(self._workload, destination, inputs)
        usable = {each.name: dense(each, inputs[each.name]) for each in form.inputs}
        if destination.size and not self._run(form, usable, destination):
            aside = np.empty(form.output.shape, form.output.dtype.numpy)
            ran = self._run(form, usable, aside)
            assert ran, "dense arrays of the right shapes and types pass the checks"
            destination[...] = aside
        return result

    def _form_at(self, shapes: tuple[Shape, ...]) -> _Form:
        workload = self._workload
        values = Binding(str(workload), self._inputs).values(shapes)
        if hidden := [each.name for each in workload.symbols if each.name not in values]:
            raise OperandError(f"no input of {workload} shows the size {hidden[0]}; fix it, or export the kernel to C")
        self._largest = {name: max(largest, values[name]) for name, largest in self._largest.items()}
        *inputs, output = operands_at(workload.operands, values)
        workspace_bytes = value_of(self._artifact.workspace_bytes, values)
        require_memory(output.nbytes + workspace_bytes, f"running {workload} at these sizes")
        passed = [replace(x, shape=self._packed[x.name].shape, dtype=UINT8) if x.constant else x for x in inputs]
        sizes = [values[each.name] for each in workload.symbols]
        run = bind_plainly(self._entry, [*passed, output], sizes) if self._entry else refusal(self._target)
        return _Form([each for each in inputs if not each.constant], output, workspace_bytes, run)

    def _run(self, form: _Form, given: Mapping[str, Any], result: Array) -> bool:
        """Says whether the code could use the arrays as they are. It is never given an empty result."""
        if not result.size:
            return False
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = allocate(form.workspace_bytes)
        if workspace.nbytes < form.workspace_bytes:
            workspace = allocate(form.workspace_bytes)
        arrays = {**given, **self._packed}
        ran = form.run(*(arrays[name] for name in self._slots), result, workspace)
        self._idle.append(workspace)
        return ran
