"""The search over one space, as an optuna study. It proposes a batch, and is told the results.

Studies live in memory and are seeded from the tuning database, since optuna's own storage takes longer than a trial.
"""

import itertools
import random
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution, IntDistribution
from optuna.samplers import BaseSampler, GridSampler, PartialFixedSampler, RandomSampler, TPESampler
from optuna.trial import TrialState

from tilewright.ir.errors import Error, quote
from tilewright.schedules.knobs import Knobs
from tilewright.schedules.space import Space

from .guide import Guide
from .parameters import SCHEDULE, domains_for, nearest_legal, point_of
from .sampler import GuidedSampler

_REPEATS = 12
"""After a sampler repeats itself this often, an untried schedule is found without it."""


def next_batch(made: int, trials: float) -> int:
    """How many schedules to propose at once. Early trials teach the most, so early batches are small."""
    return int(min(max(4, made // 8), 8, trials - made))


class _Study(optuna.Study):
    """A study that its sampler can stop, as a grid does at its end. optuna's own can only stop in `optimize`."""

    is_stopped = False

    def stop(self) -> None:
        self.is_stopped = True


class Search:
    def __init__(
        self,
        space: Space,
        strategy: str | Guide | BaseSampler,
        seed: int,
        times: Mapping[Knobs, float],
        was_tried: Callable[[Knobs], bool],
    ) -> None:
        """`strategy` is a guide, `tpe`, `random` or a sampler.

        `times` is what to learn from, with infinity for a failure. `was_tried` may know of more.
        """
        self._space, self._rng, self._domains = space, random.Random(seed), domains_for(space, times)
        self._told: set[Knobs] = set()
        self._asked: dict[Knobs, optuna.Trial | None] = {}
        """The schedules that are being measured. One that was found without the sampler has no trial yet."""
        with quietly():
            if isinstance(strategy, Guide):
                strategy = GuidedSampler(strategy, space, self._domains, seed, was_tried)
            elif isinstance(strategy, str):
                strategy = TPESampler(seed=seed) if strategy == "tpe" else RandomSampler(seed)
            storage = optuna.storages.InMemoryStorage()
            self.study = _Study(optuna.create_study(storage=storage).study_name, storage, strategy)
        self._pinned = _pinned_by(strategy)
        if unknown := sorted(self._pinned - self._domains.keys()):
            raise Error(f"the sampler names {quote(unknown[0])}, but the knobs here are {', '.join(self._domains)}")
        self.resume(times, was_tried)

    def resume(self, times: Mapping[Knobs, float], was_tried: Callable[[Knobs], bool]) -> None:
        """Begin another turn: give up what the last one left unmeasured, and learn what was stored meanwhile."""
        self._was_tried = was_tried
        with self._sampling():
            for trial in filter(None, self._asked.values()):
                self.study.tell(trial, state=TrialState.FAIL)
        self._asked.clear()
        for schedule, time in times.items():
            if schedule not in self._told:
                self.observe(schedule, time)

    def propose(self, count: int, is_ending: bool = False) -> list[Knobs]:
        """Up to `count` untried schedules. None at all means that the space, or the sampler's part, is exhausted."""
        guided = self.study.sampler if isinstance(self.study.sampler, GuidedSampler) else None
        if guided:
            guided.expect(count, is_ending)
        batch: list[Knobs] = []
        with self._sampling():
            while len(batch) < count and (schedule := self._ask()):
                batch.append(schedule)
                if guided and guided.is_spent:
                    break
        return batch

    def observe(self, schedule: Knobs, time: float) -> None:
        self._told.add(schedule)
        with self._sampling():
            if trial := self._asked.pop(schedule, None):
                self.study.tell(trial, time)
                return
            point = point_of(knobs := schedule.knobs(), self._domains)
            made = optuna.trial.create_trial(
                params=point, distributions=self._domains, value=time, user_attrs={SCHEDULE: knobs}
            )
            self.study.add_trial(made)

    def _ask(self) -> Knobs | None:
        for _ in range(_REPEATS):
            if self.study.is_stopped:
                return None
            trial = self.study.ask()
            point = {name: self._suggest(trial, name) for name in self._domains}
            schedule = nearest_legal(self._space, point, self._pinned)
            if schedule and self._is_new(schedule):
                trial.set_user_attr(SCHEDULE, schedule.knobs())
                self._asked[schedule] = trial
                return schedule
            self.study.tell(trial, state=TrialState.FAIL)
        if isinstance(self.study.sampler, GridSampler):  # What lies off the grid was not asked for.
            return None
        if untried := self._any_untried():
            self._asked[untried] = None
        return untried

    def _suggest(self, trial: optuna.Trial, name: str) -> Any:
        domain = self._domains[name]
        if isinstance(self.study.sampler, GridSampler) and name not in self._pinned:
            return self._space.default.knobs()[name]
        if isinstance(domain, IntDistribution):
            return trial.suggest_int(name, domain.low, domain.high, log=domain.log)
        assert isinstance(domain, CategoricalDistribution)
        return trial.suggest_categorical(name, domain.choices)

    def _any_untried(self) -> Knobs | None:
        sampled = (self._space.sample(self._rng) for _ in range(32))
        return next(filter(self._is_new, itertools.chain(sampled, self._space)), None)

    def _is_new(self, schedule: Knobs) -> bool:
        return schedule not in self._told and schedule not in self._asked and not self._was_tried(schedule)

    @contextmanager
    def _sampling(self) -> Iterator[None]:
        """A fault in a sampler of the user's choice is theirs to mend, as when it needs a package that is missing."""
        try:
            with quietly():
                yield
        except Exception as error:
            if isinstance(error, Error) or isinstance(self.study.sampler, GuidedSampler):
                raise
            name = type(self.study.sampler).__name__
            raise Error(f"the sampler {name} failed with {error!r}; mend it, or use another") from error


def _pinned_by(sampler: BaseSampler) -> set[str]:
    """The knobs whose values the user has named. optuna has no public way to ask."""
    if isinstance(sampler, GridSampler):
        return set(sampler._search_space)
    return set(sampler._fixed_params) if isinstance(sampler, PartialFixedSampler) else set()


@contextmanager
def quietly() -> Iterator[None]:
    """Silence optuna for us, and leave it as it was for the user's own studies."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)
            warnings.filterwarnings("ignore", module="optuna|tilewright.tuner")
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)
