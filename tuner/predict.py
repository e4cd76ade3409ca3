"""Schedules without trials: the cost model's picks, stored as predictions."""

import math
import time
from collections.abc import Iterator, Sequence

from tilewright.backends.registry import space_for
from tilewright.costmodel.model import on_one_thread
from tilewright.costmodel.prior import shipped_prior
from tilewright.database.records import key_and_goal
from tilewright.database.store import Store
from tilewright.ir.errors import Error
from tilewright.measure.measurement import prediction, this_machine
from tilewright.schedules.knobs import Knobs

from .experience import FIRST_ROWS, Experience
from .history import History
from .standing import Standing, heaviest_first
from .strategy import Strategy

STUDIED_ROWS = 20_000
"""No trial waits for the model here, so it may learn from far more than at the start of a campaign."""


def predict(
    standings: Sequence[Standing], store: Store, seed: int, deadline: float = math.inf, strategy: Strategy | None = None
) -> Iterator[tuple[Standing, Knobs | Error | None]]:
    """Store a pick for each key until the deadline, and give it.

    A key that has a measured winner keeps that, and gives None. One that cannot be compiled gives the error.
    """
    experience = Experience(store, shipped_prior(), rows=0)
    store.add_machine(this_machine())
    # Under a time limit, a later run must get on to the keys that this one did not reach.
    predicted = set(
        map(key_and_goal, store.select("SELECT * FROM keys JOIN promotions USING (key) WHERE ratio IS NULL"))
    )

    def is_served(standing: Standing) -> bool:
        return math.isfinite(standing.winner_seconds) or key_and_goal(standing.columns) in predicted

    for standing in sorted(heaviest_first(standings), key=is_served):
        if time.monotonic() > deadline:
            return
        try:
            space = space_for(key := standing.key)
        except Error as error:
            yield standing, error
            continue
        history, pick = History(store, key, space), None
        if not history.incumbents():
            experience.earn(max(FIRST_ROWS // 4, STUDIED_ROWS // len(standings)))
            guide = (strategy or Strategy()).guide(key, space, experience, seed, times := history.times())
            with on_one_thread():
                pick = guide.pick(times)
        with store.writing():
            earlier = history.predictions()
            if pick and list(earlier.values()) != [pick]:
                store.add("promotions", [prediction(key, pick, space.plan(pick).workspace_bytes, list(earlier))])
        yield standing, pick
