"""Schedules without trials: the cost model's picks, stored as predictions."""

import random
from collections.abc import Iterator, Sequence

from tilewright.backends.registry import space_for
from tilewright.costmodel.model import on_one_thread
from tilewright.costmodel.prior import shipped_prior
from tilewright.database.records import new_record
from tilewright.database.store import Store
from tilewright.measure.measurement import prediction, this_machine
from tilewright.schedules.knobs import Knobs

from .experience import FIRST_ROWS, Experience
from .guide import Guide
from .history import History
from .standing import Standing

STUDIED_ROWS = 20_000
"""No trial waits for the model here, so it may learn from far more than at the start of a campaign."""


def predict(standings: Sequence[Standing], store: Store, seed: int) -> Iterator[tuple[Standing, Knobs | None]]:
    """Store a pick for each key, and give it. A key that has a measured winner keeps that, and gives None."""
    experience = Experience(store, shipped_prior(), rows=0)
    store.add_machine(this_machine())
    for standing in standings:
        key, space = standing.key, space_for(standing.key)
        history, pick = History(store, key, space), None
        if not history.incumbents():
            experience.earn(max(FIRST_ROWS // 4, STUDIED_ROWS // len(standings)))
            with on_one_thread():
                pick = Guide(key, space, experience.advise(key, space), random.Random(seed)).pick(history.times())
        with store.writing():
            store.add("uses", [new_record(key) | {"count": standing.count, "name": standing.name}])
            earlier = history.predictions()
            if pick and list(earlier.values()) != [pick]:
                store.add("promotions", [prediction(key, pick, space.plan(pick).workspace_bytes, list(earlier))])
        yield standing, pick
