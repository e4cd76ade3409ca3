"""The two protocols. They are apart so that code compiles for hardware that is not at hand."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeAlias

from numpy.typing import ArrayLike

from tilewright.ir.dtypes import Array
from tilewright.ir.sizes import value_of
from tilewright.ir.workload import Workload
from tilewright.runtime.tensor_maps import TensorMap
from tilewright.schedules.knobs import Knobs
from tilewright.schedules.space import Space
from tilewright.schedules.storage import Packing

Executable: TypeAlias = Callable[[Sequence[int]], None]
"""Starts a kernel on the addresses of the workload's inputs, its output, then the workspace, then any sizes."""

Timer: TypeAlias = Callable[[int], float]
"""Makes so many calls, and gives the seconds that they took in all."""


@dataclass(frozen=True)
class Launch:
    """One function of a device's kernel, and how it is started."""

    name: str
    blocks: int
    threads: int
    """In each block."""
    shared_bytes: int = 0
    resident: int = 0
    """If this is not 0, any number of blocks does all the work, and this many on each unit do it fastest."""
    maps: tuple[TensorMap, ...] = ()
    """They are passed by value, after the addresses."""


@dataclass(frozen=True)
class Artifact:
    """A compiled kernel, as plain data."""

    code: bytes
    workspace_bytes: int = 0
    packings: Mapping[str, Packing] = field(default_factory=dict)
    """The constants that it expects already packed."""
    launches: tuple[Launch, ...] = ()
    """On a device, what one call runs, in order."""
    sizes: tuple[int, ...] = ()
    """The values that follow the workspace among the arguments, once `at` has given a range's kernel some."""

    def at(self, values: Mapping[str, int]) -> "Artifact":
        """A range's kernel as one for fixed sizes. `values` must be in the order of the workload's symbols."""
        return replace(self, workspace_bytes=value_of(self.workspace_bytes, values), sizes=tuple(values.values()))

    @property
    def code_hash(self) -> str:
        return hashlib.sha256(self.code).hexdigest()

    def prepare(self, name: str, array: Array) -> Array:
        """An input as the kernel wants it."""
        return self.packings[name].apply(array) if name in self.packings else array


class Buffer(Protocol):
    @property
    def address(self) -> int:
        """Adding to it must give the addresses of the later bytes. They need not mean anything to the host."""

    def write(self, data: Array, offset: int = 0) -> None: ...

    def read(self, offset: int = 0, nbytes: int | None = None) -> Array:
        """Its bytes, once all that was started has ended. They are valid until the buffer next changes."""


class Device(Protocol):
    def allocate(self, nbytes: int, *, fenced: bool = False) -> Buffer:
        """Zeroed memory. Going past the end of a `fenced` buffer faults, where the device can see to that."""

    def load(self, artifact: Artifact) -> Executable:
        """Calls run in the order in which they were started."""

    def timer(self, executable: Executable, arguments: ArrayLike) -> Timer:
        """Its calls take one row of addresses after another."""

    def anchor(self, threads: int) -> Timer:
        """For a fixed kernel of a few microseconds, with which all times are compared."""


class Backend(Protocol):
    """Pure, but for `device`: the same arguments give the same result on any machine.

    It may also have `listing(kernels, target, form)`, which gives a file's suffix and its text for some pairs of a
    workload and a schedule. `form` is `llvm` or `asm`.

    If some of its kernels have never run on their hardware, it has `fallbacks(workload, schedule, target)`. For such a
    kernel that lists the schedules to try in turn if it proves wrong, and for any other it gives None.
    """

    version: int
    """Of its generator. Records made under another version are stale."""

    def accept(self, workload: Workload) -> Workload:
        """The workload itself, or an `UnsupportedError` if this backend cannot compile it."""

    def space(self, workload: Workload, target: Any, threads: int) -> Space:
        """Here and below, `target` is one whose `backend` names this one."""

    def compile(self, workload: Workload, schedule: Knobs, target: Any) -> Artifact: ...

    def device(self, target: Any) -> Device:
        """Raises `TargetError` if this machine cannot run the target's code."""
