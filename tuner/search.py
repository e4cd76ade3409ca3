"""The search over one space, as an optuna study. It proposes a batch, and is told the results.

optuna samples the unit cube, which the space decodes into legal schedules. Studies live in memory and are
rebuilt from the tuning database, since optuna's own storage takes longer than a trial does.
"""

import itertools
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, FloatDistribution
from optuna.trial import FrozenTrial, TrialState

from tilewright.costmodel.model import on_one_thread
from tilewright.schedules.knobs import Knobs
from tilewright.schedules.space import Space

from .guide import Guide

_REPEATS = 12
"""After a sampler repeats itself this often, an untried schedule is found without it."""


def next_batch(made: int, trials: float) -> int:
    """How many schedules to propose at once. Early trials teach the most, so early batches are small."""
    return int(min(max(4, made // 8), 8, trials - made))


class _GuidedSampler(optuna.samplers.RandomSampler):
    """Samples the guide's suggestions, and at random when it has none."""

    def __init__(self, space: Space, cube: dict[str, BaseDistribution], seed: int) -> None:
        super().__init__(seed)
        self._space, self._cube = space, cube
        self.suggestions: list[Knobs] = []

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return self._cube

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return self._space.encode(self.suggestions.pop(0)) if self.suggestions else {}


class Search:
    def __init__(
        self,
        space: Space,
        strategy: str | Guide,
        seed: int,
        times: Mapping[Knobs, float],
        was_tried: Callable[[Knobs], bool],
    ) -> None:
        """`strategy` is a guide, `tpe` or `random`.

        `times` is what to learn from, with infinity for a failure. `was_tried` may know of more.
        """
        self._space, self._was_tried = space, was_tried
        self._times = dict(times)
        self._rng = random.Random(seed)
        self._guide = strategy if isinstance(strategy, Guide) else None
        self._asked: dict[Knobs, optuna.Trial] = {}
        self._cube: dict[str, BaseDistribution] = dict.fromkeys(space.dimensions, FloatDistribution(0, 1))
        samplers: dict[str, Callable[[], optuna.samplers.BaseSampler]] = {
            "guided": lambda: _GuidedSampler(space, self._cube, seed),
            "tpe": lambda: optuna.samplers.TPESampler(seed=seed),
            "random": lambda: optuna.samplers.RandomSampler(seed),
        }
        with _quietly():
            self._sampler = samplers[strategy if isinstance(strategy, str) else "guided"]()
            self._study = optuna.create_study(sampler=self._sampler)
        for schedule, time in times.items() if strategy == "tpe" else ():
            point = space.encode(schedule)
            self._study.add_trial(optuna.trial.create_trial(params=point, distributions=self._cube, value=time))

    def propose(self, count: int, is_ending: bool = False) -> list[Knobs]:
        """Up to `count` untried schedules. None at all means that the space is exhausted."""
        if self._guide and isinstance(self._sampler, _GuidedSampler):
            with on_one_thread():
                self._sampler.suggestions = self._guide.suggest(self._times, self._is_new, count, is_ending)
            count = len(self._sampler.suggestions) or count
        batch: list[Knobs] = []
        with _quietly():
            while len(batch) < count and (schedule := self._ask()):
                batch.append(schedule)
        return batch

    def observe(self, schedule: Knobs, time: float) -> None:
        self._times[schedule] = time
        if trial := self._asked.pop(schedule, None):
            with _quietly():
                self._study.tell(trial, time)

    def _ask(self) -> Knobs | None:
        for repeat in range(_REPEATS + 1):
            if repeat == _REPEATS:
                if (untried := self._any_untried()) is None:
                    break
                self._study.enqueue_trial(self._space.encode(untried))
            trial = self._study.ask(self._cube)
            schedule = self._space.decode(trial.params)
            if self._is_new(schedule):
                self._asked[schedule] = trial
                return schedule
            self._study.tell(trial, state=TrialState.FAIL)
        return None

    def _any_untried(self) -> Knobs | None:
        sampled = (self._space.sample(self._rng) for _ in range(32))
        return next(filter(self._is_new, itertools.chain(sampled, self._space)), None)

    def _is_new(self, schedule: Knobs) -> bool:
        return schedule not in self._times and schedule not in self._asked and not self._was_tried(schedule)


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence optuna's log for us, and leave it as it was for the user's own studies."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)
