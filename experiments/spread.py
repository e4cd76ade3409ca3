"""The wide spread of workloads that the shipped prior is measured on."""

import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from tilewright.frontends.suites import SUITES, suite
from tilewright.ir.conv2d import Conv2d
from tilewright.ir.dtypes import F32, OPERATOR_DTYPES
from tilewright.ir.grouped import GroupedMatmul
from tilewright.ir.matmul import Matmul
from tilewright.ir.spec import parse_spec
from tilewright.ir.workload import Workload

MAX_FLOPS = 1.2e9
"""For elements of four bytes. Narrower ones are multiplied faster, and may have as many times more."""
MAX_BYTES = 24 << 20

_NARROW = [name for name, dtype in OPERATOR_DTYPES.items() if dtype.wide != dtype]
_SCALED = "uint8:weights=int8:const:bias=f32:bias2=f32:epilogue="
_TO_FLOATS, _TO_BYTES = f"{_SCALED}f32(sum)*bias+bias2", f"{_SCALED}uint8(round(f32(sum)*bias+bias2))"

# How often each kind of product is drawn, and the ranges of its M, N and K.
_PRODUCTS = {
    "layer": (7, (48, 1536), (192, 4096), (192, 4096)),
    "square": (3, (64, 1200), (64, 1200), (48, 1200)),
    "few rows": (4, (1, 48), (192, 4096), (192, 4096)),
    "few columns": (2, (192, 4096), (1, 96), (32, 2048)),
    "deep": (1, (4, 96), (4, 96), (2048, 131072)),
    "small": (3, (4, 96), (4, 96), (4, 96)),
}


_NESTS = (
    "loops:{r}x{c}:x=f32[{r},{c}]:y=f32[{r},{c}]:out=relu(x[i,j]+y[i,j])",
    "loops:{r}x{c}:x=f32[{r},{c}]:y=f32[{c}]:out=gelu(x[i,j]+y[j])",
    "loops:{r}x{c}:x=f32[{c},{r}]:out=x[j,i]",
    "loops:{h}x{r}x{h}:x=f32[{r},{h},{h}]:out=x[j,i,k]",
    "loops:{r}:x=f32[{r},{c}]:out=sum(x[i,r],r={c})",
    "loops:{c}:x=f32[{r},{c}]:out=sum(x[r,i],r={r})/{r}",
    "loops:{h}x{h}x{r}:x=f32[{hh},{hh},{r}]:out=max(pad(x[2*i+r-1,2*j+s-1,k],-inf),r=3,s=3)",
    "loops:{r}x{c}:x=f32[{r},{c}]:at=int64[{r}]:out=x[at[i],j]",
    "softmax:{r}x{c}",
    "softmax:{r}x{c}",
    "layernorm:{r}x{c}:const",
    "layernorm:{r}x{c}:const",
)


def spread(seed: int, kinds: Sequence[str] = ()) -> Iterator[Workload]:
    """Random workloads without end. None has the sizes of a built-in suite's, on which the model is judged."""
    rng = random.Random(seed)
    held_out = {_sizes(each) for name in SUITES for each in suite(name)}
    shares, makers = zip(*(KINDS[kind] for kind in kinds or KINDS), strict=True)
    while True:
        (make,) = rng.choices(makers, shares)
        drawn = (parse_spec(make(rng)) for _ in itertools.count())
        yield next(each for each in drawn if _sizes(each) not in held_out and _is_quick(each))


def _is_quick(workload: Workload) -> bool:
    element = min(workload.inputs[0].dtype.size, F32.size)
    return bool(workload.flops * element <= MAX_FLOPS * F32.size and workload.nbytes <= MAX_BYTES)


def _sizes(workload: Workload) -> object:
    if isinstance(workload, Matmul | GroupedMatmul):
        return workload.m, workload.n, workload.k
    if isinstance(workload, Conv2d):
        return workload.channels, workload.size, workload.filters, workload.kernel, workload.stride, workload.groups
    return tuple(str(workload).split(":")[:2])


def _product_sizes(rng: random.Random, kinds: Sequence[str] = tuple(_PRODUCTS)) -> list[int]:
    (kind,) = rng.choices(kinds, [_PRODUCTS[kind][0] for kind in kinds])
    is_round = rng.random() < 0.65
    return [_size(rng, *each, is_round) for each in _PRODUCTS[kind][1:]]


def _matmul(rng: random.Random, types: Sequence[str] = ("f32",) * 11 + ("f64",)) -> str:
    m, n, k = _product_sizes(rng)
    batch = rng.choice([4, 12, 32]) if m * n * k < 1 << 22 and rng.random() < 0.2 else 1
    layer = rng.choice([":const", ":const:bias", ":const:bias:relu", ":const:bias:gelu"]) * (rng.random() < 0.4)
    dtype, transposes = rng.choice(types), ":ta" * (rng.random() < 0.06) + ":tb" * (rng.random() < 0.14)
    layer = layer if OPERATOR_DTYPES[dtype].is_real else layer.replace("gelu", "relu")
    return f"matmul:{m}x{n}x{k}:batch={batch}:{dtype}{transposes}{layer}"


def _lowered_layer(rng: random.Random) -> str:
    """A product as a quantised model has it, or one in bf16."""
    m, n, k = _product_sizes(rng, ("layer", "few rows", "few columns"))
    forms = [_TO_FLOATS, _TO_BYTES, f"{_TO_BYTES}:short_sums=4", "bf16:const:bias", "bf16:const:bias:gelu"]
    return f"matmul:{m}x{n}x{k}:{rng.choice(forms)}"


def _size_of_a_range(rng: random.Random) -> str:
    """A range is tuned at a few of its sizes, whose kernels share the format of their weights."""
    rows, n, k = _size(rng, 1, 384, rng.random() < 0.5), _size(rng, 192, 3072, True), _size(rng, 192, 3072, True)
    return f"matmul:{rows}x{n}x{k}:const:bias:format={rng.choice([16, 32, 48, 64])}xf32"


def _routine(rng: random.Random) -> str:
    m, n, k = _product_sizes(rng, ("square", "small"))
    number, transposed = rng.choice(["f32", "f64", "f64", "c128"]), rng.choice(["", ":ta"])
    routines = [f"gemm:{m}x{n}x{k}", f"gemv:{4 * m}x{n}", f"syrk:{n}x{k}", f"trmm:{m}x{n}", f"trsm:{m}x{n}"]
    return f"{rng.choice(routines)}:{number}{transposed}"


def _narrow_weights(rng: random.Random) -> str:
    rows = rng.choice([1, 1, _size(rng, 2, 16, False), _size(rng, 16, 512, True)])
    sizes = f"{rows}x{_size(rng, 128, 4096, True)}x{_size(rng, 256, 4096, True)}"
    if rng.random() < 0.25:
        return f"matmul:{sizes}:weights=bf16:const"
    group, zeros = rng.choice([32, 32, 64, 128]), rng.choice(["", "", ":zeros=uint8"])
    block = rng.choice(["", ":block=32", f":block={group}"])
    return (
        f"matmul:{sizes}:bits={rng.choice([4, 4, 8])}:group={group}:scales={rng.choice(['f32', 'bf16'])}{zeros}{block}"
    )


def _conv2d(rng: random.Random, is_depthwise: bool = False, is_lowered: bool = False) -> str:
    size, kernel = (
        rng.choice([7, 10, 13, 14, 20, 28, 38, 56, 80, 112]),
        rng.choice([3, 3, 3, 5] + [1, 1, 1] * (not is_depthwise)),
    )
    channels, filters = (16 * max(1, _size(rng, 600, 9000, True) // size // 16) for _ in range(2))
    channels = 3 if size > 50 and not is_depthwise and rng.random() < 0.3 else channels
    shape = f"filters={channels}:groups={channels}" if is_depthwise else f"filters={filters}"
    window = f"kernel={kernel}:pad={kernel // 2}:stride={rng.choice([1, 1, 2])}"
    if is_lowered:
        options = f"nhwc:{rng.choice([_TO_BYTES] * 3 + ['bf16:const:bias:relu'])}"
    else:
        may_be_fast = kernel == 3 and not is_depthwise
        options = f"{rng.choice(['nhwc'] * 4 + ['layout=nchw'] + ['nhwc:fast'] * 3 * may_be_fast)}:const:bias:relu"
    return f"conv2d:1x{channels}x{size}x{size}:{shape}:{window}:{options}"


def _nest(rng: random.Random) -> str:
    is_round, side = rng.random() < 0.7, rng.choice([7, 12, 28, 56])
    return rng.choice(_NESTS).format(
        r=_size(rng, 16, 1024, is_round), c=_size(rng, 32, 2048, is_round), h=side, hh=2 * side
    )


def _attention(rng: random.Random) -> str:
    tokens = _size(rng, 12, 900, rng.random() < 0.6)
    options = rng.choice(["", ":causal", f":mask=1x1x1x{tokens}"]) + rng.choice(["", ":bshd"])
    if rng.random() < 0.25:  # A decoder's step has one query.
        return f"attention:1x12x1x{rng.choice([64, 128])}:keys={2 * tokens}:group={rng.choice([1, 3, 4])}"
    return f"attention:1x{rng.choice([2, 6, 8])}x{tokens}x{rng.choice([32, 48, 64, 64, 128])}{options}"


KINDS: dict[str, tuple[int, Callable[[random.Random], str]]] = {
    "matmul": (14, _matmul),
    "narrow": (8, partial(_matmul, types=["bf16", "int8", *_NARROW])),
    "lowered": (16, _lowered_layer),
    "weights": (14, _narrow_weights),
    "range": (5, _size_of_a_range),
    "routine": (5, _routine),
    "conv2d": (8, _conv2d),
    "lowered-conv2d": (13, partial(_conv2d, is_lowered=True)),
    "depthwise": (2, partial(_conv2d, is_depthwise=True)),
    "lowered-depthwise": (5, partial(_conv2d, is_depthwise=True, is_lowered=True)),
    "loops": (6, _nest),
    "attention": (4, _attention),
}
"""Each kind of workload, with how many of a hundred draws it gets."""


def _size(rng: random.Random, least: int, most: int, is_round: bool) -> int:
    """Log-uniform. A round size has few binary digits, as those of networks do, so its strides alias."""
    size = round(math.exp(rng.uniform(math.log(least), math.log(most))))
    step = 1 << max(0, size.bit_length() - rng.choice([1, 2, 2, 3])) if is_round else 1
    return round(size / step) * step
