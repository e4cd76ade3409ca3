"""A loop nest's loads and stores. An element outside its operand is zero, and is never touched.

Most guards are settled while generating, from the bounds of each place. One that is not steers the load to zeros.
"""

from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.ir.dtypes import BOOL
from tilewright.ir.expr import Expr
from tilewright.ir.indexing import Affine, bounds
from tilewright.schedules.loops.form import Address
from tilewright.schedules.loops.plan import LANES, MAX_STRIDE, LoopPlan
from tilewright.targets.target import CACHE_LINE

from ..kernel import Frame
from ..values import I8, Pointer, Value, both, element_type
from ..vectors import Vectors
from .places import FIRST, Cell, Position, vector_axis


class Memory:
    def __init__(
        self, frame: Frame, plan: LoopPlan, known: ChainMap[Any, Any], atom: Callable[[Expr, Cell], Value]
    ) -> None:
        """`known` holds what has been emitted and is in scope. `atom` computes an index that is not affine."""
        self._frame, self._fn, self._plan, self._known, self._atom = frame, frame.fn, plan, known, atom
        self._lanes = plan.schedule.lanes

    def load(self, node: Expr, cells: Sequence[Cell]) -> list[Value]:
        address, axis = self._plan.form.addresses[node], vector_axis(node, cells[0])
        if self._plan.reading(address, axis) == "transposed" and axis:
            values = self._transposed(address, axis, cells)
        else:
            values = [self._read(address, cell, axis) for cell in cells]
        return [~value.equals(0) for value in values] if node.dtype == BOOL else values

    def store(self, address: Address, cell: Cell, value: Value) -> None:
        count = max(place.count for place in (FIRST, *cell.values()))
        value = value.each("zext", I8) if address.operand.dtype == BOOL else value
        vectors = Vectors(self._fn, value.element, self._lanes if count else 1)
        pointer = self._pointer(address, self._position(address.offset, cell))
        vectors.store(pointer, value.spread(vectors.lanes), count or 1)

    def prefetch(self, address: Address, cell: Cell, ahead: int) -> None:
        offset, size = self._position(address.offset, cell), address.operand.dtype.size
        if offset.constant * size % CACHE_LINE < self._lanes * size:
            (self._pointer(address, offset) + ahead).prefetch(level=2)

    def reload(self, address: Address, cell: Cell, axis: Expr) -> Value:
        return self._read(address, cell, axis)

    def inside(self, node: Expr, cell: Cell) -> Value | bool:
        """Which lanes of a load lie in its operand."""
        axis = vector_axis(node, cell)
        guards = [(self._position(index, cell), size) for index, size in self._plan.form.addresses[node].guards]
        varies = axis and any(position.stride or not position.is_regular for position, _ in guards)
        lanes = [self._is_inside(guards, lane) for lane in range(cell[axis].count if axis and varies else 1)]
        if all(lane is lanes[0] for lane in lanes) and isinstance(lanes[0], bool):
            return lanes[0]
        flags = Vectors(self._fn, I8, self._lanes if varies else 1).flags(lane is True for lane in lanes)
        for number, lane in enumerate(lanes):
            flags = flags.with_lane(number, lane) if isinstance(lane, Value) else flags
        return flags

    def _read(self, address: Address, cell: Cell, axis: Expr | None) -> Value:
        offset = self._position(address.offset, cell)
        guards = [(self._position(index, cell), size) for index, size in address.guards]
        count = cell[axis].count if axis else 1
        open_guards = [(x, size) for x, size in guards if not (x.within(size) and x.within(size, count - 1))]
        # Overlapping windows reach one element from several cells.
        identity = (
            address.operand,
            bool(axis),
            count,
            *((x.terms, x.constant, x.stride, n) for x, n in [(offset, 0), *open_guards]),
        )
        if identity not in self._known:
            vectors = Vectors(self._fn, element_type(address.operand.dtype), self._lanes if axis else 1)
            varying = [(x, size) for x, size in open_guards if x.stride or not x.is_regular]
            settled = [[x.within(size, lane) for x, size in varying] for lane in range(count)]
            is_even = offset.is_regular and (count == 1 or 0 < offset.stride <= MAX_STRIDE)
            if is_even and all(False in lane or None not in lane for lane in settled):
                lanes = [number for number, lane in enumerate(settled) if all(lane)]
                uniform = [guard for guard in open_guards if guard not in varying]
                self._known[identity] = self._run(vectors, address, offset, lanes, self._is_inside(uniform, 0))
            else:
                self._known[identity] = self._gather(vectors, address, offset, open_guards, count)
        value: Value = self._known[identity]
        return value

    def _run(
        self, vectors: Vectors, address: Address, offset: Position, lanes: list[int], is_inside: Value | bool
    ) -> Value:
        """Evenly spaced elements for some neighbouring lanes, in one load."""
        if not lanes or is_inside is False:
            return vectors.zero()
        first, stride = lanes[0], offset.stride if len(lanes) > 1 else 1
        pointer = self._or_zeros(self._pointer(address, offset) + first * offset.stride, is_inside)
        wide = Vectors(self._fn, vectors.element, vectors.lanes << (stride - 1).bit_length())
        loaded = wide.load(pointer, (len(lanes) - 1) * stride + 1)
        if not first and stride == 1:
            return loaded
        return loaded.shuffle(
            wide.zero(), [(x - first) * stride if x in lanes else wide.lanes for x in range(vectors.lanes)]
        )

    def _gather(
        self, vectors: Vectors, address: Address, offset: Position, guards: list[tuple[Position, int]], count: int
    ) -> Value:
        vector = vectors.zero()
        for lane in range(count):
            if (is_inside := self._is_inside(guards, lane)) is not False:
                pointer = self._pointer(address, offset, lane) + lane * offset.stride
                vector = vector.with_lane(lane, self._or_zeros(pointer, is_inside).load())
        return vector

    def _transposed(self, address: Address, axis: Expr, cells: Sequence[Cell]) -> list[Value]:
        """Load each lane's rows as a vector, and transpose the square."""
        row_axis, vectors = self._plan.row_axis, Vectors(self._fn, element_type(address.operand.dtype), self._lanes)
        squares: dict[Any, list[Cell]] = {}
        for cell in cells:
            squares.setdefault(tuple(place for each, place in cell.items() if each is not row_axis), []).append(cell)
        values: dict[Any, Value] = {}
        for square in squares.values():
            top = square[0]
            rows = {row_axis: top[row_axis].moved(0, square[-1][row_axis].offset - top[row_axis].offset + 1)}
            lines = [
                self._read(address, {**top, **rows, axis: top[axis].moved(n)}, row_axis) for n in range(top[axis].count)
            ]
            columns = vectors.transpose(lines)
            values |= {id(cell): columns[cell[row_axis].offset - top[row_axis].offset] for cell in square}
        return [values[id(cell)] for cell in cells]

    def _position(self, form: Affine, cell: Cell) -> Position:
        terms, constant, low, high, stride = [], form.constant, form.constant, form.constant, 0
        for atom, factor in form.terms:
            if atom.op == "axis":
                place = cell.get(atom, FIRST)
                terms += [(place.base, factor)] if place.base else []
                constant, stride = constant + factor * place.offset, stride + factor * bool(place.count)
                ends = (place.low, place.high)
            else:
                value, ends = self._atom(atom, cell), bounds(atom)
                terms.append((value if value.lanes > 1 else value.lane(0), factor))
            low, high = low + min(factor * end for end in ends), high + max(factor * end for end in ends)
        return Position(tuple(terms), constant, low, high, stride, not any(value.is_vector for value, _ in terms))

    def _pointer(self, address: Address, offset: Position, lane: int = 0) -> Pointer:
        identity = (address.operand, offset.terms, 0 if offset.is_regular else lane)
        if identity not in self._known:
            self._known[identity] = self._frame.pointer(address.operand.name, address.operand.dtype) + offset.index(
                lane
            )
        pointer: Pointer = self._known[identity]
        return pointer + offset.constant

    def _is_inside(self, guards: Sequence[tuple[Position, int]], lane: int) -> Value | bool:
        answers = [position.within(size, lane) for position, size in guards]
        inside: Value | bool = False not in answers
        for (position, size), answer in zip(guards, answers, strict=True):
            if inside is not False and answer is None:
                index = self._fn.index(position.index(lane) + (position.constant + lane * position.stride))
                inside = both(inside, (index >= 0) & (index < size))
        return inside

    def _or_zeros(self, pointer: Pointer, is_inside: Value | bool) -> Pointer:
        if isinstance(is_inside, bool):
            return pointer
        zeros = self._fn.module.constant("tilewright_zeros", bytes(8 * max(LANES) * MAX_STRIDE))
        return Pointer(is_inside.select(pointer.address, self._fn.value(zeros)), pointer.element)
