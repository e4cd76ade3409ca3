"""Calling a model in which some sizes follow from values. This must not import LLVM."""

import contextlib
from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from tilewright.ir.dtypes import Array
from tilewright.ir.statuses import HOST_FAILED, NEEDS_ROOM
from tilewright.targets.limits import require_memory

from .binding import operands_at
from .cpu_model import Code, CpuModel, Form
from .description import Description
from .host_calls import HostCalls
from .operands import dense, match_arguments, shape_of
from .results import destinations
from .room_planner import NeedsRoomError, RoomPlanner


class MeasuringModel(CpuModel):
    """A model in which some sizes follow from values, or which calls another runtime."""

    def __init__(self, description: Description, name: str, code: Code, host: HostCalls | None = None) -> None:
        super().__init__(description, name, code)
        self._planner, self._host = RoomPlanner(description), host

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        if named and (other := self.overriding(named)):
            return other(*arrays, **named)
        start, out = perf_counter(), named.pop("out", None) if self._takes_out else None
        arrays = self._in_order(arrays, named)
        results, values = self._run(arrays)
        outputs = operands_at(self._outputs, values)
        for result, operand in zip(results, outputs, strict=True):
            result.resize(operand.shape, refcheck=False)  # It lies at the start of its room, and nothing else sees it.
        if out is not None:
            wanted = destinations(self._name, outputs, out, {}, {})
            for place, operand in enumerate(outputs):
                if operand.name in wanted:
                    wanted[operand.name][...] = results[place]
                    results[place] = wanted[operand.name]
        if self._host:
            self._host.model_seconds += perf_counter() - start
        return results[0] if len(results) == 1 else tuple(results)

    def _run(self, arrays: Sequence[Any]) -> tuple[list[Array], dict[str, int]]:
        """Each result in its room, and the value of every symbol."""
        given = self._binding.values(list(map(shape_of, self._names, arrays)))
        found = np.zeros(len(self._description.rooms), np.int64)

        def attempt(rooms: Mapping[str, int]) -> list[Array]:
            form = self._form_with({**given, **rooms})
            checked = match_arguments(self._name, form.inputs, arrays, {})
            results = [np.empty(*each) for each in form.results[: len(self._outputs)]]
            workspace = self._borrow(form.workspace_bytes)
            try:
                inputs = (dense(each, checked[each.name]) for each in form.inputs)
                form.run(*inputs, *results, *[found] * bool(found.size), workspace)
                self._raise_failed_check(workspace)
            finally:
                self._idle.append(workspace)
            return results

        results, measured = self._planner.run(attempt, found)
        self._note_sizes(given | measured)
        return results, given | measured

    def _form_with(self, values: Mapping[str, int]) -> Form:
        key = (tuple(values[each.name] for each in self._description.parameters),)
        if not (form := self._forms.get(key)):
            form = self._keep_form(key, values)
            require_memory(sum(each.nbytes for each in form.outputs), f"{self._name}, at these sizes,")
        return form

    def _sizes_of(self, arrays: tuple[Any, ...], named: dict[str, Any]) -> Mapping[str, int]:
        return self._run(self._in_order(arrays, named))[1]

    def _time_calls(self, arrays: tuple[Any, ...], named: dict[str, Any], rounds: int) -> Array:
        arrays = self._in_order(arrays, named)
        while True:
            with contextlib.suppress(NeedsRoomError):  # Random numbers may give each round other sizes.
                return self._time_form(self._form_with(self._run(arrays)[1]), arrays, rounds)

    def _raise_status(self, status: int) -> None:
        if status == NEEDS_ROOM:
            raise NeedsRoomError
        if status == HOST_FAILED and self._host:
            self._host.raise_failure()
        super()._raise_status(status)

    def _explain_more(self) -> list[str]:
        return self._host.explain() if self._host else []


def model_of(description: Description, name: str, code: Code, host: HostCalls | None = None) -> CpuModel:
    if description.rooms or host:
        return MeasuringModel(description, name, code, host)
    return CpuModel(description, name, code)
