"""Running a program with the server in it.

Every run pays for this start. So the library for a database is cached whole, and this module imports neither NumPy
nor the compiler unless it has to build one.
"""

import json
import re
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tilewright.compiler.cache import cached
from tilewright.database.files import PathLike, database_path
from tilewright.ir.arguments import whole_number
from tilewright.ir.files import write_file
from tilewright.targets.limits import MAX_THREADS

from .counts import COUNTS_VARIABLE, Counters
from .launch import THREAD_VARIABLES, Launcher, command_words, preloadable, source_digest, writable_path


@dataclass(frozen=True)
class Serving:
    returncode: int
    """Negative if a signal ended the program."""
    stats: dict[str, Any] | None
    """What the stats file holds, if one was asked for."""


def serve_program(
    launcher: Launcher, command: Sequence[PathLike], db: PathLike | None, threads: int | None, stats: PathLike | None
) -> Serving:
    words, stats_path = command_words(command), None if stats is None else writable_path(stats)
    environment = launcher.environment()
    if threads is not None:
        threads = whole_number("threads", threads, 1, MAX_THREADS)
        environment |= dict.fromkeys(THREAD_VARIABLES, str(threads))
    code, counters, warning = _prepared(database_path(db), threads, is_counted=stats_path is not None)
    if warning and sys.stderr:  # With none, `print` would write to the program's standard output.
        print(f"warning: {warning}", file=sys.stderr, flush=True)
    with preloadable(code) as preload:
        environment = preload.added_to(environment)
        if stats_path is None:
            if preload.outlives_us:
                preload.scratch.rmdir()  # We may never come back to it.
            return Serving(launcher.run(words, environment, is_last_step=preload.outlives_us), None)
        counts_path = preload.shared_file(counters.nbytes)
        status = launcher.run(words, environment | {COUNTS_VARIABLE: str(counts_path)})
        statistics = counters.statistics(counts_path.read_bytes())
    write_file(stats_path, (json.dumps(statistics, indent=2) + "\n").encode())
    return Serving(status, statistics)


def _prepared(path: Path, threads: int | None, is_counted: bool) -> tuple[bytes, Counters, str]:
    """The library, its counters, and a warning or none. In the cache, a line of JSON comes before the library."""

    def make() -> bytes:
        from .deployment import library_for_host

        code, counters, warning = library_for_host(path, threads, is_counted)
        return json.dumps([asdict(counters), warning]).encode() + b"\n" + code

    try:
        file = path.stat()
        version = (file.st_dev, file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns)
        identity = f"serving {path!r} {version} {threads} {is_counted} {_processor()} {source_digest()}"
    except OSError:
        identity = ""
    description, _, code = (cached(identity, make) if identity else make()).partition(b"\n")
    counters, warning = json.loads(description)
    return code, Counters(**counters), warning


def _processor() -> list[str]:
    """What tells this machine's target from others that share the cache."""
    with Path("/proc/cpuinfo").open() as file:
        first = "".join(iter(lambda: file.readline().lstrip("\n"), ""))
    return re.findall(r"^(?:model|cpu family|flags|Features|CPU part)\s*:.*", first, re.MULTILINE)
