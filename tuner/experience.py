"""What a campaign knows from other workloads: the cost model, kept in step with the database, and their winners."""

import math
from collections.abc import Sequence

from tilewright.costmodel.archive import Archive, Shelf, legal_times
from tilewright.costmodel.features import distance
from tilewright.costmodel.lessons import Lesson, by_family
from tilewright.costmodel.model import CostModel, on_one_thread
from tilewright.costmodel.prior import Prior
from tilewright.database.store import Store
from tilewright.schedules.key import Key
from tilewright.schedules.knobs import Knobs
from tilewright.schedules.space import Space

from .guide import Advice

FIRST_ROWS, ROWS_PER_TRIAL, MAX_ROWS = 600, 4, 200_000
"""Learning from stored trials takes time. A campaign reads some at first and more with each trial that it makes,
those of the nearest keys first."""
HELPING = 64
"""The trials that are read from one key before the next has its turn."""
NEW_SHELVES = 500
"""The most keys that are opened before one turn, so that a large database does not delay the first trial."""
GROWTH = 1.2
"""The model is fitted again when its lessons have grown by this factor."""
WINNERS, HINTS = 2, 5
VERY_SIMILAR = 2.5


class Experience:
    def __init__(self, store: Store, prior: Prior, rows: int = FIRST_ROWS) -> None:
        self._store, self._prior, self._archive = store, prior, Archive(store)
        self._earned, self._spent = rows, 0
        self._lessons: dict[int, Lesson] = {}
        self._models: dict[tuple[str, str], CostModel] = {}

    def earn(self, rows: int = ROWS_PER_TRIAL) -> None:
        self._earned = min(self._earned + rows, MAX_ROWS)

    def advise(self, key: Key, space: Space) -> Advice:
        # A key whose only trial is its default has nothing to teach.
        shelves = self._archive.shelves(least_trials=2, most_new=NEW_SHELVES)
        distances = [(distance(key, shelf.key), shelf) for shelf in shelves]
        related = [(gap, shelf) for gap, shelf in sorted(distances, key=lambda each: each[0]) if math.isfinite(gap)]
        self._study([shelf for _, shelf in related])
        target, winners, hints = key.setting.target.name, list[Knobs](), list[Knobs]()
        for gap, shelf in related[: WINNERS + HINTS]:
            is_close = gap <= VERY_SIMILAR and shelf.key.setting.target.name == target and len(winners) < WINNERS
            (winners if is_close else hints).extend(self._winner(shelf))
        surveys = [survey for survey in self._prior.surveys if math.isfinite(distance(key, survey.key))]
        for survey in sorted(surveys, key=lambda survey: distance(key, survey.key))[:HINTS]:
            hints.extend(survey.times(2))
        return Advice(self._model(key, space.family), winners, hints)

    def _study(self, shelves: Sequence[Shelf]) -> None:
        while unread := [shelf for shelf in shelves if len(shelf.read) < shelf.stored]:
            for shelf in unread:
                if self._spent >= self._earned:
                    return
                self._spent += min(HELPING, shelf.stored - len(shelf.read))
                if times := shelf.take(self._store, HELPING):
                    lesson, earlier = Lesson.of(shelf.key, times, shelf.space), self._lessons.get(shelf.number)
                    self._lessons[shelf.number] = earlier + lesson if earlier else lesson

    def _model(self, key: Key, family: str) -> CostModel:
        lessons = by_family([lesson for lesson in self._lessons.values() if len(lesson.times) > 1]).get(family, [])
        model = self._models.get((family, key.setting.target.name))
        if model is None or sum(len(lesson.times) for lesson in lessons) > GROWTH * model.rows:
            with on_one_thread():
                model = self._models[family, key.setting.target.name] = CostModel(self._prior, family, key, lessons)
        return model

    def _winner(self, shelf: Shelf) -> list[Knobs]:
        sql = "SELECT schedule, ratio FROM winners WHERE key = ? AND ratio IS NOT NULL ORDER BY ratio LIMIT 1"
        return list(legal_times(shelf.space, self._store.select(sql, [shelf.number])))
