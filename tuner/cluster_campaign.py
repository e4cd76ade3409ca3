"""A campaign on a cluster. It keeps every worker supplied, and stores what they report."""

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial

from tilewright.measure.cluster import Cluster, Job
from tilewright.measure.measurement import Measurement
from tilewright.measure.station import Report
from tilewright.schedules.key import Setting
from tilewright.schedules.knobs import Knobs

from .campaign import MAX_TURN_TRIALS, TURN_TRIALS, Campaign, expected_saving
from .referee import RACE_SECONDS, LineUp
from .search import Search
from .standing import Standing
from .task import DESCENT, Task

RESERVE = 0.5
"""Jobs that wait beside each one that runs, so that no worker idles while the next batch is chosen."""
MAX_BATCH = 16


@dataclass(eq=False)
class _Lane:
    """One workload's jobs."""

    task: Task
    underway: set[Knobs] = field(default_factory=set)
    is_racing: bool = False
    lost_a_race: bool = False
    """A race that was cut short is run again, but only once."""
    raced_at: int = -1
    """The trials that there were when its last race began."""

    @cached_property
    def search(self) -> Search:
        return self.task.search(self.underway.__contains__)

    @property
    def promised(self) -> int:
        return self.task.standing.trials + len(self.underway)


@dataclass(kw_only=True)
class ClusterCampaign(Campaign):
    cluster: Cluster

    def _spend(self) -> None:
        self._lanes: dict[Standing, _Lane] = {}
        self._jobs: dict[Job, tuple[_Lane, Callable[[Report | None], None]]] = {}
        self._unbegun = deque(self._urgent())
        self._turn: tuple[_Lane, int] | None = None
        self._reserved, self._machines = 0.0, set[str]()
        setting = self.standings[0].key.setting
        self._run_jobs(setting)
        self._unbegun.extend(self._unvisited())
        self._run_jobs(setting)
        if any(each.is_dropped for each in self.standings):
            self.cluster.require_a_sound_worker(setting)

    def _run_jobs(self, setting: Setting) -> None:
        """Keep the workers busy until there is nothing left to send."""
        while True:
            capacity = math.ceil(max(1, len(self.cluster.workers(setting))) * (1 + RESERVE))
            # Choosing a batch costs little more than choosing one trial, so some room is left to gather first.
            while (room := capacity - len(self._jobs)) > capacity // 8 and self._supply(room):
                pass
            if not self._jobs:
                return
            for job in self.cluster.wait(self._jobs, setting, self.runner.deadline, self.progress.say):
                self._receive(job)
            for lane in list(self._lanes.values()):
                self._tend(lane)

    def _supply(self, room: int) -> bool:
        """Send up to `room` jobs, every workload's default first. Gives False if there is nothing to send."""
        if self._unbegun:
            if lane := self._lane(self._unbegun.popleft()):
                if not lane.task.history.trials and not lane.task.history.incumbents():
                    self._send(lane, lane.task.space.default)
                self._tend(lane)
            return True
        if (
            not self._turn
            or self._turn[0].promised >= self._turn[1]
            or not self._wants_trials(self._turn[0].task.standing)
        ):
            self._turn = None
            if not (standing := max(filter(self._wants_trials, self.standings), key=expected_saving, default=None)):
                return False
            if not (lane := self._lane(standing)):
                return True
            self._turn = lane, int(min(self.budget.trials, lane.promised + MAX_TURN_TRIALS))
        lane, goal = self._turn
        is_ending = goal - lane.promised < DESCENT * min(goal, MAX_TURN_TRIALS)
        batch = lane.search.propose(min(room, MAX_BATCH, goal - lane.promised), is_ending)
        lane.task.standing.is_exhausted = not batch
        for schedule in batch:
            self._send(lane, schedule)
        return True

    def _wants_trials(self, standing: Standing) -> bool:
        promised = self._lanes[standing].promised if standing in self._lanes else standing.trials
        has_time = time.monotonic() + self._reserved < self.budget.deadline
        return promised < self.budget.trials and has_time and self._is_open(standing)

    def _lane(self, standing: Standing) -> _Lane | None:
        if standing not in self._lanes and (task := self._task(standing)):
            self._lanes[standing] = _Lane(task)
        return self._lanes.get(standing)

    def _send(self, lane: _Lane, schedule: Knobs) -> None:
        task = lane.task
        lane.underway.add(schedule)
        job = self.cluster.submit(task.key, "try_schedule", schedule, task.best_ratio)
        self._jobs[job] = lane, partial(self._tried, lane, schedule)

    def _receive(self, job: Job) -> None:
        (lane, handle), report = self._jobs.pop(job), job.result
        if job.refusal:
            self._drop(lane.task.standing, job.refusal)
        if report:
            lane.task.standing.seconds_spent += report.seconds
            if report.machine not in self._machines:
                self._machines.add(report.machine)
                self.store.add_machine(report.machine)
        handle(report)

    def _tried(self, lane: _Lane, schedule: Knobs, report: Report | None) -> None:
        lane.underway.remove(schedule)
        if not report:
            return
        task, trial = lane.task, Measurement(lane.task.key, schedule, *report.results[0], report.machine)
        task.store_trial(trial, self.budget.trials)
        if "search" in vars(lane):
            lane.search.observe(schedule, trial.ratio)
        if schedule == task.space.default:
            task.referee.promote_unopposed(trial)
            task.read_winner()
            # The trials that are underway when time runs short must end, and then be raced.
            self._reserved = max(self._reserved, task.referee.race_seconds() + 2 * report.seconds)

    def _tend(self, lane: _Lane) -> None:
        """Race when the trials have doubled, and when they are over. A lane with nothing underway is forgotten."""
        task, standing = lane.task, lane.task.standing
        is_idle = not lane.underway and not (self._turn and self._turn[0] is lane and self._wants_trials(standing))
        next_race = max(TURN_TRIALS, min(2 * lane.raced_at, lane.raced_at + MAX_TURN_TRIALS))
        is_due = is_idle or standing.trials >= next_race
        if not lane.is_racing and is_due and standing.trials > lane.raced_at and not standing.is_dropped:
            lane.raced_at = standing.trials
            if task.referee.is_unsettled() or task.referee.has_challenger():
                lane.is_racing, line_up = True, task.referee.line_up()
                self._reserved = max(self._reserved, task.referee.race_seconds())
                job = self.cluster.submit(task.key, "race", line_up.schedules, RACE_SECONDS)
                self._jobs[job] = lane, partial(self._raced, lane, line_up)
        if is_idle and not lane.is_racing:
            del self._lanes[standing]

    def _raced(self, lane: _Lane, line_up: LineUp, report: Report | None) -> None:
        lane.is_racing = False
        if report:
            lane.task.note_race(lane.task.referee.decide(line_up, report.results, report.machine))
        elif not lane.lost_a_race:
            lane.raced_at, lane.lost_a_race = -1, True
