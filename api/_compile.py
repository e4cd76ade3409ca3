"""`tilewright.compile`."""

import os
from collections.abc import Mapping

from .backends.registry import backend_for
from .compiler.kernel import Kernel
from .compiler.lookup import Choice, look_up, record_miss, refuse_miss
from .compiler.operands import checked_constants
from .database.files import PathLike, database_path, output_path
from .database.store import Store
from .frontends.sources import Source, read_sources
from .ir.errors import SpecError, quote
from .schedules.key import Key, Setting
from .targets.host import host_target
from .targets.limits import require_memory


def compile(
    source: Source,
    *,
    constants: Mapping[str, object] | None = None,
    db: PathLike | None = None,
    target: str | None = None,
    threads: int | None = None,
    cache: str | None = None,
    objective: str | None = None,
    max_workspace: int | str | None = None,
    strict: bool = False,
    record_misses: PathLike | None = None,
) -> Kernel:
    """Compile a workload with its schedule from the tuning database. This never starts tuning.

    Args:
        source: A spec, such as `matmul:128x768x768:const:bias:relu`.
        constants: For a `const` workload, its weights `b` and its `bias`. They are copied.
        db: A database or an export. By default `TILEWRIGHT_DB`, or a file in the user's data folder.
        target: The processor, by default `host`. A kernel for another machine can be exported but not called.
        threads: By default, the cores that this process may use.
        cache: `hot` (the default) or `cold`, as it was tuned.
        objective: `latency` (the default), or `memory` for the least workspace.
        max_workspace: A cap on the workspace, in bytes or as in `"64K"`. No schedule over it is used.
        strict: Raise an error unless the database has the exact winner.
        record_misses: A shape list to append the workload to if it misses. By default `TILEWRIGHT_RECORD_MISSES`.
    """
    choice = choose(
        source, Setting.resolve(target, threads, cache, objective, max_workspace), db, strict, record_misses
    )
    return build(choice, {} if constants is None else constants)


def choose(source: Source, setting: Setting, db: PathLike | None, strict: bool, misses: PathLike | None) -> Choice:
    workloads = list(read_sources(source).counts)
    if len(workloads) != 1:
        raise SpecError(f"compile takes one workload, but {quote(source)} has {len(workloads)}; give one spec")
    key = Key(backend_for(setting.target).accept(workloads[0]), setting)
    with Store.for_reading(database_path(db), missing_ok=True) as store:
        choice = look_up(store, key)
    if misses := misses or os.environ.get("TILEWRIGHT_RECORD_MISSES"):
        record_miss(choice, output_path(misses))
    if strict:
        refuse_miss(choice)
    return choice


def build(choice: Choice, constants: Mapping[str, object]) -> Kernel:
    workload = choice.key.workload
    if host_target().can_run(choice.key.setting.target):
        require_memory(workload.nbytes, f"running {workload}")
    return Kernel(choice, checked_constants(workload, constants))
