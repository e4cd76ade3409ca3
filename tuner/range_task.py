"""The tuning of one range of sizes.

The campaign searches a few fixed sizes like any other workloads, all on one format of weights. Their winners are then
stretched over the range, and race at sizes all along it, which tells where to switch from one to the next. The cover
that they make is verified on both sides of each switch, and must beat the holder to be promoted.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import cast

from tilewright.backends.registry import space_for
from tilewright.compiler.lookup import look_up
from tilewright.compiler.staleness import is_stale
from tilewright.database.queries import gain
from tilewright.database.store import Store
from tilewright.ir.errors import ScheduleError
from tilewright.ir.sizes import OPEN, greatest
from tilewright.measure.measurement import prediction
from tilewright.measure.runner import Runner
from tilewright.schedules.key import Key
from tilewright.schedules.ranges.cover import Cover, Piece
from tilewright.schedules.ranges.menu import CoverMenu

from .cover_races import CoverRaces, Entrant
from .history import History
from .lengths import Calls
from .range_sizes import Probe, calls_nearest, probes_of, searched_sizes


class RangeTask:
    def __init__(self, key: Key, calls: Calls | None = None) -> None:
        """`calls` are the user's own. Without them, every size counts alike."""
        self.key, self._space = key, space_for(key)
        self._menu, self._default = cast(CoverMenu, self._space.menu), cast(Cover, self._space.default)
        self._is_weighted = bool(calls)
        self._probes = probes_of(key.workload, self._menu.symbol, calls or Counter())
        self._searched = searched_sizes(key.workload, self._probes, most=2 * len(self._menu.sizes))

    @cached_property
    def fixed_keys(self) -> list[Key]:
        """The keys for the campaign to search."""
        fixed = (self._menu.fixed(each.size, self._default.format, each.values) for each in self._searched)
        return [Key(workload, self.key.setting) for workload in fixed]

    def counts(self, count: int) -> list[int]:
        """How many calls each of the fixed keys stands for, if the range is called `count` times in its sources."""
        return [calls or count for calls in calls_nearest(self._searched, self._probes)]

    def begin(self, store: Store, runner: Runner, warn: Callable[[str], None]) -> None:
        """Make sure that there is a winner to deploy: the verified default, unless something is stored."""
        history = History(store, self.key, self._space)
        if not history.incumbents():
            ends = [self._searched[0], self._searched[-1]] if len(self._searched) > 1 else self._searched
            CoverRaces(self.key, store, runner, warn).decide([self._default], ends, trials=0)

    def choose(self, store: Store, runner: Runner, warn: Callable[[str], None]) -> None:
        """Join the fixed keys' winners into the best cover, unless the holder was made from the same trials."""
        holders = History(store, self.key, self._space).incumbents()
        histories = [History(store, key, space_for(key)) for key in self.fixed_keys]
        trials = sum(history.trials for history in histories)
        is_settled = len(holders) == 1 and not is_stale(holders[0].record)
        if is_settled and holders[0].record["trials"] == trials and not self._is_weighted:
            return
        covers = list(dict.fromkeys([*(cast(Cover, each.schedule) for each in holders), self._default]))
        pieces = [piece for cover in covers for piece in cover.pieces]
        for probe, history in zip(self._searched, histories, strict=True):
            pieces += self._winner(probe, history)
        races = CoverRaces(self.key, store, runner, warn)
        entrants = list(dict.fromkeys(map(self._entrant, pieces)))
        if joined := races.join([each for each in entrants if self._admits(each.cover)], self._probes):
            covers = list(dict.fromkeys([*covers, *filter(self._admits, [joined])]))
        races.decide(covers, self._probes, trials)

    def predict(self, store: Store) -> bool:
        """Without a measured winner, store the cover of what the fixed keys have. Says whether it had none."""
        history = History(store, self.key, self._space)
        if history.incumbents():
            return False
        known = {x.size: look_up(store, key).schedule for x, key in zip(self._searched, self.fixed_keys, strict=True)}
        cover = next(filter(self._admits, [self._menu.joined(known, self._default.format)]), self._default)
        with store.writing():
            if list((earlier := history.predictions()).values()) != [cover]:
                workspace = greatest(self._space.plan(cover).workspace_bytes)
                store.add("promotions", [prediction(self.key, cover, workspace, list(earlier))])
        return True

    def summary(self, store: Store) -> str:
        for holder in History(store, self.key, self._space).incumbents()[:1]:
            switches = ", ".join(str(piece.up_to) for piece in cast(Cover, holder.schedule).pieces[:-1])
            kernels = f"switches after {switches}" if switches else "one kernel for all sizes"
            return f"{self.key.workload}: {kernels}, {gain(holder.record) or 1:.2f}x the default"
        return f"{self.key.workload}: no winner yet"

    def _winner(self, probe: Probe, history: History) -> list[Piece]:
        """The fastest schedule of a fixed key that can be a piece."""
        times = history.times()
        ranked = sorted((each for each in times if math.isfinite(times[each])), key=times.__getitem__)
        schedules = [*(each.schedule for each in history.incumbents()), *ranked]
        pieces = (Piece(probe.size, schedule, schedule.threads) for schedule in schedules)
        return next(([piece] for piece in pieces if self._admits(self._entrant(piece).cover)), [])

    def _entrant(self, piece: Piece) -> Entrant:
        """A piece races at all sizes, unless it is compiled for size 1 alone or cannot go beyond its own."""
        alone = replace(self._default, pieces=(replace(piece, up_to=OPEN),))
        if piece.up_to > 1 and self._admits(alone):
            return Entrant(alone)
        return Entrant(replace(self._default, pieces=(piece, self._default.pieces[-1])), piece.up_to)

    def _admits(self, cover: Cover) -> bool:
        """Whether it is legal, meets the goal, and reads the weights as the default does."""
        try:
            plans = [self._space.plan(each) for each in (cover, self._default)]
        except ScheduleError:
            return False
        return plans[0].packings(self.key.workload.operands) == plans[1].packings(self.key.workload.operands)
