"""A product on Hopper. One thread keeps a ring of stages full, while the warp groups multiply what has arrived."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.schedules.gpu.warp_groups import BARRIER_BYTES, TILE_ALIGNMENT, GroupStep
from tilewright.targets.gpus import GROUP_ROWS, TENSOR_DEPTH, WARP, WARP_GROUP

from ..values import I32, Value, both, element_type
from .hopper import Barrier, GroupSums, copy_box, describe, publish_barriers
from .results import store_run, tile_position
from .thread import Thread


@dataclass(frozen=True)
class _Stage:
    """One place in the ring, on one of the rounds."""

    tiles: tuple[Value, Value]
    full: Barrier
    empty: Barrier
    parity: Value


class _Ring:
    def __init__(self, thread: Thread, step: GroupStep) -> None:
        self._thread, self._step = thread, step
        start = thread.shared().address.convert("ptrtoint", I32)
        self._start = (start + (TILE_ALIGNMENT - 1)) // TILE_ALIGNMENT * TILE_ALIGNMENT

    def stage(self, turn: Value) -> _Stage:
        """The stage that a block uses after it has used `turn` others."""
        step, stages = self._step, self._step.schedule.stages
        place, parity = (each.convert("trunc", I32) for each in (turn % stages, turn // stages % 2))
        a = self._start + place * step.stage_bytes
        full = self._start + stages * step.stage_bytes + place * (2 * BARRIER_BYTES)
        barriers = Barrier(self._thread, full), Barrier(self._thread, full + BARRIER_BYTES)
        return _Stage((a, a + step.a.nbytes), *barriers, parity)


def run_groups(thread: Thread, step: GroupStep) -> None:
    fn, ring = thread.fn, _Ring(thread, step)
    multipliers = step.schedule.warp_groups * WARP_GROUP
    with fn.when(thread.number.equals(0)):
        for place in range(step.schedule.stages):
            stage = ring.stage(thread.index(place))
            stage.full.initialise(1)
            stage.empty.initialise(multipliers // WARP)
        publish_barriers(thread)
    thread.barrier()
    with fn.when(thread.number.equals(multipliers)):
        _fetch(thread, step, ring)
    with fn.when(thread.number < multipliers):
        _multiply(thread, step, ring)


def _own_tiles(thread: Thread, step: GroupStep) -> Iterator[tuple[Value, tuple[Value, Value, Value, Value]]]:
    """Loop over this block's tiles. Yield the ring's turn at which each begins, and its position."""
    blocks = thread.as_index(thread.call("read.ptx.sreg.nctaid.x", I32))
    turn = [thread.index(0)]
    for number in thread.fn.loop(thread.block, step.blocks, blocks, turn):
        yield turn[0], tile_position(step, thread.fn.index(number))
        turn[0] = (turn[0] + step.trips) % (2 * step.schedule.stages)


def _fetch(thread: Thread, step: GroupStep, ring: _Ring) -> None:
    for turn, (part, batch, *lines) in _own_tiles(thread, step):
        for trip in thread.fn.loop(thread.index(0), step.trips):
            stage, k = ring.stage(turn + trip), (part * step.trips + trip) * step.schedule.block_k
            stage.empty.wait(stage.parity ^ 1)
            stage.full.announce(step.stage_bytes)
            for feed, tile, tensor_map, line in zip(
                (step.a, step.b), stage.tiles, thread.tensor_maps, lines, strict=True
            ):
                dense, other = (k, line) if feed.layout == "k" else (line, k)
                outer = [thread.unravel(batch, feed.source.batch)[each] for each in feed.batch]
                for box in range(feed.nbytes // feed.box_bytes):
                    corner = dense + box * feed.box[0], other, *outer
                    copy_box(thread, tile + box * feed.box_bytes, tensor_map, corner, stage.full)


def _multiply(thread: Thread, step: GroupStep, ring: _Ring) -> None:
    """One step's products stay under way while the next are begun, so a stage is given back one step late."""
    fn, schedule, types = thread.fn, step.schedule, step.contraction.types
    group_rows = schedule.block_m // schedule.warp_groups
    top = thread.number // WARP_GROUP * group_rows
    sets = range(group_rows // GROUP_ROWS)
    are_turned = [feed.layout != "k" for feed in (step.a, step.b)]

    def give_back(turn: Value, has_one: Value | bool = True) -> None:
        with fn.when(both(has_one, thread.lane.equals(0))):
            ring.stage(turn).empty.arrive()

    for turn, (part, batch, first_m, first_n) in _own_tiles(thread, step):
        zeros = [fn.value(element_type(types.sum)(0))] * (schedule.thread_m * schedule.thread_n)
        sums = GroupSums(thread, types.b, zeros, schedule.block_n)
        for trip in fn.loop(thread.index(0), step.trips, carry=sums.registers):
            stage = ring.stage(turn + trip)
            stage.full.wait(stage.parity)
            sums.begin()
            for k, number in itertools.product(range(0, schedule.block_k, TENSOR_DEPTH // types.b.size), sets):
                a = describe(step.a, stage.tiles[0], top.convert("trunc", I32) + number * GROUP_ROWS, k)
                sums.multiply(number, a, describe(step.b, stage.tiles[1], 0, k), are_turned)
            sums.end_group()
            sums.wait(1)
            give_back(turn + trip - 1, trip > 0)
        sums.wait(0)
        give_back(turn + (step.trips - 1))

        # Each warp has 16 of a set's rows, and holds them as `mma.sync` would, 8 columns after another.
        row = first_m + top + thread.warp % 4 * 16 + thread.lane // 4
        column = first_n + thread.lane % 4 * 2
        places = itertools.product(sets, range(0, schedule.block_n, 8), (0, 8))
        for (number, right, down), x, y in zip(places, sums.registers[::2], sums.registers[1::2], strict=True):
            run = x.splat(2).with_lane(1, y)
            store_run(thread, step, part, batch, row + (number * GROUP_ROWS + down), column + right, run)
