"""The `tilewright` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import io
import os
import signal
import sys
from collections.abc import Callable
from types import FrameType
from typing import Annotated

import typer

from tilewright import __version__
from tilewright.ir.errors import Error

from . import benching, deploying, programs, querying, reporting, serving, tuning
from .repeats import SingleValuedCommand

app = typer.Typer(
    help="Tune tensor kernels for your exact shapes, store the winners, and compile from them.",
    epilog="Start with: tilewright tune matmul:128x768x768, then: tilewright bench matmul:128x768x768",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
db = typer.Typer(
    help="Export and merge tuning databases, or write them for optuna-dashboard.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

_EXAMPLES: dict[Callable[..., None], str] = {
    tuning.tasks: "tasks model.onnx --shape input_ids=1x128",
    tuning.tune: "tune matmul:128x768x768 shapes.csv --time 8h --db tuning.db",
    programs.record: "record -o calls.jsonl -- python fit.py",
    programs.run: "run --db tuning.db --stats stats.json -- python fit.py",
    querying.best: "best --threads 2 --format json --db tuning.db",
    querying.log: "log matmul:128x768x768 --status crash --db tuning.db",
    benching.bench: "bench suite:paper --plot paper.png --db tuning.db",
    querying.model: "model --plot model.png --db tuning.db",
    reporting.report: "report -o report.html --db tuning.db",
    reporting.plans: "plans --db tuning.db",
    reporting.compare: "compare yesterday.jsonl tuning.db --threshold 0.05",
    deploying.compile_source: "compile model.onnx -o out/net --strict --db tuning.db",
    deploying.profile: "profile model.onnx --db tuning.db",
    deploying.targets: "targets --format json",
    serving.scheduler: "scheduler tcp://127.0.0.1:8786",
    serving.worker: "worker tcp://127.0.0.1:8786 --target cuda-sm_90",
    querying.export: "db export -o winners.jsonl --db tuning.db",
    querying.studies: "db studies -o studies.db --db tuning.db",
    querying.merge: "db merge laptop.db server.jsonl --db team.db",
}
"""Each command, with a use of it. That also gives its name."""

for command, example in _EXAMPLES.items():
    group, name = (db if example.startswith("db ") else app), example.removeprefix("db ").split()[0]
    # What follows the name of a program belongs to that program, even with no -- before it.
    settings = {"allow_interspersed_args": " -- " not in example}
    epilog = f"\b\nExample:\n  tilewright {example}"
    group.command(name, cls=SingleValuedCommand, epilog=epilog, context_settings=settings)(command)
app.add_typer(db, name="db")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"tilewright {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_show_version)] = False,
) -> None:
    pass


class _Stopped(BaseException):
    """A signal asked the command to end. It unwinds like any exception, so workers and files are closed."""


def _stop(number: int, _: FrameType | None) -> None:
    for each in (signal.SIGINT, signal.SIGTERM):
        signal.signal(each, signal.SIG_IGN)
    raise _Stopped(number)


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        # A program that we start must inherit an ignored signal, as a background job of a script does.
        if signal.getsignal(number) != signal.SIG_IGN or sys.argv[1:2] not in (["record"], ["run"]):
            signal.signal(number, _stop)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For users' names, in a locale that cannot spell them.
    try:
        try:
            programs.run_if_plain(sys.argv[1:])
            app(prog_name="tilewright")
        finally:
            sys.stdout.flush()
    except OSError as error:
        if not isinstance(error, BrokenPipeError):
            print(f"error: {error}", file=sys.stderr, flush=True)
        os._exit(2)  # A normal exit would try to flush standard output again.
    except Error as error:
        from .output import note

        note(f"error: {error}")
        sys.exit(2)
    except MemoryError:
        print("error: out of memory; split the workload into smaller ones", file=sys.stderr)
        sys.exit(2)
    except _Stopped as stopped:
        resumes = "; finished trials are stored, and the same command resumes" if "tune" in sys.argv[1:2] else ""
        print(f"stopped{resumes}", file=sys.stderr)
        sys.exit(128 + stopped.args[0])
