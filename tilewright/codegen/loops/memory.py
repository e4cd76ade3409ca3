"""A loop nest's loads and stores. An element outside its operand is zero, and is never touched.

A guard is a test that an index is in range. Most are settled while generating, from the known bounds of each place.
The others are tested at run time, and point the load at a block of zeros when they fail. Where sizes are only
known at run time, a guard that differs from lane to lane becomes a mask.
"""

from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tilewright.ir.dtypes import BOOL
from tilewright.ir.expr import Expr
from tilewright.ir.indexing import Affine, bounds
from tilewright.ir.sizes import Dim, is_fixed, maximum, minimum, terms_of
from tilewright.schedules.loops.form import Address
from tilewright.schedules.loops.plan import LANES, MAX_STRIDE, LoopPlan
from tilewright.targets.target import CACHE_LINE

from ..kernel import Frame
from ..values import I8, I64, Index, Pointer, Value, both, choose, element_type
from ..vectors import Vectors
from .places import FIRST, Cell, Place, Position, vector_axis

Guard: TypeAlias = tuple[Position, Dim]
"""An index, and the size of the dimension that it must lie in."""


class Memory:
    def __init__(
        self, frame: Frame, plan: LoopPlan, known: ChainMap[Any, Any], atom: Callable[[Expr, Cell], Value]
    ) -> None:
        """`known` holds what has been emitted and is in scope. `atom` computes an index that is not affine."""
        self._frame = frame
        self._fn = frame.fn
        self._size = frame.size
        self._plan = plan
        self._known = known
        self._atom = atom
        self._lanes = plan.schedule.lanes

    def load(self, node: Expr, cells: Sequence[Cell]) -> list[Value]:
        address = self._plan.form.addresses[node]
        axis = vector_axis(node, cells[0])
        if self._plan.reading(address, axis) == "transposed" and axis:
            values = self._transposed(address, axis, cells)
        else:
            values = [self._read(address, cell, axis) for cell in cells]
        return [~value.equals(0) for value in values] if node.dtype == BOOL else values

    def store(self, address: Address, cell: Cell, value: Value) -> None:
        place = max((FIRST, *cell.values()), key=lambda each: each.count)
        value = value.each("zext", I8) if address.operand.dtype == BOOL else value
        vectors = Vectors(self._fn, value.element, self._lanes if place.count else 1)
        pointer = self._pointer(address, self._position(address.offset, cell))
        vectors.store(pointer, value.spread(vectors.lanes), place.limit or place.count or 1)

    def prefetch(self, address: Address, cell: Cell, ahead: Dim) -> None:
        """Prefetch `ahead` elements past a cell. Of the vectors that share a cache line, only the first does so."""
        offset = self._position(address.offset, cell)
        size = address.operand.dtype.size
        if _fixed_part(offset.constant) * size % CACHE_LINE < self._lanes * size:
            (self._pointer(address, offset) + self._size(ahead)).prefetch(level=2)

    def reload(self, address: Address, cell: Cell, axis: Expr) -> Value:
        return self._read(address, cell, axis)

    def inside(self, node: Expr, cell: Cell) -> Value | bool:
        """Return which lanes of a load lie inside its operand, as a bool if that is known and the same for all."""
        axis = vector_axis(node, cell)
        guards = self._guards(self._plan.form.addresses[node], cell)
        varies = axis and any(position.stride or not position.is_regular for position, _ in guards)
        if varies and not self._plan.form.is_fixed and all(position.is_regular for position, _ in guards):
            return self._mask(guards)
        lanes = [self._is_inside(guards, lane) for lane in range(cell[axis].count if axis and varies else 1)]
        if all(lane is lanes[0] for lane in lanes) and isinstance(lanes[0], bool):
            return lanes[0]
        flags = Vectors(self._fn, I8, self._lanes if varies else 1).flags(lane is True for lane in lanes)
        for number, lane in enumerate(lanes):
            if isinstance(lane, Value):
                flags = flags.with_lane(number, lane)
        return flags

    def holds(self, guard: tuple[Affine, int], cell: Cell) -> bool | None:
        """Whether a guard holds in all of a cell's lanes or in none, if that is known while generating."""
        position, lanes = self._position(guard[0], cell, is_bounded=True), max(x.count for x in (FIRST, *cell.values()))
        first, last = (position.within(guard[1], lane) for lane in (0, max(0, lanes - 1)))
        return first if first is last else None

    def _read(self, address: Address, cell: Cell, axis: Expr | None) -> Value:
        offset = self._position(address.offset, cell)
        guards = self._guards(address, cell)
        count, limit = (cell[axis].count, cell[axis].limit) if axis else (1, None)
        open_guards = [(x, size) for x, size in guards if not (x.within(size) and x.within(size, count - 1))]
        # Overlapping windows reach one element from several cells, so a load is remembered by what it reads.
        positions = ((x.terms, x.constant, x.stride, size) for x, size in [(offset, 0), *open_guards])
        identity = (address.operand, bool(axis), count, limit, *positions)
        if identity not in self._known:
            vectors = Vectors(self._fn, element_type(address.operand.dtype), self._lanes if axis else 1)
            varying = [(x, size) for x, size in open_guards if x.stride or not x.is_regular]
            settled = [[x.within(size, lane) for x, size in varying] for lane in range(count)]
            is_even = offset.is_regular and (count == 1 or offset.stride in range(1, MAX_STRIDE + 1))
            # One load will do if each lane is known to be either outside a guard that varies, or inside them all.
            if is_even and all(False in lane or None not in lane for lane in settled):
                lanes = [number for number, lane in enumerate(settled) if all(lane)]
                uniform = [guard for guard in open_guards if guard not in varying]
                self._known[identity] = self._run(vectors, address, offset, lanes, self._is_inside(uniform, 0), limit)
            elif is_even and not self._plan.form.is_fixed and all(x.is_regular for x, _ in open_guards):
                mask = self._mask(open_guards) & vectors.first(limit or count)
                self._known[identity] = self._masked_run(vectors, address, offset, mask)
            else:
                self._known[identity] = self._gather(vectors, address, offset, open_guards, count, limit)
        value: Value = self._known[identity]
        return value

    def _run(
        self,
        vectors: Vectors,
        address: Address,
        offset: Position,
        lanes: list[int],
        is_inside: Value | bool,
        limit: Value | None,
    ) -> Value:
        """Fill some neighbouring lanes with evenly spaced elements, using one load and at most one shuffle."""
        if not lanes or is_inside is False:
            return vectors.zero()
        first = lanes[0]
        stride = offset.stride if len(lanes) > 1 else 1
        pointer = self._or_zeros(self._pointer(address, offset) + self._size(first * offset.stride), is_inside)
        wide = Vectors(self._fn, vectors.element, vectors.lanes << (stride - 1).bit_length())
        last: Index = lanes[-1]
        if limit:
            last = limit - 1 if last == vectors.lanes - 1 else choose(limit > last, last, limit - 1)
        loaded = wide.load(pointer, (last - first) * stride + 1)
        if first == 0 and stride == 1:
            return loaded
        picks = [(lane - first) * stride if lane in lanes else wide.lanes for lane in range(vectors.lanes)]
        return loaded.shuffle(wide.zero(), picks)

    def _masked_run(self, vectors: Vectors, address: Address, offset: Position, mask: Value) -> Value:
        """Fill the lanes that a mask sets with evenly spaced elements."""
        pointer, stride = self._pointer(address, offset), offset.stride
        if stride == 1:
            return vectors.load_where(pointer, mask)
        wide = Vectors(self._fn, vectors.element, vectors.lanes << (stride - 1).bit_length())
        unset = vectors.lanes
        spread = [unset if at % stride else min(at // stride, unset) for at in range(wide.lanes)]
        loaded = wide.load_where(pointer, mask.shuffle(vectors.flags(()), spread))
        return loaded.shuffle(loaded, range(0, vectors.lanes * stride, stride))

    def _mask(self, guards: Sequence[Guard]) -> Value:
        """Return the lanes that pass all the guards, whose indices must be evenly spaced."""
        indices = Vectors(self._fn, I64, self._lanes)
        mask = indices.first(self._lanes)
        numbers = indices.counting(0).each("zext", I64)
        for position, size in guards:
            first, step, end = (
                self._fn.index(each).splat(self._lanes)
                for each in (self._index(position, 0), self._size(position.stride), self._size(size))
            )
            index = first + numbers * step
            mask &= (index >= 0) & (index < end)
        return mask

    def _gather(
        self, vectors: Vectors, address: Address, offset: Position, guards: list[Guard], count: int, limit: Value | None
    ) -> Value:
        vector = vectors.zero()
        for lane in range(count):
            if (is_inside := self._is_inside(guards, lane)) is not False:
                pointer = self._pointer(address, offset, lane) + self._size(offset.stride) * lane
                exists = both(is_inside, limit > lane) if limit and lane else is_inside
                vector = vector.with_lane(lane, self._or_zeros(pointer, exists).load())
        return vector

    def _transposed(self, address: Address, axis: Expr, cells: Sequence[Cell]) -> list[Value]:
        """Load each lane's rows as a vector, and transpose the square."""
        row_axis = self._plan.row_axis
        vectors = Vectors(self._fn, element_type(address.operand.dtype), self._lanes)
        # Cells that differ only in their row make one square.
        squares: dict[Any, list[Cell]] = {}
        for cell in cells:
            squares.setdefault(tuple(place for each, place in cell.items() if each is not row_axis), []).append(cell)
        values: dict[Any, Value] = {}
        for square in squares.values():
            top = square[0]
            height = square[-1][row_axis].offset - top[row_axis].offset + 1
            down_the_rows = {**top, row_axis: top[row_axis].moved(0, height)}
            lines = [
                self._read(address, {**down_the_rows, axis: _in_lane(top[axis], lane)}, row_axis)
                for lane in range(top[axis].count)
            ]
            columns = vectors.transpose(lines)
            values |= {id(cell): columns[cell[row_axis].offset - top[row_axis].offset] for cell in square}
        return [values[id(cell)] for cell in cells]

    def _guards(self, address: Address, cell: Cell) -> list[Guard]:
        return [(self._position(index, cell, is_bounded=True), size) for index, size in address.guards]

    def _position(self, form: Affine, cell: Cell, is_bounded: bool = False) -> Position:
        """Evaluate an affine index in one cell. Only a guard needs its bounds worked out."""
        terms: list[tuple[Value, Dim]] = []
        constant = low = high = form.constant
        stride = 0
        for atom, factor in form.terms:
            if atom.op == "axis":
                place = cell.get(atom, FIRST)
                if place.base:
                    terms.append((place.base, factor))
                if place.count:
                    stride += factor
                constant += factor * place.offset
                ends = (place.low, place.high)
            else:
                value = self._atom(atom, cell)
                terms.append((value if value.lanes > 1 else value.lane(0), factor))
                ends = bounds(atom)
            if is_bounded:
                # The ends are in order wherever the code runs, even if the ranges of the sizes do not prove it.
                scaled = [factor * end for end in ends]
                if is_fixed(factor):
                    least, most = scaled if factor > 0 else reversed(scaled)
                else:
                    least, most = minimum(*scaled), maximum(*scaled)
                low, high = low + least, high + most
        is_regular = not any(value.is_vector for value, _ in terms)
        return Position(tuple(terms), constant, low, high, stride, is_regular)

    def _pointer(self, address: Address, offset: Position, lane: int = 0) -> Pointer:
        identity = (address.operand, offset.terms, 0 if offset.is_regular else lane)
        if identity not in self._known:
            start = self._frame.pointer(address.operand.name, address.operand.dtype)
            self._known[identity] = start + offset.index(self._size, lane)
        pointer: Pointer = self._known[identity]
        fixed = _fixed_part(offset.constant)
        return pointer + self._size(offset.constant - fixed) + fixed

    def _index(self, position: Position, lane: int) -> Index:
        return position.index(self._size, lane) + self._size(position.constant + lane * position.stride)

    def _is_inside(self, guards: Sequence[Guard], lane: int) -> Value | bool:
        answers = [position.within(size, lane) for position, size in guards]
        inside: Value | bool = False not in answers
        for (position, size), answer in zip(guards, answers, strict=True):
            if inside is not False and answer is None:
                index = self._fn.index(self._index(position, lane))
                inside = both(inside, (index >= 0) & (index < self._size(size)))
        return inside

    def _or_zeros(self, pointer: Pointer, is_inside: Value | bool) -> Pointer:
        if isinstance(is_inside, bool):
            return pointer
        zeros = self._fn.module.constant("tilewright_zeros", bytes(8 * max(LANES) * MAX_STRIDE))
        return Pointer(is_inside.select(pointer.address, self._fn.value(zeros)), pointer.element)


def _fixed_part(size: Dim) -> int:
    """The term without symbols, which can fold into an instruction's addressing."""
    return size if is_fixed(size) else dict(terms_of(size)).get((), 0)


def _in_lane(vector: Place, lane: int) -> Place:
    """One lane of a vector. The first stands in for a lane that lies beyond the end of the axis."""
    if not (vector.limit and vector.base and lane):
        return vector.moved(lane)
    return Place(vector.base + choose(vector.limit > lane, lane, 0), vector.offset, vector.low, vector.high)
