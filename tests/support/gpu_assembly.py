"""The inline PTX that the GPU emulator knows. Any other spelling, or any other constraints, is refused."""

import re

_FIXED = {
    "mbarrier.init.shared::cta.b64 [$0], $1;": ("mbarrier_init", "r,r"),
    "fence.proxy.async.shared::cta;": ("fence_proxy_async", ""),
    "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;": ("mbarrier_arrive_expect_tx", "r,r"),
    "mbarrier.arrive.shared::cta.b64 _, [$0];": ("mbarrier_arrive", "r"),
    "mbarrier.try_wait.parity.shared::cta.b64 $0, [$1], $2;": ("mbarrier_try_wait_parity", "=b,r,r"),
    "wgmma.commit_group.sync.aligned;": ("wgmma_commit_group", ""),
    "cvt.rn.bf16x2.f32 $0, $1, $2;": ("cvt_rn_bf16x2_f32", "=r,f,f"),
    "cvt.rn.f16x2.f32 $0, $1, $2;": ("cvt_rn_f16x2_f32", "=r,f,f"),
}
_LOAD = re.compile(
    r"cp\.async\.bulk\.tensor\.([1-5])d\.shared::cluster\.global\.tile\.mbarrier::complete_tx::bytes (.*);"
)
_WAIT = re.compile(r"wgmma\.wait_group\.sync\.aligned (\d+);")
_PRODUCT = re.compile(r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)(k\S+) (\{.*\}, \S+, \S+), 1(.*);")
_PRODUCT_TYPES = ["k16.f32.bf16.bf16", "k16.f32.f16.f16", "k32.s32.s8.s8"]
"""In the order of `Type` in gpu_wgmma.c."""
_HOLDS = {"r": ("i32",), "f": ("float",), "l": ("i64", "ptr")}


def _operands(first, count):
    return ", ".join(f"${at}" for at in range(first, first + count))


def _tied(kind, count, *inputs):
    return ",".join([*[f"={kind}"] * count, *inputs, *map(str, range(count))])


def _form(text, types):
    """The runtime's function, the constraints that the text needs, and its literals."""
    if text in _FIXED:
        return *_FIXED[text], []
    if match := _LOAD.fullmatch(text):
        rank = int(match[1])
        if match[2] == f"[$0], [$1, {{{_operands(2, rank)}}}], [${rank + 2}]":
            return "cp_async_bulk_tensor", "r,l" + ",r" * (rank + 1), [rank]
    all_tied = _tied("f" if "float" in types else "r", len(types))
    if text == "wgmma.fence.sync.aligned;":
        return "wgmma_fence", all_tied, [len(types)]
    if match := _WAIT.fullmatch(text):
        return "wgmma_wait_group", all_tied, [int(match[1]), len(types)]
    if (match := _PRODUCT.fullmatch(text)) and match[2] in _PRODUCT_TYPES:
        # PTX ISA 9.7.15.5.1.1 and 9.7.15.5.2: integers have fewer shapes, and neither scales nor transpositions.
        n, is_integer = int(match[1]), "s8" in match[2]
        is_shape = 8 <= n <= 256 and n % (16 if is_integer and n > 32 else 8) == 0
        tail = re.fullmatch("" if is_integer else ", 1, 1, ([01]), ([01])", match[4])
        if is_shape and tail and match[3] == f"{{{_operands(0, n // 2)}}}, {_operands(n // 2, 2)}":
            literals = [_PRODUCT_TYPES.index(match[2]), n, *map(int, tail.groups() or (0, 0))]
            return "wgmma_mma_async", _tied("r" if is_integer else "f", n // 2, "l", "l"), literals
    raise ValueError(f"the emulator does not know this assembly: {text}")


def decode(text, constraints, types):
    """The runtime's function for an instruction whose arguments have these types, and the literals to give it first."""
    name, wanted, literals = _form(" ".join(text.split()), types)
    if re.sub(r",?~\{memory\}$", "", constraints) != wanted:
        raise ValueError(f"{text} takes the constraints {wanted}, not {constraints}")
    kinds = wanted.split(",") if wanted else []
    inputs = [kinds[int(kind)][1:] if kind.isdigit() else kind for kind in kinds if kind[0] != "="]
    if len(inputs) != len(types) or any(each not in _HOLDS[kind] for kind, each in zip(inputs, types, strict=True)):
        raise ValueError(f"{text} does not take {', '.join(types)}")
    return name, literals
