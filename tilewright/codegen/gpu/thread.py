"""One GPU thread's view of a launch: its place, its arrays, and what it does together with others."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from llvmlite import ir

from tilewright.ir.expr import Expr
from tilewright.ir.indexing import Affine, guards, offset
from tilewright.ir.operand import Operand
from tilewright.targets.gpus import ALIGNMENT, WARP

from ..builder import Module
from ..values import I8, I32, I64, PTR, VOID, Pointer, Type, Value, bits_of, both, element_type

GLOBAL, SHARED = ir.PointerType(addrspace=1), ir.PointerType(addrspace=3)
_NVVM = "llvm.nvvm"
_REGISTERS = {"i1": "b", "i32": "r", "i64": "l", "ptr": "l", "float": "f"}
"""The letter by which inline assembly asks for a register of each type."""
_TENSOR_MAP = 'byval([128 x i8]) align 64 "nvvm.grid_constant"'
"""A tensor map is passed by value, and stays among the parameters, where the accelerator can read it."""

Place: TypeAlias = Mapping[Expr, Value]
"""The values of some axes, and of the other atoms of indices."""


class _Spelled(ir.ArgumentAttributes):  # type: ignore[misc]
    """An argument's attributes as text, since llvmlite knows too few of them."""

    def __init__(self, text: str) -> None:
        super().__init__()
        self._text = text

    def _to_list(self, _: Type) -> list[str]:
        return [self._text]


class Thread:
    """Emits a GPU kernel as one of its threads sees it.

    Indices have 32 bits unless the kernel is `wide`, since a GPU takes two instructions for arithmetic on 64.
    """

    def __init__(
        self, module: Module, name: str, arrays: int, threads: int, wide: bool = False, tensor_maps: int = 0
    ) -> None:
        self.fn = fn = module.function(name, [GLOBAL] * arrays + [PTR] * tensor_maps, exported=True, baseline=True)
        fn.raw.calling_convention = "ptx_kernel"
        set.add(fn.raw.attributes, f'"nvvm.maxntid"="{threads}"')  # It tells ptxas how many registers it may use.
        self.arrays = [Pointer(each, I8) for each in fn.arguments[:arrays]]
        self.tensor_maps = fn.arguments[arrays:]
        for each in self.tensor_maps:
            each.raw.attributes = _Spelled(_TENSOR_MAP)
        self.index_type = I64 if wide else I32
        self.number, self.block = (self.as_index(self.call(f"read.ptx.sreg.{x}.x", I32)) for x in ("tid", "ctaid"))
        self.lane, self.warp = self.number % WARP, self.number // WARP
        self.homes: dict[str, Pointer] = {}

    def call(self, intrinsic: str, result: object, *arguments: Value | Pointer | int) -> Value:
        """Call one of NVVM's intrinsics. Python integers pass as 32 bits."""
        values = (self.fn.value(I32(each)) if isinstance(each, int) else each for each in arguments)
        return self.fn.call(f"{_NVVM}.{intrinsic}", result, *values)

    def ptx(self, text: str, *operands: Value | int, result: Type = VOID) -> Value:
        """Emit an instruction that LLVM may not know. In `text`, `$0` is the result if there is one."""
        results = [] if result is VOID else [f"={_REGISTERS[str(result)]}"]
        return self._assembly(text, result, results, operands)

    def compute(self, text: str, result: Type, *operands: Value) -> Value:
        """Like `ptx`, for an instruction that does nothing but give its result, and so may be moved."""
        constraints = ",".join([f"={_REGISTERS[str(result)]}", *(_REGISTERS[str(each.type)] for each in operands)])
        signature = ir.FunctionType(result, [each.type for each in operands])
        raws = [each.raw for each in operands]
        return self.fn.value(self.fn.builder.asm(signature, text, constraints, raws, side_effect=False))

    def ptx_in_place(self, text: str, registers: Sequence[Value], *operands: Value) -> list[Value]:
        """Emit an instruction that changes `registers`. In `text` they are numbered first, and then the operands."""
        result = ir.LiteralStructType([each.type for each in registers])
        results = [f"={_REGISTERS[str(each.type)]}" for each in registers]
        return self.members(self._assembly(text, result, results, operands, registers))

    def promise_no_sharing(self) -> None:
        """Tell LLVM that no array overlaps another, and that no thread reads what another writes to one."""
        for each in self.arrays:
            each.base.raw.add_attribute("noalias")

    def members(self, struct: Value) -> list[Value]:
        return [self.fn.value(self.fn.builder.extract_value(struct.raw, at)) for at in range(len(struct.type.elements))]

    def index(self, number: int) -> Value:
        return self.fn.value(self.index_type(number))

    def as_index(self, value: Value) -> Value:
        return value.convert("sext" if value.type.width < self.index_type.width else "trunc", self.index_type)

    def unravel(self, position: Value, axes: Sequence[Expr]) -> dict[Expr, Value]:
        """Split a flat position into indices. The first is not wrapped, so it is out of range if the position is."""
        place = {}
        for each in reversed(axes[1:]):
            place[each] = position % each.extent
            position //= each.extent
        return place | dict.fromkeys(axes[:1], position)

    def locate(self, element: Expr, place: Place) -> tuple[Pointer, Value | bool]:
        """Return a load's address, and whether that lies inside its operand."""
        inside: Value | bool = True
        for form, size in guards(element):
            index = self._sum(form, place)
            inside = both(inside, (index >= 0) & (index < size))
        return self.pointer(element.operand) + self._sum(offset(element), place), inside

    def pointer(self, operand: Operand) -> Pointer:
        return self.homes[operand.name].to(element_type(operand.dtype))

    def read(self, pointer: Pointer, lanes: int, inside: Value | bool = True) -> Value:
        """Load an aligned vector. Where `inside` is false, give zeros and do not touch memory."""
        found = [self.fn.zeros(pointer.element, lanes)]
        with self.fn.when(inside, found):
            found[0] = pointer.load(lanes, aligned=True)
        return found[0]

    def shared(self) -> Pointer:
        """Point to the block's shared memory, whose size is given at launch."""
        raw = self.fn.module.raw
        memory = raw.globals.get("shared") or ir.GlobalVariable(raw, ir.ArrayType(I8, 0), "shared", addrspace=3)
        memory.type, memory.align = SHARED, ALIGNMENT
        return Pointer(self.fn.value(memory), I8)

    def barrier(self) -> None:
        self.call("barrier.cta.sync.aligned.all", VOID, 0)

    def copy(self, destination: Pointer, source: Pointer, nbytes: int, inside: Value | bool) -> None:
        """Begin a copy to shared memory, which writes zeros where `inside` is false."""
        taken = inside.select(self.fn.value(I32(nbytes)), 0) if isinstance(inside, Value) else nbytes
        caching = "cg" if nbytes == 16 else "ca"  # Only the widest copies may bypass the first-level cache.
        self.call(f"cp.async.{caching}.shared.global.{nbytes}.s", VOID, destination, source, taken)

    def end_group(self) -> None:
        self.call("cp.async.commit.group", VOID)

    def wait(self, pending: int) -> None:
        """Wait until this thread's copies have arrived, except for those in the last `pending` groups."""
        self.call("cp.async.wait.group", VOID, pending)

    def swap(self, value: Value, distance: int) -> Value:
        """Exchange a vector of one lane with the thread of this warp whose number is this one's xor `distance`."""
        bits = bits_of(value.element)
        whole = ir.IntType(max(bits, 32))
        words = value.convert("bitcast", ir.IntType(bits)).convert("zext", whole)
        words = words.convert("bitcast", ir.VectorType(I32, whole.width // 32))
        for at in range(words.lanes):
            words = words.with_lane(at, self.call("shfl.sync.bfly.i32", I32, -1, words.lane(at), distance, WARP - 1))
        return words.convert("bitcast", whole).convert("trunc", ir.IntType(bits)).convert("bitcast", value.type)

    def _assembly(
        self, text: str, result: Type, results: list[str], operands: Sequence[Value | int], tied: Sequence[Value] = ()
    ) -> Value:
        values = [self.fn.value(I32(each)) if isinstance(each, int) else each for each in operands]
        constraints = [*results, *(_REGISTERS[str(x.type)] for x in values), *map(str, range(len(tied))), "~{memory}"]
        raws = [each.raw for each in (*values, *tied)]
        signature = ir.FunctionType(result, [each.type for each in raws])
        return self.fn.value(self.fn.builder.asm(signature, text, ",".join(constraints), raws, side_effect=True))

    def _sum(self, form: Affine, place: Place) -> Value:
        return sum((place[atom] * factor for atom, factor in form.terms), self.index(form.constant))
