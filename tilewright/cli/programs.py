"""The commands that run a user's program. Its streams, its signals and its exit status are theirs."""

import contextlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .options import Db

Command = Annotated[list[str], Argument(metavar="-- PROGRAM [ARG...]", show_default=False)]


def record(
    command: Command,
    output: Annotated[Path, Option("-o", "--output", metavar="FILE", help="The call record, which tune takes.")],
) -> None:
    """Run a program, and list its BLAS calls with their counts and time."""
    _start_no_threads()
    from tilewright.blas.launch import StandIn, end_as
    from tilewright.blas.recording import record_program

    recording = record_program(StandIn(), command, output)
    with contextlib.suppress(OSError):  # A closed standard error must not change the program's status.
        if sys.stderr:
            print(recording.summary, file=sys.stderr, flush=True)
    end_as(recording.returncode)


def run(
    command: Command,
    db: Db = None,
    threads: Annotated[
        int | None, Option(metavar="N", help="The threads of the program's BLAS. [default: as it chooses]")
    ] = None,
    stats: Annotated[
        Path | None, Option(metavar="FILE", help="Write the counts of served and passed calls, as JSON.")
    ] = None,
) -> None:
    """Run a program, with tuned kernels serving its BLAS calls."""
    _start_no_threads()
    from tilewright.blas.launch import StandIn, end_as
    from tilewright.blas.serving import serve_program

    end_as(serve_program(StandIn(), command, db, threads, stats).returncode)


def run_if_plain(arguments: Sequence[str]) -> None:
    """Do `run` at once if it is spelled in the usual way. Setting up the full parser would double its time to start."""
    if arguments[:1] != ["run"] or "--" not in arguments[:-1]:
        return
    end = arguments.index("--")
    flags = dict(zip(arguments[1:end:2], arguments[2:end:2], strict=False))
    is_complete = 2 * len(flags) == end - 1
    if is_complete and flags.keys() <= {"--db", "--threads", "--stats"} and flags.get("--threads", "1").isdecimal():
        db, stats = (Path(flags[name]) if name in flags else None for name in ("--db", "--stats"))
        run(list(arguments[end + 1 :]), db, int(flags["--threads"]) if "--threads" in flags else None, stats)


def _start_no_threads() -> None:
    """NumPy's would take signals that are meant for the program. The program does not see this variable."""
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
