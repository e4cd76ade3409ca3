"""The wide spread of workloads that the shipped prior is measured on."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tilewright.frontends.suites import SUITES, suite
from tilewright.ir.conv2d import Conv2d
from tilewright.ir.dtypes import F32, OPERATOR_DTYPES
from tilewright.ir.grouped import GroupedMatmul
from tilewright.ir.matmul import Matmul
from tilewright.ir.spec import parse_spec
from tilewright.ir.workload import Workload

MAX_FLOPS = 3e9
MAX_BYTES = 40 << 20

_NARROW = [name for name, dtype in OPERATOR_DTYPES.items() if dtype.wide != dtype]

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
    while True:
        workload = parse_spec(KINDS[rng.choice(kinds or list(KINDS))](rng))
        if _sizes(workload) not in held_out and workload.flops <= MAX_FLOPS and workload.nbytes <= MAX_BYTES:
            yield workload


def _sizes(workload: Workload) -> object:
    if isinstance(workload, Matmul | GroupedMatmul):
        return workload.m, workload.n, workload.k
    if isinstance(workload, Conv2d):
        return replace(workload.bare, layout="nchw", dtype=F32)
    return tuple(str(workload).split(":")[:2])


def _matmul(rng: random.Random, types: Sequence[str] = ("f32",) * 11 + ("f64",)) -> str:
    _, *ranges = rng.choices(list(_PRODUCTS.values()), [kind[0] for kind in _PRODUCTS.values()])[0]
    is_round = rng.random() < 0.65
    m, n, k = (_size(rng, *each, is_round) for each in ranges)
    batch = rng.choice([4, 12, 32]) if m * n * k < 1 << 22 and rng.random() < 0.2 else 1
    layer = rng.choice([":const", ":const:bias", ":const:bias:relu", ":const:bias:gelu"]) * (rng.random() < 0.4)
    dtype, transposes = rng.choice(types), ":ta" * (rng.random() < 0.06) + ":tb" * (rng.random() < 0.14)
    layer = layer if OPERATOR_DTYPES[dtype].is_real else layer.replace("gelu", "relu")
    return f"matmul:{m}x{n}x{k}:batch={batch}:{dtype}{transposes}{layer}"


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


def _conv2d(rng: random.Random, is_depthwise: bool = False) -> str:
    size, kernel = (
        rng.choice([7, 10, 13, 14, 20, 28, 38, 56, 80, 112]),
        rng.choice([3, 3, 3, 5] + [1] * (not is_depthwise)),
    )
    channels, filters = (16 * max(1, _size(rng, 600, 9000, True) // size // 16) for _ in range(2))
    channels = 3 if size > 50 and not is_depthwise and rng.random() < 0.3 else channels
    shape = f"filters={channels}:groups={channels}" if is_depthwise else f"filters={filters}"
    window = f"kernel={kernel}:pad={kernel // 2}:stride={rng.choice([1, 1, 2])}"
    options = f"layout={rng.choice(['nhwc'] * 4 + ['nchw'])}:{rng.choice(['f32'] * 4 * len(_NARROW) + _NARROW)}"
    return f"conv2d:1x{channels}x{size}x{size}:{shape}:{window}:{options}:const:bias:relu"


def _nest(rng: random.Random) -> str:
    is_round, side = rng.random() < 0.7, rng.choice([7, 12, 28, 56])
    return rng.choice(_NESTS).format(
        r=_size(rng, 16, 1024, is_round), c=_size(rng, 32, 2048, is_round), h=side, hh=2 * side
    )


def _attention(rng: random.Random) -> str:
    tokens = _size(rng, 12, 900, rng.random() < 0.6)
    options = rng.choice(["", ":causal", f":mask=1x1x1x{tokens}"]) + rng.choice(["", ":bshd"])
    return f"attention:1x{rng.choice([2, 6, 8])}x{tokens}x{rng.choice([32, 48, 64, 64, 128])}{options}"


KINDS: dict[str, Callable[[random.Random], str]] = {
    "matmul": _matmul,
    "narrow": lambda rng: _matmul(rng, _NARROW),
    "weights": _narrow_weights,
    "conv2d": _conv2d,
    "depthwise": lambda rng: _conv2d(rng, is_depthwise=True),
    "loops": _nest,
    "attention": _attention,
}


def _size(rng: random.Random, least: int, most: int, is_round: bool) -> int:
    """Log-uniform. A round size has few binary digits, as those of networks do, so its strides alias."""
    size = round(math.exp(rng.uniform(math.log(least), math.log(most))))
    step = 1 << max(0, size.bit_length() - rng.choice([1, 2, 2, 3])) if is_round else 1
    return round(size / step) * step
