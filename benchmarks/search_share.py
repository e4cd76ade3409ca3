"""Measures the share of a campaign's time that the cost model and the sampler take, with a large database too."""

import math
import shutil
import sqlite3
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import tilewright as tw
from tilewright.tuner.search import Search
from tilewright.tuner.task import Task

SPECS = ["matmul:128x768x704", "matmul:32x768x704", "matmul:197x197x80"]
"""The database must not hold these, or their budgets would be spent already."""
STORED = 100_000
spent = 0.0


def counted(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any, **options: Any) -> Any:
        global spent
        start = time.perf_counter()
        result = method(*arguments, **options)
        spent += time.perf_counter() - start
        return result

    return call


def multiply(db: Path) -> int:
    """Copy each key's real trials to the same workload with other thread counts, until there are enough."""
    with closing(sqlite3.connect(db)) as connection, connection:
        ((count,),) = connection.execute("SELECT count(*) FROM trials")
        columns = ", ".join(row[1] for row in connection.execute("PRAGMA table_info(trials)").fetchall()[2:])
        for more in range(1, math.ceil(STORED / count)):
            connection.execute(
                "INSERT INTO keys SELECT key + ?, workload, target, threads + ?, cache FROM keys WHERE key < 1e5",
                (more * 10**5, 2 * more),
            )
            connection.execute(
                f"INSERT INTO trials SELECT hex(randomblob(10)), key + ?, {columns} FROM trials WHERE key < 1e5",
                (more * 10**5,),
            )
        return int(connection.execute("SELECT count(*) FROM trials").fetchone()[0])


def main(seed: Path) -> None:
    """`seed` is any database of real trials."""
    global spent
    Task.search, Search.propose, Search.observe = map(counted, (Task.search, Search.propose, Search.observe))
    with tempfile.TemporaryDirectory() as folder:
        large = Path(shutil.copy(seed, folder))
        for db, stored in ((large, multiply(large)), (Path(folder, "empty"), 0)):
            for trials in (24, 128):
                spent, start = 0.0, time.perf_counter()
                copy = Path(folder, f"{stored}-{trials}.db")
                tw.tune(SPECS, db=shutil.copy(db, copy) if stored else copy, trials=trials, threads=1, quiet=True)
                seconds = time.perf_counter() - start
                print(f"{stored:,} stored trials, {trials} more a shape: {spent / seconds:.1%} of {seconds:.0f} s")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
