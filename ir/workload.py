"""Workloads: an operator with all its sizes, types and fused steps. `str()` gives the canonical spec."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, Self, TypeAlias

from .contraction import Access, Contraction
from .dtypes import F32, DType
from .errors import SpecError
from .expr import ACTIVATIONS, SUM, Expr, Input, apply

Pair: TypeAlias = tuple[int, int]


@dataclass(frozen=True)
class Operand:
    name: str
    shape: tuple[int, ...]
    dtype: DType
    constant: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.size


@dataclass(frozen=True, kw_only=True)
class Options:
    """What every operator's spec may say after its own options."""

    dtype: DType = F32
    const: bool = False
    bias: bool = False
    activation: str | None = None
    fast: bool = False

    @property
    def epilogue(self) -> Expr:
        value = apply("add", SUM, Input("bias")) if self.bias else SUM
        return ACTIVATIONS[self.activation](value) if self.activation else value

    @property
    def bare(self) -> Self:
        """The same arithmetic, with no epilogue and nothing constant."""
        return replace(self, const=False, bias=False, activation=None, fast=False)

    def _spell(self, head: list[str], layouts: dict[str, bool]) -> str:
        flags = {
            self.dtype.name: self.dtype != F32,
            **layouts,
            "const": self.const,
            "bias": self.bias,
            str(self.activation): self.activation is not None,
            "fast": self.fast,
        }
        return ":".join([*head, *(flag for flag, is_set in flags.items() if is_set)])


@dataclass(frozen=True)
class Matmul(Options):
    operator: ClassVar[str] = "matmul"

    m: int
    n: int
    k: int
    batch: int = 1
    ta: bool = False
    tb: bool = False

    def __str__(self) -> str:
        head = [self.operator, f"{self.m}x{self.n}x{self.k}"]
        if self.batch > 1:
            head.append(f"batch={self.batch}")
        return self._spell(head, {"ta": self.ta, "tb": self.tb})

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    @property
    def inputs(self) -> tuple[Operand, ...]:
        a = self._matrix("a", (self.k, self.m) if self.ta else (self.m, self.k))
        b = self._matrix("b", (self.n, self.k) if self.tb else (self.k, self.n), self.const)
        return (a, b, Operand("bias", (self.n,), self.dtype, self.const)) if self.bias else (a, b)

    @property
    def output(self) -> Operand:
        return self._matrix("out", (self.m, self.n))

    @property
    def nbytes(self) -> int:
        return sum(operand.nbytes for operand in (*self.inputs, self.output))

    def contraction(self) -> Contraction:
        extents = {"batch": self.batch, "m": self.m, "n": self.n, "k": self.k}

        def row_major(name: str, axes: str, constant: bool = False) -> Access:
            row, column = axes[0], axes[1]
            strides = {"batch": extents[row] * extents[column], row: extents[column], column: 1}
            return Access(name, strides, constant)

        return Contraction(
            extents,
            self.dtype,
            a=row_major("a", "km" if self.ta else "mk"),
            b=row_major("b", "nk" if self.tb else "kn", self.const),
            out=row_major("out", "mn"),
            epilogue=self.epilogue,
            epilogue_inputs=(Access("bias", {"n": 1}, self.const),) if self.bias else (),
        )

    def _matrix(self, name: str, shape: tuple[int, int], constant: bool = False) -> Operand:
        return Operand(name, (self.batch, *shape) if self.batch > 1 else shape, self.dtype, constant)


@dataclass(frozen=True)
class Conv2d(Options):
    """Shape lists name convolutions, so they have specs. No backend compiles one."""

    operator: ClassVar[str] = "conv2d"

    images: int
    channels: int
    size: Pair
    filters: int
    kernel: Pair
    stride: Pair = (1, 1)
    pad: Pair = (0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1
    nhwc: bool = False

    def __post_init__(self) -> None:
        if self.channels % self.groups or self.filters % self.groups:
            raise SpecError(f"groups={self.groups} must divide both the channels and the filters")
        if min(self.output_size) < 1:
            raise SpecError("the kernel is larger than the padded image")

    def __str__(self) -> str:
        head = [self.operator, "x".join(map(str, (self.images, self.channels, *self.size)))]
        head += [f"filters={self.filters}", f"kernel={self.kernel[0]}x{self.kernel[1]}"]
        for name, default in (("stride", 1), ("pad", 0), ("dilation", 1)):
            height, width = getattr(self, name)
            if (height, width) != (default, default):
                head.append(f"{name}={height}" if height == width else f"{name}={height}x{width}")
        if self.groups > 1:
            head.append(f"groups={self.groups}")
        return self._spell(head, {"nhwc": self.nhwc})

    @property
    def output_size(self) -> tuple[int, ...]:
        axes = zip(self.size, self.kernel, self.stride, self.pad, self.dilation, strict=True)
        return tuple((size + 2 * pad - gap * (taps - 1) - 1) // step + 1 for size, taps, step, pad, gap in axes)

    @property
    def flops(self) -> int:
        return 2 * self.images * self._weights * math.prod(self.output_size)

    @property
    def nbytes(self) -> int:
        pixels = self.channels * math.prod(self.size) + self.filters * math.prod(self.output_size)
        return (self.images * pixels + self._weights) * self.dtype.size

    @property
    def _weights(self) -> int:
        return self.filters * self.channels // self.groups * math.prod(self.kernel)


Workload: TypeAlias = Matmul
"""What can be compiled."""

AnyWorkload: TypeAlias = Matmul | Conv2d
"""What can be spelled."""
