"""The two protocols. They are apart so that code compiles for hardware that is not at hand."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from numpy.typing import ArrayLike

from ..ir.dtypes import Array
from ..ir.workload import Workload
from ..schedules.knobs import Knobs
from ..schedules.space import Space
from ..schedules.storage import Packing
from ..targets.target import Target


@dataclass(frozen=True)
class Artifact:
    """A compiled kernel, as plain data. It takes the workload's inputs, its output, then the workspace."""

    code: bytes
    workspace_bytes: int
    packings: Mapping[str, Packing]
    """The constants that it expects already packed."""

    @property
    def code_hash(self) -> str:
        return hashlib.sha256(self.code).hexdigest()

    def prepare(self, name: str, array: Array) -> Array:
        """An input as the kernel wants it."""
        return self.packings[name].apply(array) if name in self.packings else array


class Backend(Protocol):
    """Pure: the same arguments give the same result on any machine."""

    version: int
    """Of its generator. Records made under another version are stale."""

    def accept(self, workload: Workload) -> Workload:
        """The workload itself, or an `UnsupportedError` if this backend cannot compile it."""

    def space(self, workload: Workload, target: Target, threads: int) -> Space: ...

    def source(self, workload: Workload, schedule: Knobs, target: Target) -> str:
        """The kernel's LLVM IR, for linking into an export."""

    def compile(self, workload: Workload, schedule: Knobs, target: Target) -> Artifact: ...


class Buffer(Protocol):
    @property
    def address(self) -> int: ...

    def write(self, data: Array, offset: int = 0) -> None: ...

    def read(self) -> Array:
        """Its bytes, valid until the buffer next changes."""


class Device(Protocol):
    def allocate(self, nbytes: int, *, fenced: bool = False) -> Buffer:
        """Zeroed memory. Going past the end of a `fenced` buffer faults, where the device can see to that."""

    def load(self, artifact: Artifact, arguments: ArrayLike) -> Callable[[int], float]:
        """A function that makes some calls, on one row of addresses after another, and gives their seconds."""

    def anchor(self, threads: int) -> Callable[[int], float]:
        """The same for the fixed kernel that all times are compared with."""
