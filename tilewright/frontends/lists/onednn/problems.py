"""oneDNN's problem descriptors, such as `24x40:40x56` and `mb1ic64ih28oc96oh28kh3ph1`, as workloads."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from tilewright.ir.dtypes import DType
from tilewright.ir.errors import SpecError, quote
from tilewright.ir.spec import parse_spec

from ...tally import SkippedError
from ..calls import BatchAxis, Call, PackedWeights, operand_type, product_call
from ..specs import plainest_options
from .post_ops import Epilogue

_SHAPE = r"\d{1,10}(?:x\d{1,10})+"
_SHAPES = rf"{_SHAPE}(?::{_SHAPE}){{1,2}}"
_OLD_MATMUL = r"(?:m?b(\d{1,10})_?)?m(\d{1,10})_?n(\d{1,10})_?k(\d{1,10})"
_ENTRY = r"(g|mb|[io]c|[iokspd][dhw])(\d{1,10})"
PROBLEM = rf"{_SHAPES}|{_OLD_MATMUL}|(?:{_ENTRY}_*){{2,30}}"

_CHANNELS_LAST = ("acb", "acdb", "axb", "nwc", "nhwc")
_LETTERS_OF_TAG = {"nc": "ab", "cn": "ba", "oi": "ab", "io": "ba", "wio": "cba", "hwio": "cdba", "ihwo": "bcda"}


@dataclass(frozen=True)
class Memory:
    """What a log or a flag says of one tensor."""

    dtype: str = ""
    tag: str = ""
    """Its layout: a letter for each dimension, outermost first. A capital marks a dimension that is cut in blocks."""
    strides: tuple[int, ...] = ()
    """They are given only if it is not dense."""

    @cached_property
    def letters(self) -> str:
        """The tag in the letters from `a`, or nothing if the layout is blocked or unknown."""
        letters = _LETTERS_OF_TAG.get(self.tag, self.tag)
        return letters if re.fullmatch(r"[a-l]{2,}", letters) else ""

    @cached_property
    def is_transposed(self) -> bool:
        """Whether the last dimension lies outside the one before it."""
        if not self.letters:
            return False
        *_, row, column = sorted(self.letters)
        return self.letters.index(column) < self.letters.index(row)

    def packed(self, elements: int) -> PackedWeights | None:
        """Its identity as packed weights, if its layout is blocked."""
        return PackedWeights(self.tag, elements) if self.tag != self.tag.lower() else None


@dataclass(frozen=True)
class Context:
    """What is known of a problem besides its sizes."""

    source: Memory = Memory("f32")
    weights: Memory = Memory()
    result: Memory = Memory()
    has_bias: bool = False
    bias_mask: str = "per_oc"
    """The axes of the result along which the bias varies. Only a matmul has a choice."""
    post_ops: str = ""
    images: int = 0
    """benchdnn's `--mb`, which overrides the problem's own."""


def problem_call(problem: str, context: Context) -> Call:
    problem = problem.lower()
    if not re.fullmatch(PROBLEM, problem):
        raise SpecError(f"{quote(problem)} does not give a problem's sizes")
    if old := re.fullmatch(_OLD_MATMUL, problem):
        m, n, k = map(int, old.groups()[1:])
        batch = [int(old[1])] if old[1] else []
        return _matmul([*batch, m, k], [*batch, k, n], context)
    if re.fullmatch(_SHAPES, problem):
        source, weights, *_ = ([int(size) for size in shape.split("x")] for shape in problem.split(":"))
        sides = zip(source[:-2], weights[:-2], strict=False)
        batches_match = all(1 in pair or pair[0] == pair[1] for pair in sides)
        if len(source) != len(weights) or source[-1] != weights[-2] or not batches_match:
            raise SpecError(f"the operands of {quote(problem)} do not match")
        return _matmul(source, weights, context)
    entries = {name: int(value) for name, value in re.findall(_ENTRY, problem)}
    if not {"ic", "oc"} <= entries.keys():
        raise SpecError(f"{quote(problem)} lacks ic or oc")
    entries["mb"] = context.images or entries.get("mb", 2)
    has_kernel = any(name.startswith("k") for name in entries)
    return _convolution(entries, context) if has_kernel else _inner_product(entries, context)


def _options(context: Context, result_shape: Sequence[int], column_axis: int) -> str:
    """The type and the epilogue, as a spec writes them."""
    long_axes = frozenset(axis for axis, extent in enumerate(result_shape) if extent > 1)
    return _options_for_axes(context, long_axes, column_axis)


@lru_cache(maxsize=256)
def _options_for_axes(context: Context, long_axes: frozenset[int], column_axis: int) -> str:
    dtype = _dtype(context)
    epilogue = Epilogue(dtype, long_axes, column_axis)
    if context.has_bias:
        epilogue.add_bias(context.bias_mask)
    epilogue.add_post_ops(context.post_ops)
    return plainest_options(f"{dtype}{epilogue.option}")


def _dtype(context: Context) -> DType:
    source, weights = context.source.dtype, context.weights.dtype or context.source.dtype
    dtype = operand_type(source)
    if dtype is None:
        raise SkippedError(f"oneDNN calls in {source[:20]}")
    if operand_type(weights) != dtype:
        raise SkippedError(f"oneDNN calls in {source} with weights in {weights[:20]}")
    return dtype


def _matmul(source_shape: Sequence[int], weights_shape: Sequence[int], context: Context) -> Call:
    (*source_batch, m, k), (*weights_batch, _, n) = source_shape, weights_shape
    batch_axes = [
        BatchAxis(
            extent=source_extent if weights_extent == 1 else weights_extent,
            shares_a=source_extent == 1 or context.source.strides[axis : axis + 1] == (0,),
            shares_b=weights_extent == 1 or context.weights.strides[axis : axis + 1] == (0,),
        )
        for axis, (source_extent, weights_extent) in enumerate(zip(source_batch, weights_batch, strict=True))
    ]
    result_shape = [*(axis.extent for axis in batch_axes), m, n]
    options = _options(context, result_shape, column_axis=len(result_shape) - 1)
    ta, tb = context.source.is_transposed, context.weights.is_transposed
    if context.result.is_transposed and min(m, n) > 1:
        if context.has_bias or context.post_ops:
            raise SkippedError("oneDNN products with a transposed result and a bias or post-ops")
        # The transpose of a product is the product of the transposes, in the other order.
        return product_call((n, m, k), [axis.swapped() for axis in batch_axes], not tb, not ta, options)
    call = product_call((m, n, k), batch_axes, ta, tb, options)
    return call._replace(packed_weights=context.weights.packed(math.prod(weights_shape)))


def _inner_product(entries: Mapping[str, int], context: Context) -> Call:
    """A product that sums over the channels and all the pixels. A missing side of the image copies the one before."""
    depth = entries.get("id", 1)
    height = entries.get("ih", depth)
    width = entries.get("iw", height)
    m, n, k = entries["mb"], entries["oc"], entries["ic"] * depth * height * width
    # Dimension `a` counts the source's images and the weights' output channels. It is usually the outermost.
    ta = context.source.letters.endswith("a") and m > 1
    tb = not context.weights.letters.endswith("a")
    call = product_call((m, n, k), [], ta, tb, _options(context, (m, n), column_axis=1))
    return call._replace(packed_weights=context.weights.packed(n * k))


class _Window(NamedTuple):
    """A convolution along one axis of the image."""

    size: int
    kernel: int
    stride: int
    dilation: int
    pad_before: int
    pad_after: int

    @property
    def results(self) -> int:
        span = (self.kernel - 1) * self.dilation + 1
        return (self.size + self.pad_before + self.pad_after - span) // self.stride + 1


def _convolution(entries: Mapping[str, int], context: Context) -> Call:
    if "id" in entries:
        raise SkippedError("3-D convolutions")
    if entries["mb"] == 0:
        raise SkippedError("convolutions of no images")
    height, width = ({name[0]: value for name, value in entries.items() if name[1:] == axis} for axis in "hw")
    # A missing height makes the convolution one-dimensional. A missing width copies the height.
    rows, columns = _window(height or {"i": 1, "k": 1}), _window(width or height)
    images, channels, filters, groups = entries["mb"], entries["ic"], entries["oc"], entries.get("g") or 1
    result_shape = [images, filters, *([rows.results] if height else []), columns.results]
    fields = [
        f"conv2d:{images}x{channels}x{rows.size}x{columns.size}",
        f"filters={filters}",
        f"groups={groups}",
        f"kernel={rows.kernel}x{columns.kernel}",
        f"stride={rows.stride}x{columns.stride}",
        f"dilation={rows.dilation}x{columns.dilation}",
        f"pad={rows.pad_before}x{columns.pad_before}x{rows.pad_after}x{columns.pad_after}",
        f"layout={'nhwc' if context.source.tag in _CHANNELS_LAST else 'nchw'}",
        _options(context, result_shape, column_axis=1),
    ]
    weights = filters * (channels // groups) * rows.kernel * columns.kernel
    return Call(parse_spec(":".join(fields)), packed_weights=context.weights.packed(weights))


def _window(entries: Mapping[str, int]) -> _Window:
    """`entries` has the input, output, kernel, stride, dilation and padding of one axis, by their first letters."""
    if not {"i", "k"} <= entries.keys():
        raise SpecError("a convolution needs both the image's size and the kernel's")
    size, kernel, stride = entries["i"], entries["k"], entries.get("s", 1)
    if stride == 0:
        raise SpecError("a convolution's stride cannot be 0")
    dilation = entries.get("d", 0) + 1  # oneDNN counts dilation from 0.
    if "o" not in entries:
        return _Window(size, kernel, stride, dilation, entries.get("p", 0), entries.get("p", 0))
    # The padding at the end is not given. It is the same as at the start if that gives the result its size.
    least_padding = (entries["o"] - 1) * stride + (kernel - 1) * dilation + 1 - size
    before = entries.get("p", max(0, least_padding // 2))
    is_symmetric = 0 <= 2 * before - least_padding < stride
    after = before if is_symmetric else max(0, least_padding - before)
    window = _Window(size, kernel, stride, dilation, before, after)
    if window.results != entries["o"]:
        raise SkippedError("convolutions with negative padding")
    return window
