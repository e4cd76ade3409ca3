"""Convolutions: a contraction whose m and k are several axes each, or if depthwise a loop nest."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, Self, TypeAlias

from .contracting import Contracting
from .contraction import Contraction
from .dtypes import DType
from .epilogue import extra
from .errors import SpecError
from .expr import Expr, axis, cast, reduce
from .indexing import load, pad
from .nest import Nest, Stage, axes_for
from .operand import Operand, Role
from .sizes import greatest, is_fixed
from .workload import load_extra, spell_sizes

Pair: TypeAlias = tuple[int, int]

LAYOUTS = {"nchw": 1, "nhwc": 1, "nchw4c": 4, "nchw8c": 8, "nchw16c": 16}
"""Each layout, and the channels in one of its blocks. A blocked array has the shape (N, C / block, H, W, block)."""
_FEW_CHANNELS = 8


@dataclass(frozen=True)
class Conv2d(Contracting):
    operator: ClassVar[str] = "conv2d"

    images: int
    channels: int
    size: Pair
    filters: int
    kernel: Pair
    stride: Pair = (1, 1)
    pad: tuple[int, int, int, int] = (0, 0, 0, 0)
    """The padding at the top, the left, the bottom and the right."""
    dilation: Pair = (1, 1)
    groups: int = 1
    layout: str = "nchw"
    fill: bool = False
    """Whether the padding holds the value of a last input, `fill`, in place of zero. That is a quantised zero point."""
    planar: bool = False
    """Whether `x` has its channels first, although the layout of the result and of residuals has them last."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.channels % self.groups or self.filters % self.groups:
            raise SpecError(f"groups={self.groups} must divide both the channels and the filters")
        if min(map(greatest, self.output_size)) < 1:
            raise SpecError("the kernel is larger than the padded image")
        parts = 1 if self.is_depthwise else self.groups
        if self.channels // parts % self.block or self.filters // parts % self.block:
            raise SpecError(f"layout={self.layout} needs channels and filters in multiples of {self.block * parts}")
        if self.fill and not any(self.pad):
            raise SpecError("option fill gives the value of the padding, so it needs pad")
        if self.planar and (self.layout != "nhwc" or self.is_depthwise):
            raise SpecError("option planar needs nhwc, and no depthwise convolution takes it")
        if self.weight_format and not self.takes_format:
            raise SpecError("a depthwise convolution has no panels of weights, so it takes no format")

    def __str__(self) -> str:
        head = [spell_sizes(self.images, self.channels, *self.size), f"filters={self.filters}"]
        head.append(f"kernel={spell_sizes(*self.kernel)}")
        for name, default in (("stride", 1), ("pad", 0), ("dilation", 1)):
            # Sizes whose two halves are equal are spelled by one half, so `1x1x1x1` becomes `1`.
            sizes = getattr(self, name)
            while len(sizes) > 1 and sizes[: len(sizes) // 2] == sizes[len(sizes) // 2 :]:
                sizes = sizes[: len(sizes) // 2]
            if sizes != (default,):
                head.append(f"{name}={spell_sizes(*sizes)}")
        if self.groups > 1:
            head.append(f"groups={self.groups}")
        if self.fill:
            head.append("fill")
        if self.planar:
            head.append("planar")
        return self._spell(head, {"nhwc": self.layout == "nhwc", f"layout={self.layout}": self.block > 1})

    @property
    def block(self) -> int:
        return LAYOUTS[self.layout]

    def layout_of(self, name: str) -> str:
        """The layout of an operand that is an image."""
        return "nchw" if self.planar and name == "x" else self.layout

    @property
    def is_depthwise(self) -> bool:
        return self.groups == self.channels == self.filters

    @property
    def suits_winograd(self) -> bool:
        is_plain = self.stride == self.dilation == (1, 1) and self.groups == 1 and self.layout_of("x") == "nhwc"
        is_allowed = self.fast and self.const and self.is_plain_float and not self.fill and is_fixed(*self.size)
        return is_allowed and is_plain and self.kernel == (3, 3) and min(self.channels, self.filters) >= 8

    @property
    def may_mix_sums(self) -> bool:
        return self.suits_winograd

    @property
    def takes_format(self) -> bool:
        return not self.is_depthwise

    def allowing(self, fast: bool, blas: bool) -> Self:
        return self if self.is_depthwise else super().allowing(fast, blas)

    def reading_planes(self) -> Self | None:
        """Narrow channels that do not fill whole words are copied in any case."""
        is_copied = self.channels < _FEW_CHANNELS and self.channels * self.dtype.size % self.dtype.wide.size != 0
        suits = self.layout_of("x") == "nhwc" and self.groups == 1 < self.channels and not self.has_plain_epilogue
        return replace(self, planar=True) if is_copied and suits else None

    def channels_last(self) -> Self | None:
        return replace(self, layout="nhwc") if self.layout == "nchw" else None

    @property
    def filling(self) -> Self:
        return replace(self, fill=any(self.pad))

    @property
    def output_size(self) -> tuple[int, ...]:
        padded = (size + before + after for size, before, after in zip(self.size, self.pad, self.pad[2:], strict=False))
        sides = zip(padded, self.kernel, self.stride, self.dilation, strict=True)
        return tuple((size - gap * (taps - 1) - 1) // step + 1 for size, taps, step, gap in sides)

    @property
    def flops(self) -> int:
        return 2 * self.images * self.inputs[1].size * math.prod(self.output_size)

    @property
    def inputs(self) -> tuple[Operand, ...]:
        shape = (self.filters, self.channels // self.groups, *self.kernel)
        w = Operand("w", shape, self.weight_type, self.const, Role.WEIGHTS)
        fills = [self._fill.operand] if self._fill else []
        return (self._images("x", self.channels, self.size, self.dtype), w, *self.extras(self.filters), *fills)

    @property
    def output(self) -> Operand:
        return self._images("out", self.filters, self.output_size, self.result_dtype)

    @property
    def row_shape(self) -> tuple[int, ...]:
        return (self.images, *self.output_size)

    @property
    def _fill(self) -> Expr | None:
        return extra(Role.FILL, self.dtype) if self.fill else None

    def lower(self) -> Contraction | Nest:
        return self._depthwise() if self.is_depthwise else self.contraction()

    def contraction(self) -> Contraction:
        (x, w), extras = self.inputs[:2], self.extras(self.filters)
        image = axis("image", self.images)
        group = axis("group", self.groups)
        row, column = map(axis, ("row", "column"), self.output_size)
        r, s = map(axis, "rs", self.kernel)
        channel_axes, channel = self._blocked("channel", w.shape[1])
        filter_axes, own_filter = self._blocked("filter", self.filters // self.groups)
        filter_ = group * (self.filters // self.groups) + own_filter
        is_pointwise = (*self.kernel, *self.stride, *self.pad) == (1, 1, 1, 1, 0, 0, 0, 0)
        # In a pointwise convolution with channels last, all the images' pixels are the rows of one tall matrix.
        is_tall = is_pointwise and self.layout_of("x") == "nhwc"
        return Contraction(
            batch=(group,) if is_tall else (image, group),
            m=(image, row, column) if is_tall else (row, column),
            n=filter_axes,
            k=(r, s, *channel_axes),
            a=self._at(x, image, group * w.shape[1] + channel, *self._window(row, column, r, s)),
            b=load(w, filter_, channel, r, s),
            out=self._at(self.output, image, filter_, row, column),
            epilogue=self.epilogue,
            extras=tuple(self._at(each, image, filter_, row, column) for each in extras),
            weight_format=self.weight_format,
            short_sums=self.short_sums,
            fill=self._fill,
        )

    def _depthwise(self) -> Nest:
        """Lower a depthwise convolution to a loop nest.

        Vectors run along the layout's last axis. If that holds the channels, the weights are staged to match.
        """
        (x, w), extras = self.inputs[:2], self.extras(self.filters)
        axes = axes_for(self.output.shape)
        if self.layout == "nhwc":
            image, row, column, channel = axes
        else:
            image, channel, row, column = axes[:4]
        if self.block > 1:
            channel = channel * self.block + axes[4]
        r, s = map(axis, "rs", self.kernel)
        stages: tuple[Stage, ...] = ()
        weight = cast(load(w, channel, 0, r, s), self.dtype.wide)
        if self.layout != "nchw":
            taps = Nest.of((*self.kernel, self.channels), lambda i, j, k: cast(load(w, k, 0, i, j), self.dtype.wide))
            stages = (Stage.of("taps", w, taps),)
            weight = load(stages[0].copy, r, s, channel)
        pixel = self._at(x, image, channel, *self._window(row, column, r, s))
        pixel = cast(pad(pixel, self._fill) if self._fill else pixel, self.dtype.wide)
        given = tuple(self._at(each, image, channel, row, column) for each in extras)
        return Nest(axes, self.finish(reduce("sum", pixel * weight, r, s), given), stages)

    def _window(self, row: Expr, column: Expr, r: Expr, s: Expr) -> list[Expr]:
        """Return the row and the column of the pixel that tap (r, s) reads for one result."""
        sides = zip((row, column), (r, s), self.stride, self.dilation, self.pad, strict=False)
        return [place * step + tap * gap - before for place, tap, step, gap, before in sides]

    def _blocked(self, name: str, count: int) -> tuple[tuple[Expr, ...], Expr]:
        """Return the axes that run over `count` channels in this layout, and the channel's number in terms of them."""
        if self.block == 1:
            return (axis(name, count),), axis(name, count)
        outer, inner = axis(name, count // self.block), axis(f"{name}_in_block", self.block)
        return (outer, inner), outer * self.block + inner

    def _images(self, name: str, channels: int, size: tuple[int, ...], dtype: DType) -> Operand:
        if self.block > 1:
            return Operand(name, (self.images, channels // self.block, *size, self.block), dtype)
        if self.layout_of(name) == "nhwc":
            return Operand(name, (self.images, *size, channels), dtype)
        return Operand(name, (self.images, channels, *size), dtype)

    def _at(self, operand: Operand, image: Expr, channel: Expr, row: Expr, column: Expr) -> Expr:
        if operand.role not in (Role.DATA, Role.RESIDUAL):
            return load_extra(operand, image, row, column, channel)
        if self.block > 1:
            return load(operand, image, channel // self.block, row, column, channel % self.block)
        if self.layout_of(operand.name) == "nhwc":
            return load(operand, image, row, column, channel)
        return load(operand, image, channel, row, column)
