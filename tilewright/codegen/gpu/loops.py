"""A loop nest on a GPU. Neighbouring threads take neighbouring elements."""

from tilewright.schedules.gpu.loops import LoopStep

from .scope import Scope, join
from .thread import Thread


def run_rows(thread: Thread, step: LoopStep) -> None:
    """Emit a loop step. A team past the last row repeats that row without storing, so it meets every barrier."""
    rows, schedule = step.rows, step.schedule
    member = thread.number % schedule.team
    first = thread.block * (step.teams * schedule.items)
    for item in range(schedule.items):
        row = first + thread.number // schedule.team + item * step.teams
        scope = Scope.of(thread, {})
        scope.bind(rows.outer, (row < rows.count).select(row, rows.count - 1))
        scope.bind([each for each in rows.inner if each.extent == 1], thread.index(0))
        for node in rows.reductions:
            scope.values[node] = join(thread, node, scope.reduce(node, member, schedule.team), schedule.team)
        with thread.fn.when(row < rows.count):
            for inner in scope.loop(rows.value, rows.inner, member, schedule.team):
                inner.store(rows.result, inner.value(rows.value))
