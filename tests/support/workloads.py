"""Random workloads of every operator, small enough to compile by the hundred."""

import contextlib
import random

import tilewright as tw
from tilewright.ir.spec import parse_spec

QUANTISED = ("quantised",)


def _options(rng, types, epilogues=True):
    if types == QUANTISED:
        return _quantised(rng)
    options = [rng.choice(types)] + ["const"] * (rng.random() < 0.5 and epilogues)
    if epilogues and rng.random() < 0.1:
        return [*options, "epilogue=minimum(relu(sum+bias),6)*residual-bias2"]
    if epilogues:
        options += [name for name in ("bias", "residual") if rng.random() < 0.35]
        options += rng.choice([[], [], ["relu"], ["relu" if options[0] == "int8" else "gelu"]])
    return options


_REQUANTISING = [
    "bias=f32:bias2=f32:epilogue={narrow}(round(f32(sum)*bias+bias2))",
    "bias2=f32:residual={narrow}:scalar=f32:epilogue={narrow}(round(relu(f32(sum+bias)*bias2+f32(residual)*scalar))+3)",
    "bias2=f32:row2=f32:scalar=f32:residual=f32:epilogue=f32(sum-row*bias)*(bias2*scalar)*row2+residual",
    "bias=f32:epilogue=bf16(gelu(f32(sum)*bias))",
    "relu",
]


def _quantised(rng):
    """The options of a product of bytes of either sign, most often with an epilogue that changes type."""
    data, weights, narrow = (rng.choice(["uint8", "int8"]) for _ in range(3))
    return [
        data,
        f"weights={weights}",
        *["const"] * (rng.random() < 0.7),
        rng.choice(_REQUANTISING).format(narrow=narrow),
    ]


def _size(rng, most=70):
    return rng.choice([1, rng.randint(2, 9), rng.randint(2, most), rng.randint(most // 3, most), 16, 32])


def _spec(*parts):
    return parse_spec(":".join(parts))


def matmul(rng: random.Random, types=("bf16", "int8", "f16")):
    depth = rng.choice([_size(rng), 4 * _size(rng), 600])
    flags = [flag for flag in ("ta", "tb", "batch=2") if rng.random() < 0.25]
    return _spec("matmul", f"{_size(rng)}x{_size(rng, 150)}x{depth}", *flags, *_options(rng, types))


def conv2d(rng: random.Random, types=("f32", "f32", "f32", "f64", "bf16", "int8"), depthwise=False):
    while True:
        block = rng.choice([1, 1, 1, 1, 4, 8, 16])
        layout = f"nchw{block}c" if block > 1 else rng.choice(["nchw", "nhwc"])
        groups = rng.choice([1, 1, 1, 2, 3])
        channels, filters = (groups * block * (_size(rng, 40) if block == 1 else rng.randint(1, 3)) for _ in "cf")
        if depthwise:
            groups = filters = channels
        window = [f"kernel={rng.choice([1, 2, 3, 3, 5])}x{rng.choice([1, 3, 3, 4])}"]
        window += [
            f"{name}={rng.randint(1, 3)}x{rng.randint(1, 2)}" for name in ("stride", "dilation") if rng.random() < 0.3
        ]
        window += rng.choice([[], ["pad=1"], ["pad=1"], ["pad=" + "x".join(str(rng.randint(0, 6)) for _ in range(4))]])
        window = ["kernel=1"] if rng.random() < 0.15 else window
        window += ["fill"] * (types == QUANTISED and "pad=1" in window)
        window += ["planar"] * (types == QUANTISED and layout == "nhwc" and not depthwise and rng.random() < 0.3)
        sizes = f"{rng.choice([1, 1, 2])}x{channels}x{_size(rng, 12)}x{_size(rng, 40)}"
        with contextlib.suppress(tw.Error):  # The kernel may be larger than the image.
            shape = [f"filters={filters}", f"groups={groups}", f"layout={layout}", *window]
            return _spec("conv2d", sizes, *shape, *_options(rng, types))


def depthwise(rng: random.Random):
    return conv2d(rng, depthwise=True)


def quantised(rng: random.Random):
    kind = rng.choice(["matmul", "conv2d", "conv2d", "depthwise"])
    return matmul(rng, QUANTISED) if kind == "matmul" else conv2d(rng, QUANTISED, depthwise=kind == "depthwise")


def rows(rng: random.Random):
    sizes = f"{_size(rng, 300)}x{_size(rng, 500)}"
    return _spec(rng.choice(["softmax", "layernorm"]), sizes, *_options(rng, ("f32", "f32", "f64", "bf16", "f16")))


def attention(rng: random.Random):
    batch, heads, queries = rng.randint(1, 2), rng.randint(1, 3), _size(rng, 150)
    keys, group = rng.choice([queries, _size(rng, 150)]), rng.choice([1, 1, 2, 3])
    heads, queries = heads * group, rng.choice([queries, queries, rng.randint(1, 6)])
    mask = "x".join(str(rng.choice([1, size])) for size in (batch, heads, queries))
    options = rng.choice([[], ["causal"], ["past"], ["mask"], ["mask", "past"], [f"mask={mask}x{keys}"]])
    options += [f"group={group}"]
    options += [option for option in ("bshd", "scale=0.3") if rng.random() < 0.3]
    sizes = f"{batch}x{heads}x{queries}x{_size(rng)}"
    return _spec("attention", sizes, f"keys={keys}", *options, *_options(rng, ("f32", "f32", "f64", "bf16"), False))


_NESTS = [
    "{a}x{b}x{c}:x={t}[{a},{b},{c}]:y={t}[{c}]:z={t}[{a},1]:out=tanh(x[i,j,k]*y[k]+z[i,0])",
    "{a}x{b}:x={t}[{a},{b}]:y={t}[{a},{b}]:out=where(x[i,j]>y[i,j],log(abs(x[i,j])),erf(y[i,j]))/sqrt(abs(y[i,j]))",
    "{a}x{b}x{c}:x={any}[{c},{b},{a}]:out=x[k,j,i]",
    "{a}x{b}x{c}:x={t}[{a},{c},{b}]:y={t}[{a},{b},{c}]:out=x[i,k,j]-y[i,j,k]",
    "{a}:x={t}[{a},{b},{c}]:out=sum(x[i,r,s],r={b},s={c})",
    "{a}x{c}:x={t}[{a},{b},{c}]:out={fold}(x[i,r,j],r={b})",
    "1:x={t}[{a},{b}]:out={fold}(x[r,s],r={a},s={b})",
    "{a}x{b}:x={t}[{a},{b}]:out=x[i,j]-log(sum(exp(x[i,r]),r={b}))",
    "{a}x{b}:x={t}[{a},{b}]:out=m=nanmax(x[r,j],r={a});exp(x[i,j]-m)/sum(exp(x[r,j]-m),r={a})",
    "{a}:x={t}[{a},{b}]:out=min(where(x[i,s]==max(x[i,r],r={b}),s,{b}),s={b})",
    "{a}x{b}:x=int32[{a},{b}]:out=sum(where(r<=j,x[i,r],0),r={b})",
    "{a}x{b}x{c}:x={t}[{a},{b},{c}]:out=max(pad(x[2*i+r-1,2*j+s-2,k],-inf),r=3,s=2)",
    "{a}x{b}x{c}:x={t}[{a},{b},{c}]:out=sum(x[i,j+r-4,2*k+s-1],r=2,s=3)/6",
    "{a}x{b}x8:x={any}[{c},{b}]:out=x[8*i+k,j]",
    "{c}x{b}:x={any}[{a},{b},8]:out=x[i//8,j,i%8]",
    "{a}x{b}:x={any}[5,{b}]:at=int64[{a}]:out=x[at[i]-1,j]",
    "{a}x{b}:x={any}[{a},6]:at=int32[{a},{b}]:out=x[i,at[i,j]]",
    "{a}x{b}:x={any}[{a},{c}]:y={any}[{a},9]:out=pad(x[i,j],pad(y[i,j-{c}],7))",
    "{a}x{b}:x={any}[{a},{b}]:out=x[{a}-1-i,{b}-1-j]",
    "{a}x{b}:x=int8[{a},{b}]:y=int8[{b}]:out=(x[i,j]//y[j]^x[i,j]%y[j])+(x[i,j]>>(y[j]&15))+fmod(x[i,j],y[j])",
    "{a}x{b}:x={t}[{a},{b}]:p=bool[{b}]:out=(x[i,j]<0)&~p[j]|(i==j)",
    "{a}x{b}:x=f16[{a},{b}]:y=uint8[{b}]:out=bf16(f32(x[i,j])*f32(y[j])+sin(f32(j)))",
    "{a}x{b}:x={t}[{a},{c}]:y={t}[{c},{b}]:out=sum(x[i,r]*sum(y[r,s],s={b})*y[r,j],r={c})",
]
NESTS = len(_NESTS)


def loops(rng: random.Random, number=None):
    a, b, c = _size(rng, 30), _size(rng), _size(rng)
    types = {"t": rng.choice(["f32", "f32", "f64"]), "any": rng.choice(["f32", "f32", "f64", "int8", "bf16", "int64"])}
    nest = rng.choice(_NESTS) if number is None else _NESTS[number]
    return _spec("loops", nest.format(a=a, b=b, c=c, fold=rng.choice(["sum", "max", "min", "prod"]), **types))


FAMILIES = {each.__name__: each for each in (matmul, conv2d, depthwise, quantised, rows, attention, loops)}
