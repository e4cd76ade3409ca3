"""The emulator's mbarriers, tensor loads and wgmma, on a small product that the generator has no part in."""

import re
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest
from emulated_gpu import EmulatedModule, encode_map

from tilewright.backends import DeviceError
from tilewright.runtime.buffers import allocate_fenced

TYPES = {"bf16": ml_dtypes.bfloat16, "f16": np.float16, "s8": np.int8}
MAP = 'ptr byval([128 x i8]) align 64 "nvvm.grid_constant"'


@pytest.fixture(autouse=True)
def _compiler(tool):
    tool("cc")


def asm(text, constraints="", arguments="", result="void"):
    constraints = ",".join(filter(None, [constraints, "~{memory}"]))
    return f'call {result} asm sideeffect "{text}", "{constraints}"({arguments})'


def placed(array):
    """A copy that ends at a fence."""
    copy = allocate_fenced(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@dataclass(frozen=True)
class Product:
    """A block has one warpgroup, with two sets of sums for a tile of 128 x `n`, and a ring of two stages.

    A step takes `swizzle` bytes along k. The last step and the last tile's rows reach past the operands.
    """

    type: str = "bf16"
    swizzle: int = 64
    is_mn_major: tuple[bool, bool] = (False, False)
    n: int = 32
    steps: int = 5
    tiles: int = 3

    @property
    def size(self):
        return np.dtype(TYPES[self.type]).itemsize

    @property
    def depth(self):
        return self.swizzle // self.size

    @property
    def stage_bytes(self):
        return (128 + self.n) * self.swizzle

    @property
    def sum_type(self):
        return "i32" if self.type == "s8" else "float"

    def tied(self, name, text, values, descriptors=()):
        """The values that come out are %name0, %name1 and so on."""
        count, kind = len(values), "=r" if self.type == "s8" else "=f"
        struct = "{" + ", ".join([self.sum_type] * count) + "}"
        constraints = ",".join([kind] * count + ["l"] * len(descriptors) + [str(at) for at in range(count)])
        arguments = ", ".join([f"i64 {x}" for x in descriptors] + [f"{self.sum_type} {x}" for x in values])
        yield f"%{name} = {asm(text, constraints, arguments, struct)}"
        yield from (f"%{name}{at} = extractvalue {struct} %{name}, {at}" for at in range(count))

    def loads(self):
        """An MN-major operand comes as square boxes, side by side."""
        text = "cp.async.bulk.tensor.2d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"
        operands = ("a", 0, 128, "%p.row"), ("b", 128, self.n, "0")
        for (name, start, lines, first), is_mn_major in zip(operands, self.is_mn_major, strict=True):
            for line in range(0, lines, self.depth if is_mn_major else lines):
                yield f"%to.{name}{line} = add i32 %p.stage, {(start + line) * self.swizzle}"
                yield f"%line.{name}{line} = add i32 {first}, {line}"
                corner = ", ".join(["i32 %p.k", f"i32 %line.{name}{line}"][:: -1 if is_mn_major else 1])
                arguments = f"i32 %to.{name}{line}, ptr %{name}, {corner}, i32 %p.full"
                yield asm(text + " [$0], [$1, {$2, $3}], [$4];", "r,l,r,r,r", arguments)

    def products(self):
        half, mode = self.n // 2, {128: 1, 64: 2, 32: 3}[self.swizzle]
        fields = mode << 62 | 8 * self.swizzle >> 4 << 32 | self.depth * self.swizzle >> 4 << 16
        yield f"%descriptor = or i64 %start, {fields}"
        shape = "k32.s32.s8.s8" if self.type == "s8" else f"k16.f32.{self.type}.{self.type}"
        tail = "" if self.type == "s8" else ", 1, 1, {:d}, {:d}".format(*self.is_mn_major)
        registers = ", ".join(f"${at}" for at in range(half))
        text = f"wgmma.mma_async.sync.aligned.m64n{self.n}{shape} {{{registers}}}, ${half}, ${half + 1}, 1{tail};"
        sums = [f"%fenced{at}" for at in range(self.n)]
        for k in range(self.swizzle // 32):
            for rows in (0, 1):
                name, own = f"d{k}.{rows}.", slice(rows * half, (rows + 1) * half)
                for operand, line, is_mn_major in zip("ab", (64 * rows, 128), self.is_mn_major, strict=True):
                    offset = line * self.swizzle + k * (16 * self.swizzle if is_mn_major else 32)
                    yield f"%{name}{operand} = add i64 %descriptor, {offset >> 4}"
                yield from self.tied(name, text, sums[own], [f"%{name}a", f"%{name}b"])
                sums[own] = [f"%{name}{at}" for at in range(half)]
        yield asm("wgmma.commit_group.sync.aligned;")
        yield from self.tied("flying", "wgmma.wait_group.sync.aligned 1;", sums)

    def stores(self):
        for at in range(self.n):
            rows, register = divmod(at, self.n // 2)
            offset = (64 * rows + register // 2 % 2 * 8) * self.n + register // 4 * 8 + register % 2
            yield f"%out{at} = getelementptr i32, ptr addrspace(1) %corner, i32 {offset}"
            yield f"store {self.sum_type} %final{at}, ptr addrspace(1) %out{at}, align 4"

    def ring(self, who, barrier, parity):
        """The start of a step, up to the end of its wait. `turn` counts steps across tiles."""
        wait = "mbarrier.try_wait.parity.shared::cta.b64 $0, [$1], $2;"
        return f"""
            %{who}.slot = and i32 %{who}.turn, 1
            %{who}.offset = mul i32 %{who}.slot, {self.stage_bytes}
            %{who}.stage = add i32 %base, %{who}.offset
            %{who}.pair = mul i32 %{who}.slot, 16
            %{who}.full = add i32 %full0, %{who}.pair
            %{who}.empty = add i32 %{who}.full, 8
            %{who}.lap = lshr i32 %{who}.turn, 1
            %{who}.odd = and i32 %{who}.lap, 1
            %{who}.parity = xor i32 %{who}.odd, {parity}
            %{who}.step = urem i32 %{who}.turn, {self.steps}
            %{who}.round = udiv i32 %{who}.turn, {self.steps}
            %{who}.skipped = mul i32 %{who}.round, %blocks
            %{who}.tile = add i32 %{who}.skipped, %block
            %{who}.row = mul i32 %{who}.tile, 128
            %{who}.next = add i32 %{who}.turn, 1
            %{who}.more = icmp ult i32 %{who}.tile, {self.tiles}
            br i1 %{who}.more, label %{who}.wait, label %exit
        {who}.wait:
            %{who}.ready = {asm(wait, "=b,r,r", f"i32 %{who}.{barrier}, i32 %{who}.parity", "i1")}
            br i1 %{who}.ready, label %{who}.work, label %{who}.wait
        {who}.work:"""

    def source(self):
        init, arrive = "mbarrier.init.shared::cta.b64 [$0], $1;", "mbarrier.arrive.shared::cta.b64 _, [$0];"
        expect = "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;"
        lines, zero, each = "\n".join, "zeroinitializer", range(self.n)
        text = f"""
        target triple = "nvptx64-nvidia-cuda"
        @"shared" = external addrspace(3) global [0 x i8], align 16
        declare i32 @"llvm.nvvm.read.ptx.sreg.tid.x"()
        declare i32 @"llvm.nvvm.read.ptx.sreg.ctaid.x"()
        declare i32 @"llvm.nvvm.read.ptx.sreg.nctaid.x"()
        declare void @"llvm.nvvm.barrier.cta.sync.aligned.all"(i32 %id)
        define ptx_kernel void @"product"(ptr addrspace(1) %out, {MAP} %a, {MAP} %b)
        {{
            %thread = call i32 @"llvm.nvvm.read.ptx.sreg.tid.x"()
            %block = call i32 @"llvm.nvvm.read.ptx.sreg.ctaid.x"()
            %blocks = call i32 @"llvm.nvvm.read.ptx.sreg.nctaid.x"()
            %lane = and i32 %thread, 31
            %is.leader = icmp eq i32 %lane, 0
            %unaligned = ptrtoint ptr addrspace(3) @"shared" to i32
            %padded = add i32 %unaligned, 1023
            %base = and i32 %padded, -1024
            %full0 = add i32 %base, {2 * self.stage_bytes}
            %empty0 = add i32 %full0, 8
            %full1 = add i32 %full0, 16
            %empty1 = add i32 %full0, 24
            %is.first = icmp eq i32 %thread, 0
            br i1 %is.first, label %init, label %meet
        init:
            {lines(asm(init, "r,r", f"i32 %full{at}, i32 1") for at in (0, 1))}
            {lines(asm(init, "r,r", f"i32 %empty{at}, i32 4") for at in (0, 1))}
            {asm("fence.proxy.async.shared::cta;")}
            br label %meet
        meet:
            call void @"llvm.nvvm.barrier.cta.sync.aligned.all"(i32 0)
            %multiplies = icmp ult i32 %thread, 128
            br i1 %multiplies, label %consume, label %elect
        elect:
            br i1 %is.leader, label %produce, label %exit

        produce:
            %p.turn = phi i32 [0, %elect], [%p.next, %p.work]
            {self.ring("p", "empty", 1)}
            %p.k = mul i32 %p.step, {self.depth}
            {asm(expect, "r,r", f"i32 %p.full, i32 {self.stage_bytes}")}
            {lines(self.loads())}
            br label %produce

        consume:
            %c.turn = phi i32 [0, %meet], [%c.next, %released], [%c.next, %store]
            %held = phi i32 [0, %meet], [%c.empty, %released], [0, %store]
            {
            lines(
                f"%sum{i} = phi {self.sum_type} [{zero}, %meet], [%flying{i}, %released], [{zero}, %store]"
                for i in each
            )
        }
            {self.ring("c", "full", 0)}
            %low = and i32 %c.stage, 262143
            %cells = lshr i32 %low, 4
            %start = zext i32 %cells to i64
            {lines(self.tied("fenced", "wgmma.fence.sync.aligned;", [f"%sum{i}" for i in each]))}
            {lines(self.products())}
            %holds = icmp ne i32 %c.step, 0
            %releases = and i1 %holds, %is.leader
            br i1 %releases, label %release, label %released
        release:
            {asm(arrive, "r", "i32 %held")}
            br label %released
        released:
            %is.last = icmp eq i32 %c.step, {self.steps - 1}
            br i1 %is.last, label %finish, label %consume
        finish:
            {lines(self.tied("final", "wgmma.wait_group.sync.aligned 0;", [f"%flying{i}" for i in each]))}
            br i1 %is.leader, label %release.last, label %store
        release.last:
            {asm(arrive, "r", "i32 %c.empty")}
            br label %store
        store:
            %warp = lshr i32 %thread, 5
            %warp.row = mul i32 %warp, 16
            %lane.row = lshr i32 %lane, 2
            %tile.row = add i32 %warp.row, %lane.row
            %row = add i32 %tile.row, %c.row
            %pair = and i32 %lane, 3
            %line = getelementptr [{self.n} x i32], ptr addrspace(1) %out, i32 %row
            %corner = getelementptr [2 x i32], ptr addrspace(1) %line, i32 %pair
            {lines(self.stores())}
            br label %consume
        exit:
            ret void
        }}"""
        return re.sub(r"(?m)^ +", "", text)

    def is_right(self, *changes, shared_bytes=None):
        """A change is a pattern in the IR, and what replaces it. Small integers make every sum exact."""
        source = self.source()
        for pattern, replacement in changes:
            source, count = re.subn(pattern, replacement, source)
            assert count, pattern
        rng, m, k = np.random.default_rng(0), 128 * self.tiles - 8, self.steps * self.depth - 16 // self.size
        a, b = rng.integers(-8, 8, (m, k)), rng.integers(-8, 8, (self.n, k))
        stored, maps = [], []
        for operand, lines, is_mn_major in zip((a, b), (128, self.n), self.is_mn_major, strict=True):
            stored.append(x := placed((operand.T if is_mn_major else operand).astype(TYPES[self.type])))
            box = self.depth, self.depth if is_mn_major else lines
            maps.append(encode_map(x.ctypes.data, self.size, x.shape[::-1], x.strides[:1], box, self.swizzle))
        out = placed(np.ones((128 * self.tiles, self.n), np.int32 if self.type == "s8" else np.float32))
        shared_bytes = shared_bytes or 1008 + 2 * self.stage_bytes + 32
        EmulatedModule(source).launch("product", 2, 160, shared_bytes, [out.ctypes.data], maps)
        return np.array_equal(out[:m], a @ b.T) and not out[m:].any()


SMALL = Product(n=16)


@pytest.mark.parametrize(
    "product",
    [
        SMALL,
        Product("f16", 32, (True, False)),
        Product("bf16", 64, (False, True), n=64),
        Product("f16", 128, (True, True), n=128, steps=3),
        Product("s8", 128, n=48),
        Product("s8", 32, steps=1, tiles=9),
    ],
    ids=str,
)
def test_a_pipelined_product_is_right(product):
    assert product.is_right()


def without(instruction):
    """Tied operands go straight through."""

    def through(match):
        name, struct, arguments = match.groups()
        values = arguments.split(", ")
        names = ["poison", *(f"{name}.at{at}" for at in range(len(values) - 1)), name]
        return "\n".join(f"{names[i + 1]} = insertvalue {struct} {names[i]}, {x}, {i}" for i, x in enumerate(values))

    pattern = rf'(?:(%\S+) = )?call (void|\{{.*?\}}) asm sideeffect "{instruction}.*"\((.*)\)'
    return pattern, lambda match: through(match) if match[1] else ""


MISTAKES = {
    "no full wait": ((r"%c.ready = .*", "%c.ready = add i1 0, 1"), "has not waited for"),
    "one warp does not wait": (
        (r"br i1 %c.more, label %c.wait,", "%late = icmp uge i32 %thread, 96\nbr i1 %c.more, label %skip,"),
        (r"c.wait:", "skip:\nbr i1 %late, label %c.work, label %c.wait\nc.wait:"),
        "has not waited for",
    ),
    "no spin": (("label %c.work, label %c.wait", "label %c.work, label %c.work"), "has not waited for"),
    "stale full parity": (("xor i32 %c.odd, 0", "add i32 0, 0"), "has not waited for|changed under"),
    "inverted empty parity": (("xor i32 %p.odd, 1", "xor i32 %p.odd, 0"), "deadlock: an mbarrier's arrivals"),
    "unmasked parity": (("and i32 %c.lap, 1", "and i32 %c.lap, 3"), "neither 0 nor 1"),
    "no empty wait": ((r"%p.ready = .*", "%p.ready = add i1 0, 1"), "more arrivals"),
    "early release": (
        (r"\(i32 %held\)", "(i32 %c.empty)"),
        ("icmp ne i32 %c.step, 0", "icmp ne i32 %c.step, 4"),
        "changed under a wgmma",
    ),
    "empty count too low": ((r"(%empty\d, i32) 4", r"\1 3"), "nobody waited for|changed under|has not waited"),
    "empty count too high": ((r"(%empty\d, i32) 4", r"\1 5"), "deadlock"),
    "no wgmma fence": (without("wgmma.fence"), "no wgmma.fence"),
    "no commit": (without("wgmma.commit_group"), "wgmma in flight"),
    "no wait in the loop": (without("wgmma.wait_group.sync.aligned 1"), "changed under a wgmma"),
    "no last wait": (without("wgmma.wait_group.sync.aligned 0"), "wgmma in flight"),
    "no block barrier": ((r"call void @.llvm.nvvm.barrier.*", ""), "no block barrier"),
    "no proxy fence": (without("fence.proxy"), "no proxy fence"),
    "too many bytes expected": ((r"(%p.full, i32) 9216", r"\1 9232"), "deadlock: an mbarrier expects more bytes"),
    "too few bytes expected": ((r"(%p.full, i32) 9216", r"\1 8192"), "expects fewer bytes"),
    "misaligned stages": (("%padded, -1024", "%padded, -16"), ("d, 1023", "d, 112"), "misaligned destination"),
    "misaligned mbarrier": (("add i32 %full0, 24", "add i32 %full0, 20"), "misaligned mbarrier"),
    "mbarrier in a stage": ((r"%full0 = add i32 %base, \d+", "%full0 = add i32 %base, 0"), "overwritten"),
    "misaligned box": (("mul i32 %p.step, 32", "mul i32 %p.step, 30"), "misaligned box"),
    "misaligned descriptor": (("%descriptor, 2\n", "%descriptor, 3\n"), "misaligned matrix descriptor"),
    "descriptor outside": (("%descriptor, 512\n", "%descriptor, 4096\n"), "outside shared memory"),
    "a descriptor for each warp": (
        ("%cells = lshr i32 %low, 4", "%w = and i32 %thread, 32\n%c = lshr i32 %low, 4\n%cells = add i32 %c, %w"),
        (r"%descriptor, 51(\d)\n", r"%descriptor, 0\n"),
        "warps disagree",
    ),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_a_named_fault(mistake):
    *changes, fault = MISTAKES[mistake]
    with pytest.raises(DeviceError, match=fault):
        SMALL.is_right(*changes)


@pytest.mark.parametrize("type", ["bf16", "s8"])
def test_sums_read_before_their_wait_are_garbage(type):
    assert not Product(type, n=16).is_right((r"(store \w+) %final", r"\1 %flying"))


def test_shared_memory_needs_room_to_be_aligned():
    with pytest.raises(DeviceError, match="outside shared memory"):
        SMALL.is_right(shared_bytes=1000 + 2 * SMALL.stage_bytes + 32)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ((r"\$8, \$9", "$9, $8"), "does not know"),
        (("=b,r,r", "=r,r,r"), "takes the constraints"),
        ((r"\(i32 %held\)", "(i64 %start)"), "does not take"),
        (("asm sideeffect", "asm"), "sideeffect"),
        ((' "nvvm.grid_constant"', ""), "grid_constant"),
    ],
)
def test_other_spellings_are_refused(change, complaint):
    with pytest.raises(ValueError, match=complaint):
        SMALL.is_right(change)


@pytest.mark.parametrize(("swizzle", "second_line"), [(0, "01234567"), (32, "10325476"), (128, "10325476")])
def test_a_load_of_five_dimensions_is_padded_and_swizzled(swizzle, second_line):
    """The order of a line's 16-byte cells is from the tables in section 5.5.7 of the PTX manual."""
    load = "cp.async.bulk.tensor.5d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"
    corner = "i32 4, i32 -1, i32 1, i32 0, i32 1"
    width = swizzle // 4 or 12
    box, nbytes = (width, 4, 2, 3, 2), 4 * width * 48
    source = f"""
        target triple = "nvptx64-nvidia-cuda"
        @"shared" = external addrspace(3) global [0 x i8], align 16
        define ptx_kernel void @"copy"(ptr %out, {MAP} %map)
        {{
            %barrier = ptrtoint ptr addrspace(3) @"shared" to i32
            %to = add i32 %barrier, 1008
            {asm("mbarrier.init.shared::cta.b64 [$0], $1;", "r,r", "i32 %barrier, i32 1")}
            {asm("fence.proxy.async.shared::cta;")}
            {
        asm(
            load + " [$0], [$1, {$2, $3, $4, $5, $6}], [$7];",
            "r,l,r,r,r,r,r,r",
            f"i32 %to, ptr %map, {corner}, i32 %barrier",
        )
    }
            {asm("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", "r,r", f"i32 %barrier, i32 {nbytes}")}
            %ready = {
        asm("mbarrier.try_wait.parity.shared::cta.b64 $0, [$1], $2;", "=b,r,r", "i32 %barrier, i32 0", "i1")
    }
            %from = getelementptr i8, ptr addrspace(3) @"shared", i32 1008
            call void @llvm.memcpy.p0.p0.i64(ptr %out, ptr %from, i64 {nbytes}, i1 0)
            ret void
        }}"""
    tensor, out = placed(np.arange(1, 865, dtype=np.int32).reshape(3, 2, 4, 3, 12)), np.ones(nbytes // 4, np.int32)
    tensor_map = encode_map(tensor.ctypes.data, 4, (10, 3, 4, 2, 3), tensor.strides[-2::-1], box, swizzle)
    EmulatedModule(re.sub(r"(?m)^ +", "", source)).launch("copy", 1, 1, 1008 + nbytes, [out.ctypes.data], [tensor_map])
    expected = np.pad(tensor[1:, :, 1:3, :, 4:10], [(0, 0), (0, 1), (0, 0), (1, 0), (0, width - 6)]).reshape(-1, 8, 4)
    period = swizzle // 16 or 1
    assert np.array_equal(out.reshape(-1, 8, 4)[::period], expected[::period])
    assert np.array_equal(out.reshape(-1, 8, 4)[1::period], expected[1::period, list(map(int, second_line))])


@pytest.mark.parametrize(
    "wrong",
    [
        {"address": 8},
        {"element_bytes": 3},
        {"sizes": (0, 9)},
        {"sizes": (64, 2**32 + 1)},
        {"sizes": (64,) + (1,) * 5, "strides": (128,) * 5, "box": (8,) * 6},
        {"strides": (136,)},
        {"strides": (112,)},
        {"strides": (2**40,)},
        {"box": (32, 257)},
        {"box": (12, 8)},
        {"box": (64, 8)},
        {"swizzle": 96},
    ],
    ids=str,
)
def test_a_map_that_the_driver_forbids_is_refused(wrong):
    right = {"address": 16, "element_bytes": 2, "sizes": (64, 9), "strides": (128,), "box": (32, 8), "swizzle": 64}
    assert len(encode_map(**right)) == 128
    with pytest.raises(ValueError, match="tensor map"):
        encode_map(**right | wrong)


@pytest.mark.parametrize(("x", "power"), [(3, 8), (-126, 2.0**-126), (-127, 0), (-np.inf, 0), (128, np.inf)])
def test_ex2_flushes_subnormals(x, power):
    source = """target triple = "nvptx64-nvidia-cuda"
declare float @"llvm.nvvm.ex2.approx.ftz.f32"(float %x0)
define ptx_kernel void @"power"(ptr %at)
{
    %x = load float, ptr %at
    %power = call float @"llvm.nvvm.ex2.approx.ftz.f32"(float %x)
    store float %power, ptr %at
    ret void
}"""
    value = np.array([x], np.float32)
    EmulatedModule(source).launch("power", 1, 1, 0, [value.ctypes.data])
    assert value[0] == power
