"""`tilewright.record` and `tilewright.run`."""

from collections.abc import Sequence

from tilewright.blas.launch import Launcher
from tilewright.blas.recording import Recording, record_program
from tilewright.blas.serving import Serving, serve_program
from tilewright.database.files import PathLike


def record(command: Sequence[PathLike], output: PathLike) -> Recording:
    """Run a program, and list its BLAS calls in a file that `tune` takes.

    The result has the program's `returncode`, its `calls`, its `seconds` and `blas_seconds`, and a `summary` to print.

    Args:
        command: The program and its arguments. It shares this process's streams and environment.
        output: The call record to write.
    """
    return record_program(Launcher(), command, output)


def run(
    command: Sequence[PathLike],
    *,
    db: PathLike | None = None,
    threads: int | None = None,
    stats: PathLike | None = None,
) -> Serving:
    """Run a program, with tuned kernels serving the BLAS calls at which they beat its own library.

    The result has the program's `returncode`, and its `stats` if they were asked for.

    Args:
        command: The program and its arguments. It shares this process's streams and environment.
        db: A database or an export. By default `TILEWRIGHT_DB`, or a file in the user's data folder.
        threads: The number of threads that the program's BLAS is told to use. By default it chooses as usual.
        stats: A file to write the counts of served and passed calls to, as JSON.
    """
    return serve_program(Launcher(), command, db, threads, stats)
