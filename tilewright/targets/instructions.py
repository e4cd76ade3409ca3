"""Vector units and their multiply-accumulate instructions."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tilewright.ir.contraction import Types
from tilewright.ir.dtypes import BF16, DTYPES, INT8, INT16, UINT8, DType
from tilewright.ir.short_sums import RUNS


@dataclass(frozen=True)
class Instruction:
    """An instruction that computes `sum += a * b` on vectors of one width. Any target can emulate that meaning.

    A lane of `a` or `b` is a *word*: as wide as a sum, and holding one `element` or several that follow one
    another along k. Each lane of the sum gains the dot product of its two words.
    """

    name: str
    bits: int
    features: frozenset[str]
    sources: tuple[DType, ...]
    """The operand types that it can take. They are widened to `element` beforehand, if that is wider."""
    element: DType | None = None
    """The type that it multiplies, or None if that is the type of the sum."""
    intrinsic: str | None = None
    """LLVM's name for it. Without one, the portable meaning is emitted."""
    accumulates: bool = True
    """Whether the intrinsic takes the sum. Otherwise an addition follows it."""
    unsigned_a: bool = False
    """Whether it reads the bytes of `a` as unsigned. Bytes of the other kind are shifted by 128 first."""
    rows: int = 1
    """With 2, each 128 bits are a matrix of two lines by two words, and the sum is their 2x2 product."""
    by_lane: bool = False
    """Whether it takes one operand from a lane of a register, so that one load serves several broadcasts."""
    slots: float = 1
    """How long it occupies the arithmetic units, as a multiple of a fused multiply-add."""
    temporaries: int = 0
    for_one_row: "Instruction | None" = None
    """For an instruction on tile registers, the vector instruction that gives its meaning.

    A tile register holds as many vectors as a vector has lanes. The tile instruction repeats the vector one for each
    row of `a` and each word in that row.
    """
    widened_by: str | None = None
    """Set if its sums have 16 bits and saturate. With a factor of 1, this intrinsic adds each pair in 32 bits."""
    short_sums: int = 0
    """How many products meet in one sum of 16 bits. It then takes only weights that are known to be that small."""
    by_halves: bool = False
    """Whether its intrinsic multiplies 16 bits, so that it takes a word's even bytes and its odd ones in turn."""
    unless: frozenset[str] = frozenset()
    """The features with which another instruction is always better."""
    for_one_block: "Instruction | None" = None
    """For an instruction of SVE, the one of NEON that it repeats on every 128 bits."""

    @property
    def is_scalable(self) -> bool:
        """Whether it is of SVE, which has it only in the one width that the processor's vectors have."""
        return self.for_one_block is not None

    @property
    def on_tiles(self) -> bool:
        return self.for_one_row is not None

    @property
    def steps(self) -> int:
        """How many steps along k it takes together."""
        return max(1, self.short_sums // 2)

    @property
    def takes_bytes(self) -> bool:
        return self.element == INT8

    def shift(self, a: DType) -> int:
        """What is added to each element of `a`, so that it is signed or unsigned as the instruction reads it."""
        return 128 * (self.unsigned_a - (a == UINT8)) if self.takes_bytes else 0

    def group(self, source: DType) -> int:
        """The number of elements in a word, for operands or sums of this type."""
        return source.wide.size // self.element.size if self.element else 1

    def multiplies(self, types: Types) -> bool:
        """Whether it can compute a contraction with these types."""
        takes_a = types.a in self.sources or (self.takes_bytes and types.a == UINT8)
        # An instruction on narrow elements has sums of one type. The others work in the type of the sum.
        sums_fit = types.sum == self.sources[0].wide if self.element else types.sum.is_real == self.sources[0].is_real
        return takes_a and types.b in self.sources and sums_fit and self.short_sums <= types.short_sums


@dataclass(frozen=True)
class VectorUnit:
    name: str
    features: frozenset[str]
    registers: int
    masked_loads: bool = False
    masked_stores: bool = False
    """Whether a masked store is fast. AVX has one, but AMD's processors run it from microcode."""
    constraint: str = ""
    """The inline-assembly constraint for its registers. Without one, LLVM may reorder a microkernel's loads."""
    scale: str | None = None
    """Its intrinsic for `x * 2**n` on its widest vectors, with `{}` for `ps` or `pd`."""
    llvm_options: tuple[str, ...] = ()
    """LLVM features that steer its code generator, and ask nothing of the hardware."""
    look_up: str | None = None
    """Its intrinsic that picks lanes from one of its widest vectors of f32, by the low bits of each index."""


@dataclass(frozen=True)
class Intrinsic:
    """One width of an instruction that LLVM does not select well from its meaning."""

    bits: int
    features: frozenset[str]
    name: str
    is_masked: bool = False
    """Whether it also takes the values of unused lanes, a mask and a rounding mode."""


def intrinsic_for(table: Sequence[Intrinsic], bits: int, features: frozenset[str]) -> Intrinsic | None:
    return next((each for each in table if each.bits == bits and each.features <= features), None)


def widening(fmas: Sequence[Instruction]) -> Iterator[Instruction]:
    """Derive the portable instructions for narrow types from the plain multiply-adds.

    Halves stay narrow in memory and are widened in registers. Integers are widened before the kernel reads them.
    """
    for half, each in itertools.product(_HALVES, fmas):
        yield replace(each, name="widen", sources=(half,), element=half, slots=2, temporaries=each.temporaries + 1)
    for each in fmas:
        if each.bits == 128:
            yield replace(each, name="widen", sources=_INTEGERS, slots=2, temporaries=1)


def portable_instructions(feature: str, widths: Sequence[int] = (128,)) -> tuple[Instruction, ...]:
    """Return instructions without intrinsics for every type. They are all that a new architecture needs at first."""
    fmas = [Instruction("fma", bits, _needs(feature), _FLOATS) for bits in sorted({128, *widths}, reverse=True)]
    return (*fmas, *widening(fmas))


def _needs(features: str) -> frozenset[str]:
    return frozenset(features.split())


def _on_tiles(row: Instruction, feature: str, name: str) -> Instruction:
    features = row.features | {"amx-tile", feature}
    return replace(row, name="amx", features=features, intrinsic=f"{_X86}.{name}", for_one_row=row, slots=_TILE_SLOTS)


def _by_halves(pmaddwd: Instruction, unsigned_a: bool) -> Instruction:
    """Bytes stay narrow in memory and are widened in registers, which pays where few rows share each weight."""
    on_bytes = replace(pmaddwd, name="pmaddwd.bytes", sources=(INT8,), element=INT8, unsigned_a=unsigned_a)
    return replace(on_bytes, by_halves=True, slots=2 * pmaddwd.slots, unless=_ANY_VNNI)


def _with_short_sums(pmaddubsw: Instruction, run: int) -> Instruction:
    """Each step takes a multiply and an addition, and each run one more multiply. The ones for that take a register."""
    exact = replace(pmaddubsw, name=f"{pmaddubsw.name}.{run}", short_sums=run, unless=_ANY_VNNI)
    return replace(exact, slots=0.65 * (2 + 2 / run), temporaries=2)


def _scalable(neon: Instruction, bits: int, intrinsic: str) -> Instruction:
    return replace(neon, name=f"{SCALABLE}{neon.name}", bits=bits, intrinsic=intrinsic, for_one_block=neon)


SCALABLE = "sve."
"""How the names of SVE's instructions begin."""
SCALABLE_WIDTHS = (128, 256, 512)
TILE_REGISTERS = 8
_TILE_SLOTS = 1 / 8
"""A tile instruction does the work of 256 on vectors in 16 cycles, in which the vector units would do 32."""

_AVX512 = "avx512f avx512vl"
_FLOATS = tuple(each for each in DTYPES.values() if each.is_real)
_HALVES = tuple(each for each in _FLOATS if each.kind == "half")
_INTEGERS = tuple(each for each in DTYPES.values() if each.is_operator_type and not each.is_real)
_BYTES = (INT8, UINT8)
_X86, _NEON, _SVE = "llvm.x86", "llvm.aarch64.neon", "llvm.aarch64.sve"
_SCALE = f"{_X86}.avx512.mask.scalef.{{}}.512"

# Order matters in both tables. A target uses the first unit that it has the features for, and likewise the first
# instruction of each name and width, preferring one that takes the bytes of `a` as they are.
VECTOR_UNITS = (
    VectorUnit(
        "AVX-512",
        _needs(_AVX512),
        32,
        masked_loads=True,
        masked_stores=True,
        constraint="v",
        scale=_SCALE,
        look_up=f"{_X86}.avx512.permvar.sf.512",
    ),
    VectorUnit("AVX2", _needs("avx2"), 16, masked_loads=True, constraint="x"),
    VectorUnit("AVX", _needs("avx"), 16, masked_loads=True, constraint="x"),
    VectorUnit("SSE", _needs("sse2"), 16, constraint="x"),
    VectorUnit("NEON", _needs("neon"), 32, constraint="w", llvm_options=("disable-latency-sched-heuristic",)),
)
SCALABLE_UNIT = replace(VECTOR_UNITS[-1], name="SVE", masked_loads=True, masked_stores=True)
"""It is no target's own unit. A kernel that uses it also has a copy for NEON, for vectors of another width."""

PACKS = (
    Intrinsic(512, _needs(f"{_AVX512} avx512bw"), f"{_X86}.avx512.pack{{}}.512"),
    Intrinsic(256, _needs("avx2"), f"{_X86}.avx2.pack{{}}"),
    Intrinsic(128, _needs("sse2"), f"{_X86}.sse2.pack{{}}.128"),
)
"""They narrow two vectors into one. `{}` stands for the kind of saturation and the two widths, as in `ssdw`."""
BYTE_SHUFFLES = (
    Intrinsic(512, _needs(f"{_AVX512} avx512bw"), f"{_X86}.avx512.pshuf.b.512"),
    Intrinsic(256, _needs("avx2"), f"{_X86}.avx2.pshuf.b"),
)
BLOCK_BITS = 128
"""The instructions of both tables move bytes only within blocks of this size."""
ROUNDINGS = (
    Intrinsic(512, _needs(_AVX512), f"{_X86}.avx512.mask.cvtps2dq.512", is_masked=True),
    Intrinsic(256, _needs("avx"), f"{_X86}.avx.cvt.ps2dq.256"),
    Intrinsic(128, _needs("sse2"), f"{_X86}.sse2.cvtps2dq"),
    Intrinsic(128, _needs("neon"), f"{_NEON}.fcvtns.v4i32.v4f32"),
)
"""They round f32 to the nearest int32. For NaN, and for numbers below that type's range, they give 0 or less."""

_FMA = (
    Instruction("fma", 512, _needs(_AVX512), _FLOATS),
    Instruction("fma", 256, _needs("fma"), _FLOATS),
    Instruction("fma", 128, _needs("fma"), _FLOATS),
    Instruction("fma", 256, _needs("avx"), _FLOATS, temporaries=1),
    Instruction("fma", 128, _needs("sse2"), _FLOATS, temporaries=2),  # Each instruction overwrites an operand.
    Instruction("fma", 128, _needs("neon"), _FLOATS),
)
_VNNI = tuple(
    Instruction("vnni", bits, _needs(features), (INT8,), INT8, f"{_X86}.avx512.vpdpbusd.{bits}", unsigned_a=True)
    for features, widths in ((f"{_AVX512} avx512vnni", (512, 256, 128)), ("avx2 avxvnni", (256, 128)))
    for bits in widths
)
_DPBF16 = tuple(
    Instruction("dpbf16", bits, _needs(f"{_AVX512} avx512bf16"), (BF16,), BF16, f"{_X86}.avx512bf16.dpbf16ps.{bits}")
    for bits in (512, 256, 128)
)
_SDOT = Instruction("sdot", 128, _needs("dotprod"), (INT8,), INT8, f"{_NEON}.sdot.v4i32.v16i8")
_BFDOT = Instruction("bfdot", 128, _needs("bf16"), (BF16,), BF16, f"{_NEON}.bfdot.v4f32.v8bf16")
_USDOT = replace(_SDOT, features=_needs("dotprod i8mm"), intrinsic=f"{_NEON}.usdot.v4i32.v16i8", unsigned_a=True)
_SMMLA = Instruction("smmla", 128, _needs("i8mm"), (INT8,), INT8, f"{_NEON}.smmla.v4i32.v16i8", rows=2)
_USMMLA = replace(_SMMLA, intrinsic=f"{_NEON}.usmmla.v4i32.v16i8", unsigned_a=True)
_BFMMLA = Instruction("bfmmla", 128, _needs("bf16"), (BF16,), BF16, f"{_NEON}.bfmmla", rows=2)
_SVE_FORMS = (
    (_FMA[-1], "llvm.fma"),
    (_SDOT, f"{_SVE}.sdot.nxv4i32"),
    (_USDOT, f"{_SVE}.usdot.nxv4i32"),
    (_BFDOT, f"{_SVE}.bfdot"),
    (_SMMLA, f"{_SVE}.smmla.nxv4i32"),
    (_USMMLA, f"{_SVE}.usmmla.nxv4i32"),
    (_BFMMLA, f"{_SVE}.bfmmla"),
)
# Bytes are widened to 16 bits for pmaddwd, which is exact whatever they are.
_PMADDWD = tuple(
    Instruction("pmaddwd", bits, _needs(features), _BYTES, INT16, f"{_X86}.{name}", False, slots=1.3, temporaries=1)
    for bits, features, name in (
        (512, f"{_AVX512} avx512bw", "avx512.pmaddw.d.512"),
        (256, "avx2", "avx2.pmadd.wd"),
        (128, "sse2", "sse2.pmadd.wd"),
    )
)
_ANY_VNNI = _needs("avx512vnni avxvnni")

SATURATING = tuple(
    replace(
        _VNNI[0],
        name="pmaddubsw",
        bits=bits,
        features=_needs(features),
        intrinsic=f"{_X86}.{name}",
        accumulates=False,
        temporaries=1,
        widened_by=f"{_X86}.{widening}",
    )
    for bits, features, name, widening in (
        (512, f"{_AVX512} avx512bw", "avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
        (256, "avx2", "avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
        (128, "sse4.2", "ssse3.pmadd.ub.sw.128", "sse2.pmadd.wd"),
    )
)
"""Instructions that are only exact on small operands, such as codes of four bits."""

INSTRUCTIONS = (
    *_FMA,
    *_VNNI,
    *_DPBF16,
    *_PMADDWD,
    *(_by_halves(each, unsigned_a) for each in _PMADDWD for unsigned_a in (False, True)),
    *(_with_short_sums(each, run) for run in RUNS for each in SATURATING),
    _SDOT,
    _USDOT,
    _BFDOT,
    # BFDOT has a form by lane too, but LLVM 22 never selects it.
    *(replace(each, name=f"{each.name}.lane", by_lane=True) for each in (_FMA[-1], _SDOT, _USDOT)),
    _SMMLA,
    _USMMLA,
    _BFMMLA,
    *widening(_FMA),
    *(_scalable(neon, bits, intrinsic) for neon, intrinsic in _SVE_FORMS for bits in SCALABLE_WIDTHS),
    _on_tiles(_DPBF16[0], "amx-bf16", "tdpbf16ps"),
    _on_tiles(replace(_VNNI[0], intrinsic=None, unsigned_a=False), "amx-int8", "tdpbssd"),
    _on_tiles(_VNNI[0], "amx-int8", "tdpbusd"),
)
