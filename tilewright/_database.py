"""`tilewright.Database`."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilewright.compiler.staleness import is_stale
from tilewright.compiler.tasks import read_sources
from tilewright.database import plans, queries
from tilewright.database.files import PathLike, database_path, kind_of, output_path
from tilewright.database.records import KeyValues, Record, key_values
from tilewright.database.store import Store
from tilewright.frontends.models import Shapes
from tilewright.frontends.sources import WorkloadSource
from tilewright.ir.allowance import Allowance
from tilewright.ir.errors import Error, quote
from tilewright.ir.files import write_file
from tilewright.ir.workload import Workload

if TYPE_CHECKING:
    import optuna
    import pandas as pd


class Database:
    """A tuning database, or an export of one. It holds no connection, so it always shows what is stored now."""

    def __init__(self, path: PathLike | None = None) -> None:
        self.path = database_path(path)
        kind_of(self.path)

    def best(
        self,
        sources: WorkloadSource | Iterable[WorkloadSource] | None = None,
        *,
        shapes: Shapes | None = None,
        inputs: object = None,
        operator: str | None = None,
        target: str | None = None,
        threads: int | None = None,
        cache: str | None = None,
        objective: str | None = None,
        max_workspace: int | str | None = None,
        since: str | date | None = None,
        until: str | date | None = None,
    ) -> pd.DataFrame:
        """The winners. Each argument narrows them only if it is given."""
        where = make_filter(
            sources,
            shapes,
            inputs,
            operator=operator,
            target=target,
            threads=threads,
            cache=cache,
            objective=objective,
            max_workspace=max_workspace,
            since=since,
            until=until,
        )
        with Store.for_reading(self.path) as store:
            return _frame(queries.best(store, where, is_stale), queries.BEST_COLUMNS)

    def trials(
        self,
        sources: WorkloadSource | Iterable[WorkloadSource] | None = None,
        *,
        status: str | None = None,
        **filters: Any,
    ) -> pd.DataFrame:
        """Every trial, oldest first. It takes the filters of `best`, and a `status`."""
        where = make_filter(sources, status=status, **filters)
        with Store.for_reading(self.path) as store:
            return _frame(queries.log(store, where), queries.LOG_COLUMNS)

    def plans(self, *, target: str | None = None, threads: int | None = None) -> pd.DataFrame:
        """The plans that were found for whole models, with their speeds and distances."""
        with Store.for_reading(self.path) as store:
            return _frame(plans.listed(store, queries.Filter(target=target, threads=threads)), plans.PLAN_COLUMNS)

    def study(
        self,
        workload: WorkloadSource,
        *,
        target: str | None = None,
        threads: int | None = None,
        cache: str | None = None,
        shapes: Shapes | None = None,
        inputs: object = None,
    ) -> optuna.Study:
        """One key's trials as an optuna study in memory. The knobs are its parameters, and seconds its values.

        `target`, `threads` and `cache` are only needed if several keys of the workload have trials.
        """
        from tilewright.tuner.stored_studies import study_of

        workloads = list(map(str, read_sources(workload, shapes, inputs).counts))
        if len(workloads) != 1:
            raise Error(f"a study is of one workload, but {quote(workload)} has {len(workloads)}; give one spec")
        with Store.for_reading(self.path) as store:
            logs = _logs(store, queries.Filter(workloads=workloads, target=target, threads=threads, cache=cache))
            if len(logs) == 1:
                return study_of(logs[0])
            stored = logs or _logs(store, queries.Filter(workloads=workloads))
        if not stored:
            raise Error(f"{self.path} has no trials of {workloads[0]}; tune it first")
        keys = "; ".join("target={target!r}, threads={threads}, cache={cache!r}".format_map(log[0]) for log in stored)
        raise Error(f"{self.path} has trials of {workloads[0]} for these settings, so give one of them: {keys}")

    def export_studies(
        self, path: PathLike, sources: WorkloadSource | Iterable[WorkloadSource] | None = None, **filters: Any
    ) -> int:
        """Write each key's study to a storage that optuna-dashboard opens, and count them. It takes `best`'s filters.

        The file is SQLite, or a journal if its name ends in `.log`. A journal is much quicker to write.
        """
        from tilewright.tuner.stored_studies import open_storage, study_of

        with Store.for_reading(self.path) as store:
            logs = _logs(store, make_filter(sources, **filters))
        if not logs:
            raise Error(f"{self.path} has none of the trials asked for; run `tilewright tune` first")
        storage = open_storage(Path(path).expanduser())
        for log in logs:
            study_of(log, storage)
        return len(logs)

    def export(
        self, path: PathLike, sources: WorkloadSource | Iterable[WorkloadSource] | None = None, **filters: Any
    ) -> int:
        """Write the winners and findings as sorted JSON Lines, and count them. It takes the filters of `best`."""
        with Store.for_reading(self.path) as store:
            lines = queries.export_lines(store, make_filter(sources, **filters))
        write_file(output_path(path, may_be_export=True), "".join(lines).encode())
        return len(lines)

    def merge(self, *others: PathLike) -> dict[str, int]:
        """Add all that other databases or exports hold, or nothing if one is unreadable. Counts the new records."""
        with ExitStack() as stack:
            stores = [stack.enter_context(Store.for_reading(database_path(other))) for other in others]
            return stack.enter_context(Store.for_writing(self.path)).merge(stores)

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"tilewright.Database({str(self.path)!r})"


def make_filter(
    sources: WorkloadSource | Iterable[WorkloadSource] | None,
    shapes: Shapes | None = None,
    inputs: object = None,
    **filters: Any,
) -> queries.Filter:
    if sources is None:
        return queries.Filter(**filters)
    return filter_for(read_sources(sources, shapes, inputs).counts, **filters)


def filter_for(workloads: Collection[Workload], **filters: Any) -> queries.Filter:
    """A workload also stands for itself as tuned with `fast` or `blas`."""
    allowances = [Allowance(fast, blas) for fast in (False, True) for blas in (False, True)]
    allowed = (allowance.workload(workload) for workload in workloads for allowance in allowances)
    return queries.Filter(workloads=list(map(str, dict.fromkeys(allowed))), **filters)


def _logs(store: Store, where: queries.Filter) -> list[list[Record]]:
    """The trials of each key, oldest first."""
    by_key: dict[KeyValues, list[Record]] = {}
    for trial in queries.log(store, where):
        by_key.setdefault(key_values(trial), []).append(trial)
    return list(by_key.values())


def _frame(rows: Iterable[Record], columns: Sequence[str]) -> pd.DataFrame:
    import pandas as pd

    frame = pd.DataFrame.from_records((tuple(row.values()) for row in rows), columns=list(columns))
    frame["created"] = pd.to_datetime(frame["created"], utc=True, format="ISO8601", errors="coerce")
    return frame.astype({name: float for name in ("seconds", "ratio") if name in columns})


def read_store(db: PathLike | None) -> Store:
    """A named database must exist, since a missing one is most likely a typing mistake. The default need not."""
    return Store.for_reading(database_path(db), missing_ok=db is None)
