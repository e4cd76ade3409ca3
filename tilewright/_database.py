"""`tilewright.Database`."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack
from datetime import date
from typing import TYPE_CHECKING, Any

from tilewright.compiler.staleness import is_stale
from tilewright.compiler.tasks import read_sources
from tilewright.database import queries
from tilewright.database.files import PathLike, database_path, kind_of, output_path
from tilewright.database.records import Record
from tilewright.database.store import Store
from tilewright.frontends.models import Shapes
from tilewright.frontends.sources import WorkloadSource
from tilewright.ir.allowance import Allowance
from tilewright.ir.text import write_file
from tilewright.ir.workload import Workload

if TYPE_CHECKING:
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


def _frame(rows: Iterable[Record], columns: Sequence[str]) -> pd.DataFrame:
    import pandas as pd

    frame = pd.DataFrame.from_records((tuple(row.values()) for row in rows), columns=list(columns))
    frame["created"] = pd.to_datetime(frame["created"], utc=True, format="ISO8601", errors="coerce")
    return frame.astype({"seconds": float, "ratio": float})


def read_store(db: PathLike | None) -> Store:
    """A named database must exist, since a missing one is most likely a typing mistake. The default need not."""
    return Store.for_reading(database_path(db), missing_ok=db is None)
