"""Calling a model that does more than fill arrays of known shapes. This must not import LLVM."""

import contextlib
from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from tilewright.ir.dtypes import Array, as_complex
from tilewright.ir.errors import OperandError
from tilewright.ir.statuses import HOST_FAILED, NEEDS_ROOM
from tilewright.targets.limits import require_memory

from .binding import operands_at
from .cpu_model import Code, CpuModel, Form
from .description import Description
from .host_calls import HostCalls
from .operands import dense, match_arguments, shape_of
from .results import by_name, destinations, updated_inputs
from .room_planner import NeedsRoomError, RoomPlanner


class GeneralModel(CpuModel):
    """A model in which some sizes follow from values, or that changes inputs, is complex, or calls Python."""

    def __init__(self, description: Description, name: str, code: Code, host: HostCalls | None = None) -> None:
        super().__init__(description, name, code)
        self._planner, self._host = RoomPlanner(description), host
        self._updated = list(map(self._names.index, description.updated))

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        if named and (other := self.overriding(named)):
            return other(*arrays, **named)
        start, out = perf_counter(), named.pop("out", None) if self._takes_out else None
        results, values = self._run(self._in_order(arrays, named))
        outputs = operands_at(self._outputs, values) if values else self._outputs
        if self._description.rooms:
            for result, operand in zip(results, outputs, strict=True):
                # It lies at the start of its room, and nothing else sees it.
                result.resize(operand.shape, refcheck=False)
        complex_names = self._description.complex_outputs
        results = [as_complex(x) if y.name in complex_names else x for x, y in zip(results, outputs, strict=True)]
        if out is not None:
            given = by_name(self._name, [each.name for each in outputs], out)
            paired = {
                name: _pairs(name, x) if name in complex_names and x is not None else x for name, x in given.items()
            }
            wanted = destinations(self._name, outputs, paired, {}, {})
            for place, name in ((at, each.name) for at, each in enumerate(outputs) if each.name in wanted):
                np.copyto(given[name], results[place])  # type: ignore[arg-type]
                results[place] = np.asanyarray(given[name])
        if self._host:
            self._host.model_seconds += perf_counter() - start
        return results[0] if len(results) == 1 else tuple(results) or None

    def _in_order(self, arrays: tuple[Any, ...], named: Mapping[str, Any]) -> tuple[Any, ...]:
        arrays = super()._in_order(arrays, named) if named or len(arrays) != len(self._names) else arrays
        given = zip(self._names, arrays, strict=True)
        return tuple(_pairs(name, x) if name in self._description.complex_inputs else x for name, x in given)

    def _run(self, arrays: Sequence[Any]) -> tuple[list[Array], dict[str, int]]:
        """Each result in its room, and the value of every symbol."""
        given = {} if self._fixed else self._binding.values(list(map(shape_of, self._names, arrays)))
        found = np.zeros(len(self._description.rooms), np.int64)
        results, measured = self._planner.run(lambda rooms: self._attempt({**given, **rooms}, arrays, found), found)
        self._note_sizes(given | measured)
        return results, given | measured

    def _attempt(self, values: Mapping[str, int], arrays: Sequence[Any], found: Array) -> list[Array]:
        form = self._fixed or self._form_with(values)
        results = [np.empty(*x) for x in form.results[: len(self._outputs)]]
        workspace = self._borrow(form.workspace_bytes)
        written = (*results, found, workspace) if found.size else (*results, workspace)
        try:
            has_run = self._are_apart(arrays) and form.run(*arrays, *written)
            copies = [] if has_run else self._run_on_copies(form, arrays, written)
            self._raise_failed_check(workspace)
        finally:
            self._idle.append(workspace)
        for array, copy in copies:
            array[...] = copy
        return results

    def _are_apart(self, arrays: Sequence[Any]) -> bool:
        """Whether it is quick to see that the inputs which a call changes may be written."""
        return all(type(each) is np.ndarray for each in arrays) and all(
            arrays[at].flags.writeable and sum(np.may_share_memory(arrays[at], x) for x in arrays) <= 1
            for at in self._updated
        )

    def _run_on_copies(self, form: Form, arrays: Sequence[Any], written: Sequence[Array]) -> list[tuple[Array, Array]]:
        """Raise the error that fits, or copy the inputs that are not dense. Give each changed one with its copy."""
        checked = match_arguments(self._name, form.inputs, arrays, {})
        changed = updated_inputs(self._name, form.inputs, self._description.updated, arrays)
        inputs = {each.name: dense(each, checked[each.name]) for each in form.inputs}
        inputs |= {name: array.copy() for name, array in inputs.items() if name in changed}
        ran = form.run(*inputs.values(), *written)
        assert ran, "dense arrays of the right shapes and types pass the native checks"
        return [(array, inputs[name]) for name, array in changed.items()]

    def _form_with(self, values: Mapping[str, int]) -> Form:
        key = (tuple(values[each.name] for each in self._description.parameters),)
        if not (form := self._forms.get(key)):
            form = self._keep_form(key, values)
            require_memory(sum(each.nbytes for each in form.outputs), f"{self._name}, at these sizes,")
        return form

    def _sizes_of(self, arrays: tuple[Any, ...], named: dict[str, Any]) -> Mapping[str, int]:
        return self._run(self._spared(self._in_order(arrays, named)))[1]

    def _spared(self, arrays: Sequence[Any]) -> list[Any]:
        """With copies of those that a call changes."""
        updated = self._description.updated
        return [np.array(x) if name in updated else x for name, x in zip(self._names, arrays, strict=True)]

    def _time_calls(self, arrays: tuple[Any, ...], named: dict[str, Any], rounds: int) -> Array:
        arrays = self._in_order(arrays, named)
        while True:
            with contextlib.suppress(NeedsRoomError):  # Random numbers may give each round other sizes.
                _, values = self._run(self._spared(arrays))
                return self._time_form(self._form_with(values), self._spared(arrays), rounds)

    def _raise_status(self, status: int) -> None:
        if status == NEEDS_ROOM:
            raise NeedsRoomError
        if status == HOST_FAILED and self._host:
            self._host.raise_failure()
        super()._raise_status(status)

    def _explain_more(self) -> list[str]:
        return self._host.explain() if self._host else []


def _pairs(name: str, given: Any) -> Array:
    """A view of a complex array, with a last axis for its two parts."""
    if (array := np.asanyarray(given)).dtype.kind != "c":
        raise OperandError(f"{name} must be complex, not {array.dtype}; convert it with astype")
    pairs: Array = array[..., None].view(array.real.dtype)
    return pairs


def model_of(description: Description, name: str, code: Code, host: HostCalls | None = None) -> CpuModel:
    if description.rooms or description.updated or description.complex_inputs or description.complex_outputs or host:
        return GeneralModel(description, name, code, host)
    return CpuModel(description, name, code)
