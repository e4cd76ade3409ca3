"""ARM's scalable vectors (SVE), for code that is generated for one width of them.

The generators go on working with vectors of a fixed size. Only intrinsics and inline assembly need LLVM's scalable
types, and converting to and from those takes no instruction.
"""

from functools import cache

from llvmlite import ir

from tilewright.targets.instructions import BLOCK_BITS, Instruction

from .builder import Function
from .values import I32, I64, NamedType, Pointer, Type, Value, arithmetic_type, bits_of, call, mangle

_AT_HWCAP, _HWCAP_SVE = 16, 1 << 22
_UNASKED, _PRESENT, _ABSENT = range(3)


def has_vectors_of_the_targets_width(fn: Function) -> Value:
    """Whether this thread has SVE, with vectors of that width. A thread can change its width, so each call reads it."""
    module = fn.module
    state = Pointer(fn.value(module.variable("tilewright_has_sve", I32, 1, 4)), I32)
    with fn.when(state.load(aligned=True).equals(_UNASKED)):
        is_absent = (fn.call("getauxval", I64, _AT_HWCAP) & _HWCAP_SVE).equals(0)
        state.store(is_absent.select(fn.value(I32(_ABSENT)), _PRESENT), aligned=True)
    reader = module.function("tilewright_sve_blocks", [], I64, baseline=True)
    set.update(reader.raw.attributes, ['"target-features"="+sve"', "noinline"])
    reader.ret(reader.call("llvm.vscale.i64", I64))
    blocks = [fn.index(0)]
    with fn.when(state.load(aligned=True).equals(_PRESENT), blocks):
        blocks[0] = fn.call(reader.raw.name, I64)
    return blocks[0].equals(module.target.scalable_bits // BLOCK_BITS)


def scalable(vector: Value) -> Value:
    own = _type(vector.element, bits_of(vector.element))
    name = f"llvm.vector.insert.{_mangled(vector.type)}.{mangle(vector.type)}"
    return call(vector.builder, name, own, [ir.Constant(own, ir.Undefined), vector.raw, I64(0)])


def multiply_add(instruction: Instruction, total: Value, a: Value, b: Value) -> Value:
    intrinsic, element = instruction.intrinsic, instruction.element
    assert intrinsic
    sums, *words = map(scalable, (total, a, b))
    if element is None:
        result = call(total.builder, f"{intrinsic}.{_mangled(total.type)}", sums.type, [x.raw for x in (*words, sums)])
    else:
        parts = (each.convert("bitcast", _type(arithmetic_type(element), element.bits)).raw for each in words)
        result = call(total.builder, intrinsic, sums.type, [sums.raw, *parts])
    return _fixed(result, total.type)


def broadcast(pointer: Pointer, count: int, lanes: int) -> Value:
    """Repeat one element or two. LLVM makes one instruction of that only if it is scalable, and of an integer."""
    word = ir.IntType(bits := count * bits_of(pointer.element))
    fixed, loaded = ir.VectorType(word, lanes // count), pointer.to(word).load()
    words = call(loaded.builder, f"llvm.aarch64.sve.dup.x.{_mangled(fixed)}", _type(word, bits), [loaded.raw])
    return _fixed(words, fixed).convert("bitcast", ir.VectorType(pointer.element, lanes))


def _fixed(vector: Value, type_: Type) -> Value:
    return call(vector.builder, f"llvm.vector.extract.{mangle(type_)}.{_mangled(type_)}", type_, [vector.raw, I64(0)])


@cache
def _type(element: Type, bits: int) -> Type:
    return NamedType(f"<vscale x {BLOCK_BITS // bits} x {element}>")


def _mangled(vector: Type) -> str:
    return f"nxv{BLOCK_BITS // bits_of(vector.element)}{mangle(vector.element)}"
