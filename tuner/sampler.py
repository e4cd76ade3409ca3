"""The cost model as an optuna sampler."""

from collections.abc import Callable
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from tilewright.costmodel.model import on_one_thread
from tilewright.schedules.knobs import Knobs
from tilewright.schedules.space import Space

from .guide import Guide
from .parameters import SCHEDULE, Domains, point_of


class GuidedSampler(optuna.samplers.RandomSampler):
    """Samples what a guide suggests in view of the study's trials, and at random when it has no suggestion.

    Suggestions come in batches, since the members of one are chosen to differ from each other.
    """

    def __init__(
        self, guide: Guide, space: Space, domains: Domains, seed: int, was_tried: Callable[[Knobs], bool]
    ) -> None:
        """`was_tried` tells of trials that the study does not hold, such as those of another campaign."""
        super().__init__(seed)
        self._guide, self._family, self._domains = guide, space.menu.family, domains
        self._schedules: dict[int, Knobs] = {}
        """By the number of their trial."""
        self._batch: list[Knobs] = []
        self._wanted, self._is_ending = 0, False
        self._was_tried = was_tried

    def expect(self, count: int, is_ending: bool) -> None:
        """Begin a batch of so many trials. At the end of a turn, they only refine the best schedule."""
        self._batch, self._wanted, self._is_ending = [], count, is_ending

    @property
    def is_spent(self) -> bool:
        """Whether all of this batch has been sampled."""
        return not (self._batch or self._wanted)

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> Domains:
        return self._domains

    def sample_relative(self, study: optuna.Study, trial: FrozenTrial, search_space: Domains) -> dict[str, Any]:
        if self._wanted:
            self._batch, self._wanted = self._suggest(study), 0
        return point_of(self._batch.pop(0).knobs(), search_space) if self._batch else {}

    def _suggest(self, study: optuna.Study) -> list[Knobs]:
        trials = study.get_trials(deepcopy=False, states=(TrialState.COMPLETE, TrialState.RUNNING))
        by_schedule = {self._schedule(trial): trial for trial in trials if SCHEDULE in trial.user_attrs}
        times = {schedule: trial.value for schedule, trial in by_schedule.items() if trial.value is not None}

        def is_new(schedule: Knobs) -> bool:
            return schedule not in by_schedule and not self._was_tried(schedule)

        with on_one_thread():
            return self._guide.suggest(times, is_new, self._wanted, self._is_ending)

    def _schedule(self, trial: FrozenTrial) -> Knobs:
        if trial.number not in self._schedules:
            self._schedules[trial.number] = self._family.from_knobs(trial.user_attrs[SCHEDULE])
        return self._schedules[trial.number]
