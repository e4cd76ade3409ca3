"""All that a model needs in order to be called and explained, apart from its code and its weights.

It is plain data, so a compiled model can let go of its graph, and a saved model can hold it as JSON. Shapes and
counts of bytes or of operations may be sizes that each call gives.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cache, cached_property
from typing import Any

from tilewright.ir.dtypes import INT64, STORED_DTYPES
from tilewright.ir.operand import Operand
from tilewright.ir.rooms import room_symbol, widest
from tilewright.ir.size_text import parse_size
from tilewright.ir.sizes import Dim, Size, Symbol, symbols_in

HITS = ("tuned", "given")
"""The origins of a schedule that are not a miss in the database."""


@dataclass(frozen=True)
class KernelDescription:
    workload: str
    cache: str
    origin: str
    """`tuned`, `borrowed`, `predicted` or `default`."""
    explanation: str
    schedule: str
    knobs: Mapping[str, Any]
    flops: int
    result_bytes: int
    workspace_bytes: int


@dataclass(frozen=True)
class Description:
    machine: str
    """The target and the threads, as users read them."""
    inputs: Sequence[Operand]
    outputs: Sequence[Operand]
    checks: Sequence[str]
    """The message of each check that the model makes on its inputs' values."""
    kernels: Sequence[KernelDescription]
    steps: Sequence[int]
    """The number of the kernel that each step calls."""
    workspace_bytes: int
    live_bytes: int
    """The most bytes that intermediate results take at one time."""
    constant_bytes: int
    notes: Sequence[str] = ()
    """Further lines for `explain`."""
    in_place: Mapping[str, str] = field(default_factory=dict)
    """For each output that may be written over an input, that input."""
    rooms: Mapping[Symbol, Dim] = field(default_factory=dict)
    """For each size that follows from values, in the order in which a call finds them, the room that it has."""
    updated: Sequence[str] = ()
    """The inputs that a call changes in place."""
    complex_inputs: Sequence[str] = ()
    complex_outputs: Sequence[str] = ()
    """Python sees these as complex arrays. To the code, they have a last axis for the two parts."""

    @property
    def flops(self) -> int:
        return sum(self.kernels[number].flops for number in self.steps)

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        """Those that the shapes of a call's inputs give."""
        return tuple(sorted(symbols_in(*(size for each in self.inputs for size in each.shape)), key=str))

    @cached_property
    def chosen_rooms(self) -> dict[Symbol, Symbol]:
        """For each measured size that has no bound, the symbol for the room that the caller chooses."""
        return {each: room_symbol(each) for each, room in self.rooms.items() if room == room_symbol(each).size}

    @property
    def parameters(self) -> tuple[Symbol, ...]:
        """The sizes that the entry point takes, in order."""
        return *self.symbols, *self.chosen_rooms.values()

    @cached_property
    def written(self) -> list[Operand]:
        """The arrays that the entry point writes: room for each output, and then for the measured sizes, if any."""
        outputs = [
            replace(each, shape=(widest(each.size, self.rooms),))
            if self.rooms.keys() & symbols_in(*each.shape)
            else each
            for each in self.outputs
        ]
        return outputs + [Operand("sizes", (len(self.rooms),), INT64)] * bool(self.rooms)

    def to_json(self) -> dict[str, Any]:
        def operand(each: Operand) -> dict[str, Any]:
            return {"name": each.name, "type": each.dtype.name, "shape": list(map(_size_to_json, each.shape))}

        return _fields_to_json(self) | {
            "symbols": list(map(vars, self.symbols)),
            "inputs": list(map(operand, self.inputs)),
            "outputs": list(map(operand, self.outputs)),
            "kernels": list(map(_fields_to_json, self.kernels)),
            "rooms": [{"symbol": vars(each), "room": _size_to_json(room)} for each, room in self.rooms.items()],
        }

    @staticmethod
    def from_json(given: Mapping[str, Any]) -> "Description":
        rooms = {Symbol(**each["symbol"]): each["room"] for each in given.get("rooms", ())}
        symbols = [*(Symbol(**each) for each in given["symbols"]), *rooms, *map(room_symbol, rooms)]

        @cache
        def size(stored: int | str) -> Dim:
            return parse_size(stored, symbols) if isinstance(stored, str) else stored

        def operand(each: Mapping[str, Any]) -> Operand:
            return Operand(each["name"], tuple(map(size, each["shape"])), STORED_DTYPES[each["type"]])

        def with_sizes(stored: Mapping[str, Any]) -> dict[str, Any]:
            return {name: size(x) if name in _COUNTS else x for name, x in stored.items() if name != "symbols"}

        parts: dict[str, Any] = {
            **with_sizes(given),
            "inputs": list(map(operand, given["inputs"])),
            "outputs": list(map(operand, given["outputs"])),
            "kernels": [KernelDescription(**with_sizes(each)) for each in given["kernels"]],
            "rooms": {each: size(room) for each, room in rooms.items()},
        }
        return Description(**parts)


_COUNTS = ("flops", "result_bytes", "workspace_bytes", "live_bytes")
"""The fields that may hold a size, which JSON has as text."""


def _size_to_json(value: Any) -> Any:
    return str(value) if isinstance(value, Size) else value


def _fields_to_json(record: Description | KernelDescription) -> dict[str, Any]:
    return {each.name: _size_to_json(getattr(record, each.name)) for each in fields(record)}
