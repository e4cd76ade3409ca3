"""The serving library for a database: for `run`, or as a file to preload or link where there is no Python."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tilewright.codegen.support import by_preference
from tilewright.compiler.export import write_beside
from tilewright.compiler.lookup import Choice
from tilewright.compiler.packages import write_packages
from tilewright.database.store import Store
from tilewright.frontends.tally import Tally
from tilewright.ir.errors import Error, quote
from tilewright.ir.matmul import Matmul
from tilewright.ir.routines import Gemm, Routine
from tilewright.ir.update import NUMBERS
from tilewright.ir.workload import Workload
from tilewright.targets.host import host_target
from tilewright.targets.limits import MAX_THREADS
from tilewright.targets.target import Target

from .counts import Counters
from .libraries import interposable, serving_library
from .races import compile_kernel, rows_of, stored_races
from .table import Row, counters_of, without_idle_rows


@dataclass(frozen=True)
class Deployment:
    library: Path
    notes: list[str]


def library_for_host(path: Path, threads: int | None, is_counted: bool) -> tuple[bytes, Counters, str]:
    """The library that `run` preloads, its counters, and a warning or none."""
    host = interposable(host_target())
    with Store.for_reading(path) as store:
        races = [race for race in stored_races(store, host) if race.setting.threads <= (threads or MAX_THREADS)]
    rows, stale = rows_of(races)
    rows, warning = rows if is_counted else without_idle_rows(rows), ""
    if not races:
        setting = f"{host} with threads={threads}" if threads else host
        warning = f"{path} has no races for {setting}, so every call is passed on; tune a call record first"
    elif stale:
        warning = f"{stale} kernels in {path} have changed since their races, and are not used; tune the record again"
    return serving_library([host], rows), counters_of(rows), warning


def deploy(
    tally: Tally,
    stem: Path,
    targets: Sequence[Target],
    store: Store,
    most_threads: int,
    choose: Callable[[Routine, Target], Choice],
) -> Deployment:
    """In front of a library, it serves what `run` would. With none behind it, it serves every shape of the sources."""
    name = stem.name.removesuffix(".so")
    if not re.fullmatch(r"\w[\w.+-]{0,199}", name, re.ASCII):
        raise Error(f"{quote(name)} cannot name a library; use letters, digits and . _ + -, as in out/libtuned")
    routines = _routines(tally)
    processors, shapes = by_preference(list(map(interposable, targets))), {each.bare: each for each in routines}
    scattered = {(x.bare, call.scattered) for x in routines for call in tally.recorded.get(x, ())}
    rows, notes = [], tally.notes()
    for place, target in enumerate(processors):
        races = [x for x in stored_races(store, target) if x.workload.bare in shapes]
        earned, stale = rows_of([race for race in races if race.setting.threads <= most_threads], place)
        rows += without_idle_rows(earned)
        choices = {shape: choose(workload, target) for shape, workload in shapes.items()}
        for shape, count in sorted({(shape, 0) for shape in shapes} | scattered, key=str):
            kernel = compile_kernel(choices[shape].key, choices[shape].schedule)
            rows.append(Row(shape, kernel, place, scattered=count))
        winners = {row.workload.bare for row in earned if row.kernel}
        note = f"{target}: {len(winners)} of {len(shapes)} shapes have beaten a library, and will serve its calls"
        if not races or stale > 0:
            note += "; tune a call record on that processor to race them"
        notes.append(note)
    library = write_beside(stem.with_name(name), ".so", serving_library(processors, rows))
    write_packages(library, name, is_blas=True)
    return Deployment(library, notes)


def _routines(tally: Tally) -> list[Routine]:
    routines = []
    for workload in tally.counts:
        if routine := _as_routine(workload):
            routines.append(routine)
        else:
            tally.skip_workload(workload, "workloads that are not BLAS routines")
    if not routines:
        raise Error("--emit blas needs a call record, BLAS routines or plain matmuls, and the sources have none")
    return routines


def _as_routine(workload: Workload) -> Routine | None:
    if not isinstance(workload, Matmul):
        return workload if isinstance(workload, Routine) else None
    sizes = {name: getattr(workload, name) for name in ("m", "n", "k", "batch", "ta", "tb")}
    for number in (NUMBERS["s"], NUMBERS["d"]):
        if (gemm := Gemm(**sizes, number=number)).as_matmul == workload:
            return gemm
    return None
