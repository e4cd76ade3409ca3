"""Measures what surrounds the kernels: the Python call, a large database, a large log and start-up."""

import json
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from contextlib import closing
from pathlib import Path

import numpy as np

import tilewright as tw
from tilewright.compiler.lookup import look_up
from tilewright.database.store import Store
from tilewright.ir.spec import parse_spec
from tilewright.schedules.key import Key, Setting

COMMAND = str(Path(sys.executable).with_name("tilewright"))
SPEC = "matmul:16x16x16"


def command_seconds(*arguments: object, repeats: int = 5) -> float:
    def run() -> None:
        subprocess.run([COMMAND, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)

    return statistics.median(timeit.repeat(run, number=1, repeat=repeats))


def python_call(db: Path) -> None:
    kernel = tw.compile(SPEC, db=db, threads=1)
    a, b, out = (np.ones((16, 16), np.float32) for _ in range(3))
    calls = (lambda: kernel(a, b, out=out), lambda: np.matmul(a, b, out=out))
    ours, numpy = np.median([[timeit.timeit(call, number=10_000) * 100 for call in calls] for _ in range(21)], 0)
    print(f"a checked 16x16x16 call: {ours:.2f} us; np.matmul: {numpy:.2f} us")


def large_database(db: Path) -> None:
    """Copies one workload's 32 real trials, and its promotions, to 1,000 workloads of 1,000 trials."""
    numbers = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 1000)"
    with closing(sqlite3.connect(db)) as connection, connection:
        connection.execute(
            f"""{numbers} INSERT INTO keys (workload, target, threads, cache)
            SELECT 'matmul:16x16x16:batch=' || (i + 1), target, threads, cache FROM n, keys"""
        )
        for table, source in (
            ("trials", "n JOIN trials AS t ON t.rowid = i % 32 + 1"),
            ("promotions", "promotions AS t"),
        ):
            names = [row[1] for row in connection.execute(f"PRAGMA table_info({table})")][2:]
            connection.execute(
                f"""{numbers} INSERT INTO {table} SELECT hex(randomblob(10)), keys.key, t.{", t.".join(names)}
                FROM {source} CROSS JOIN keys WHERE keys.key > 1"""
            )
        (count,) = connection.execute("SELECT count(*) FROM trials").fetchone()
    key = Key(parse_spec(f"{SPEC}:batch=500"), Setting.resolve(threads=1))

    def open_and_look_up() -> None:
        with Store.for_reading(db) as store:
            assert look_up(store, key).origin == "tuned"

    seconds = statistics.median(timeit.repeat(open_and_look_up, number=1, repeat=51))
    print(f"{count:,} trials in {db.stat().st_size / 1e6:.0f} MB: a look-up {seconds * 1e3:.1f} ms, ", end="")
    print(f"`tilewright best` {command_seconds('best', '--db', db):.2f} s")


def large_log(path: Path) -> None:
    line = "MKL_VERBOSE SGEMM(T,N,{},48,96,0x7ffc850ea120,0x55ea7d26aec0,96,0x55ea7d265000,96,0x0,0x0,160) 38us\n"
    chunk = "".join(line.format(size) for size in range(1, 101)) * 100
    # A process of its own reports the peak memory of the command alone.
    probe = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024)"
    )
    for nbytes in (10**7, 10**9):
        with path.open("w") as file:
            file.writelines([chunk] * (nbytes // len(chunk) + 1))
        start = time.perf_counter()
        peak = json.loads(subprocess.check_output([sys.executable, "-c", probe, COMMAND, "tasks", path]))
        print(f"a log of {nbytes / 1e6:.0f} MB: {time.perf_counter() - start:.1f} s, {peak} MiB at most")


def main() -> None:
    print(f"`tilewright --help`: {command_seconds('--help'):.2f} s")
    with tempfile.TemporaryDirectory() as folder:
        db = Path(folder, "tuning.db")
        tw.tune(SPEC, db=db, threads=1, trials=32, quiet=True)
        python_call(db)
        large_database(db)
        large_log(Path(folder, "mkl.log"))


if __name__ == "__main__":
    main()
