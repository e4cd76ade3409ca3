"""Hopper's asynchronous instructions: barriers in shared memory, copies of boxes, and a warp group's product.

They take addresses in shared memory as integers of 32 bits.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.ir.dtypes import DType
from tilewright.schedules.gpu.warp_groups import BoxFeed
from tilewright.targets.gpus import GROUP_INSTRUCTIONS

from ..values import I1, I32, I64, Index, Value
from .thread import Thread

_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}
_PATTERN_RUNS = 8
"""A swizzle repeats after this many dense runs."""
_DESCRIBED_BITS, _UNIT = 18, 16
"""A descriptor has so many bits of an address, and counts addresses and offsets in units of so many bytes."""


@dataclass(frozen=True)
class Barrier:
    """An `mbarrier`. A phase ends once its count of threads has arrived, and all the bytes that they announced."""

    thread: Thread
    address: Value

    def initialise(self, count: int) -> None:
        self.thread.ptx("mbarrier.init.shared::cta.b64 [$0], $1;", self.address, count)

    def arrive(self) -> None:
        self.thread.ptx("mbarrier.arrive.shared::cta.b64 _, [$0];", self.address)

    def announce(self, nbytes: int) -> None:
        """Arrive, and make the phase last until copies have delivered so many bytes."""
        self.thread.ptx("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", self.address, nbytes)

    def wait(self, parity: Value) -> None:
        """Wait for the end of the last phase with this parity. A new barrier acts as if an odd one had just ended."""
        with self.thread.fn.forever() as loop:
            text = "mbarrier.try_wait.parity.shared::cta.b64 $0, [$1], $2;"
            loop.leave_if(self.thread.ptx(text, self.address, parity, result=I1))


def publish_barriers(thread: Thread) -> None:
    """Let the accelerator see the barriers that this thread has initialised."""
    thread.ptx("fence.proxy.async.shared::cta;")


def copy_box(thread: Thread, destination: Value, tensor_map: Value, corner: Sequence[Value], barrier: Barrier) -> None:
    """Begin the copy of the box that starts at `corner`. It reports its bytes to the barrier."""
    rank = len(corner)
    name = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"
    text = f"{name} [$0], [$1, {_list(2, rank)}], [${rank + 2}];"
    thread.ptx(text, destination, tensor_map, *(each.convert("trunc", I32) for each in corner), barrier.address)


def describe(feed: BoxFeed, tile: Value, line: Index, k: int) -> Value:
    """The matrix descriptor of a tile's part that begins at a line and a k. The line must begin a box's pattern."""
    dense, other = (k, line) if feed.layout == "k" else (line, k)
    start = tile + dense // feed.box[0] * feed.box_bytes + dense % feed.box[0] * feed.size + other * feed.swizzle
    # Along k one instruction stays within a box, so only a tile that is dense along its lines needs the next box.
    leading_offset = _UNIT if feed.layout == "k" else feed.box_bytes
    stride_offset = _PATTERN_RUNS * feed.swizzle
    fields = {16: leading_offset // _UNIT, 32: stride_offset // _UNIT, 62: _SWIZZLE_MODES[feed.swizzle]}
    address = (start % (1 << _DESCRIBED_BITS) // _UNIT).convert("zext", I64)
    return address | sum(value << first_bit for first_bit, value in fields.items())


class GroupSums:
    """A warp group's sums, as sets of 64 rows. While a product is under way, only these methods may touch them."""

    def __init__(self, thread: Thread, dtype: DType, registers: list[Value], columns: int) -> None:
        self._thread, self._dtype, self._columns = thread, dtype, columns
        self.registers = registers

    def begin(self) -> None:
        self.registers[:] = self._thread.ptx_in_place("wgmma.fence.sync.aligned;", self.registers)

    def multiply(self, number: int, a: Value, b: Value, are_turned: Sequence[bool]) -> None:
        """Begin to add the product of two described matrices to the set with this number."""
        count = self._columns // 2
        own = slice(number * count, (number + 1) * count)
        name = f"wgmma.mma_async.sync.aligned.m64n{self._columns}{GROUP_INSTRUCTIONS[self._dtype]}"
        # The sums are kept. Floats also take a sign for each operand, and say which ones lie transposed.
        options = [1, 1, 1, *map(int, are_turned)] if self._dtype.is_real else [1]
        text = f"{name} {_list(0, count)}, ${count}, ${count + 1}, {', '.join(map(str, options))};"
        self.registers[own] = self._thread.ptx_in_place(text, self.registers[own], a, b)

    def end_group(self) -> None:
        self._thread.ptx("wgmma.commit_group.sync.aligned;")

    def wait(self, pending: int) -> None:
        """Wait until the products have finished, except for those in the last `pending` groups."""
        self.registers[:] = self._thread.ptx_in_place(f"wgmma.wait_group.sync.aligned {pending};", self.registers)


def _list(first: int, count: int) -> str:
    return "{" + ", ".join(f"${number}" for number in range(first, first + count)) + "}"
