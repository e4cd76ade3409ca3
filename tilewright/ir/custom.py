"""The workload of a user's own kernel. Its spec names it, and a hash of its source tells its versions apart."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Protocol, Self

import numpy as np

from .blocks import BlockProgram
from .dtypes import Array
from .errors import UnsupportedError
from .evaluate import Estimate
from .operand import Operand
from .workload import Workload


class Definition(Protocol):
    @property
    def choices(self) -> Mapping[str, Sequence[Any]]: ...

    def admits(self, chosen: Mapping[str, Any]) -> bool: ...

    def program(self, chosen: Mapping[str, Any] | None = None) -> BlockProgram:
        """The kernel lowered with these choices, or by default with the first choices that it admits."""

    def expectation(self, inputs: Mapping[str, Array]) -> Estimate: ...


@dataclass(frozen=True)
class Custom(Workload):
    operator: ClassVar[str] = "kernel"

    name: str
    digest: str
    arrays: tuple[Operand, ...]
    """The inputs, then the result."""
    known: Definition | None = field(default=None, compare=False)
    """It is None for a kernel that was read from a spec, which does not hold the source."""
    examples: Mapping[str, Array] = field(default_factory=dict, compare=False, repr=False)
    """The values that the user gave for its inputs. It is verified and timed on them, but they are not in its key."""
    stored_flops: int = field(default=0, compare=False)
    """What a database says of a kernel whose source is not at hand."""

    def __str__(self) -> str:
        declared = (f"{x.name}={x.dtype}[{','.join(map(str, x.shape))}]" for x in self.arrays)
        return ":".join([self.operator, f"{self.name}@{self.digest}", *declared])

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return self.arrays[:-1]

    @property
    def output(self) -> Operand:
        return self.arrays[-1]

    @cached_property
    def flops(self) -> int:
        return self.known.program().flops if self.known else self.stored_flops

    @property
    def definition(self) -> Definition:
        if not self.known:
            raise UnsupportedError(
                f"a spec does not hold the source of {self.name}; give the kernel itself as the source"
            )
        return self.known

    @cached_property
    def examples_digest(self) -> str:
        """It tells apart two workloads that are equal, but have other examples."""
        digest = hashlib.sha256()
        for name, array in self.examples.items():
            digest.update(name.encode())
            digest.update(array.reshape(-1).view(np.uint8).data)
        return digest.hexdigest()

    def timing_inputs(self) -> dict[str, Array]:
        return dict(self.examples)

    def without_examples(self) -> Self:
        return replace(self, examples={})

    def without_placeholders(self) -> Self | None:
        """The same, but for its examples of floats that are all equal, as from `np.ones`. None if it has none.

        Such an array only gives a shape. A kernel that read the wrong element of it would still seem right.
        """
        floats = {each.name for each in self.inputs if each.dtype.is_real and each.size > 1}
        kept = {name: x for name, x in self.examples.items() if name not in floats or (x != x.flat[0]).any()}
        return replace(self, examples=kept) if len(kept) < len(self.examples) else None

    def lower(self) -> Self:
        return self
