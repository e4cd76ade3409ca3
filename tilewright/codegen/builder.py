"""Modules, functions and control flow. Python that uses them is indented like the code that it emits."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from tilewright.targets.instructions import BLOCK_BITS
from tilewright.targets.target import CACHE_LINE, CpuTarget

from .values import I8, I32, I64, PTR, VOID, Index, Pointer, Type, Value, call, maximum


@dataclass(frozen=True)
class Span:
    """The range from `start` to `stop` of an axis that has `extent` elements."""

    start: Index
    stop: Index
    extent: Index

    @staticmethod
    def whole(extent: Index) -> Span:
        return Span(0, extent, extent)


class Module:
    def __init__(self, target: CpuTarget) -> None:
        self.target = target
        self.raw = ir.Module("tilewright", ir.Context())
        self.raw.triple = target.triple
        self.is_scalable = False
        """Whether the functions that are begun now may use SVE, with vectors as wide as the target's."""

    def __str__(self) -> str:
        return str(self.raw)

    def function(
        self,
        name: str,
        parameters: Sequence[Type],
        result: Type = VOID,
        *,
        exported: bool = False,
        baseline: bool = False,
    ) -> Function:
        """Begin a function. A `baseline` one runs on every processor of the target's architecture."""
        raw = ir.Function(self.raw, ir.FunctionType(result, parameters), name)
        raw.linkage = "" if exported else "internal"
        raw.attributes.add("nounwind")
        if not baseline:
            set.update(raw.attributes, self._target_attributes())  # llvmlite's `add` knows too few attributes.
        return Function(self, raw)

    def _target_attributes(self) -> Iterator[str]:
        target = self.target
        names = {*target.architecture.baseline_features, *target.all_features, *target.unit.llvm_options}
        if self.is_scalable:
            names.add("sve")
            blocks = target.scalable_bits // BLOCK_BITS
            yield f"vscale_range({blocks},{blocks})"  # LLVM then keeps vectors of that width in SVE's registers.
        features = ",".join(f"+{each}" for each in sorted(names))
        yield f'"target-features"="{features}"'
        yield f'"tune-cpu"="{target.cpu}"'

    def external(self, name: str, type_: Type) -> Any:
        """Declare data that another module defines, and return its address."""
        variable = self.raw.globals.get(name) or ir.GlobalVariable(self.raw, type_, name)
        variable.type = PTR
        return variable

    def constant(self, name: str, data: bytes) -> Any:
        """Return the address of private read-only bytes. Asking for a name again gives the bytes first given."""
        if name not in self.raw.globals:
            variable = self.external(name, ir.ArrayType(I8, len(data)))
            variable.linkage = "internal"
            variable.global_constant = True
            variable.align = CACHE_LINE
            variable.initializer = ir.Constant(variable.value_type, bytearray(data) if any(data) else None)
        return self.raw.globals[name]

    def variable(self, name: str, type_: Type, count: int, alignment: int) -> Any:
        """Define a private array of zeros, and return its address."""
        variable = self.external(name, ir.ArrayType(type_, count))
        variable.linkage = "internal"
        variable.align = alignment
        variable.initializer = ir.Constant(variable.value_type, None)
        return variable


class Function:
    """A function being written.

    Loops are generators: the body of a `for` statement is emitted once for each value yielded. `carry` is
    a list of values that the body replaces in place; afterwards it holds the values that come out.
    """

    def __init__(self, module: Module, raw: Any) -> None:
        self.module = module
        self.raw = raw
        self.builder = ir.IRBuilder(raw.append_basic_block("entry"))
        self.arguments = [self.value(argument) for argument in raw.args]

    def value(self, raw: Any) -> Value:
        return Value(self.builder, raw)

    def index(self, index: Index) -> Value:
        return self.value(I64(index)) if isinstance(index, int) else index

    def zeros(self, element: Type, lanes: int) -> Value:
        return self.value(ir.Constant(ir.VectorType(element, lanes), None))

    def address_of(self, function: Function) -> Value:
        return self.value(ir.FormattedConstant(PTR, function.raw.get_reference()))

    def local(self, element: Type, count: int, alignment: int | None = None) -> Pointer:
        """Allocate an array on the stack. It is placed in the entry block, so a loop does not allocate it again."""
        with self.builder.goto_entry_block():
            raw = self.builder.alloca(element, I32(count))
        raw.type = PTR
        raw.align = alignment
        return Pointer(self.value(raw), element)

    def call(self, name: str, result: Type, *arguments: Value | Pointer | int) -> Value:
        """Call a function of this module or an external one. Python integers pass as 64 bits."""
        return call(self.builder, name, result, [self._argument(argument) for argument in arguments])

    def call_address(self, address: Value, result: Type, *arguments: Value | Pointer | int) -> Value:
        raws = [self._argument(argument) for argument in arguments]
        # llvmlite takes a callee's signature from its typed pointer, and LLVM reads that cast as no cast.
        signature = ir.FunctionType(result, [raw.type for raw in raws])
        callee = ir.CastInstr(self.builder.block, "bitcast", address.raw, ir.PointerType(signature))
        self.builder._insert(callee)
        return self.value(self.builder.call(callee, raws))

    def ret(self, result: Value | int | None = None) -> None:
        if result is None:
            self.builder.ret_void()
        else:
            self.builder.ret(self.raw.ftype.return_type(result) if isinstance(result, int) else result.raw)

    def loop(self, start: Index, stop: Index, step: Index = 1, carry: list[Value] | None = None) -> Iterator[Index]:
        """Emit `for index in range(start, stop, step)`. If it is known to run at most once, no loop is emitted."""
        if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int) and stop - start <= step:
            yield from range(start, stop, step)
            return
        carry = [] if carry is None else carry
        with self.when(start < stop, carry):
            before = self.builder.block
            body = self.builder.append_basic_block("loop")
            self.builder.branch(body)
            self.builder.position_at_end(body)
            phis = [self._phi((value, before)) for value in (self.index(start), *carry)]
            index = phis[0]
            carry[:] = phis[1:]
            yield index
            following = index + step
            for phi, value in zip(phis, (following, *carry), strict=True):
                phi.raw.add_incoming(value.raw, self.builder.block)
            after = self.builder.append_basic_block("done")
            self.builder.cbranch((following < stop).raw, body, after)
            self.builder.position_at_end(after)

    def tiles(self, span: Span, size: int, carry: list[Value] | None = None) -> Iterator[tuple[Index, int]]:
        """Walk a span in tiles, giving each one's start and size: first the whole tiles, then the edge.

        A span must start where a tile does, and stop at a tile's end or at the end of the axis. The size of the edge
        tile is therefore known while generating. If the extent is only known at run time, the edge is made of smaller
        tiles, whose sizes are powers of two.
        """
        if isinstance(span.extent, Value):
            first = span.start
            for this in [size, *(1 << bit for bit in reversed(range((size - 1).bit_length())))]:
                stop = first + maximum(span.stop - first, 0) // this * this
                if this == size:
                    for start in self.loop(first, stop, size, carry):
                        yield start, size
                else:
                    with self.when(first < stop, carry):
                        yield first, this
                first = stop
            return
        edge = span.extent % size
        if span.extent >= size:
            for start in self.loop(span.start, span.stop - edge, size, carry):
                yield start, size
        if edge and (reaches_edge := span.stop >= span.extent) is not False:
            with self.when(reaches_edge, carry):
                yield span.extent - edge, edge

    def masked_tiles(self, span: Span, size: int, carry: list[Value] | None = None) -> Iterator[tuple[Index, Index]]:
        """Like `tiles`, but an edge is always one tile, even if its size is then only known at run time."""
        if not isinstance(span.extent, Value):
            yield from self.tiles(span, size, carry)
            return
        edge = self.index(maximum(span.stop - span.start, 0)) % size
        for start in self.loop(span.start, span.stop - edge, size, carry):
            yield start, size
        with self.when(edge > 0, carry):
            yield span.stop - edge, edge

    @contextmanager
    def when(self, condition: Value | bool, carry: list[Value] | None = None) -> Iterator[None]:
        """Emit the body under an `if`. Where the body is skipped, the values in `carry` stay as they were."""
        if condition is True:
            yield
            return
        before = self.builder.block
        skipped = list(carry or ())
        body, after = (self.builder.append_basic_block(name) for name in ("then", "endif"))
        self.builder.cbranch(condition.raw if isinstance(condition, Value) else ir.IntType(1)(0), body, after)
        self.builder.position_at_end(body)
        yield
        last = self.builder.block
        if not last.is_terminated:
            self.builder.branch(after)
        self.builder.position_at_end(after)
        if carry:
            carry[:] = [self._phi((old, before), (new, last)) for old, new in zip(skipped, carry, strict=True)]

    @contextmanager
    def forever(self) -> Iterator[Repeat]:
        """Emit a loop that only `Repeat.leave_if` can end."""
        body, after = (self.builder.append_basic_block(name) for name in ("repeat", "leave"))
        self.builder.branch(body)
        self.builder.position_at_end(body)
        yield Repeat(self, after)
        self.builder.branch(body)
        self.builder.position_at_end(after)

    def _phi(self, *incoming: tuple[Value, Any]) -> Value:
        phi = self.builder.phi(incoming[0][0].type)
        for value, block in incoming:
            phi.add_incoming(value.raw, block)
        return self.value(phi)

    def _argument(self, argument: Value | Pointer | int) -> Any:
        return argument.address.raw if isinstance(argument, Pointer) else self.index(argument).raw


@dataclass(frozen=True)
class Repeat:
    fn: Function
    after: Any

    def leave_if(self, condition: Value) -> None:
        with self.fn.when(condition):
            self.fn.builder.branch(self.after)
