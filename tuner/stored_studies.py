"""Stored trials as optuna studies, for optuna's own plots, importances and dashboard."""

import sqlite3
from collections.abc import Sequence
from contextlib import closing, suppress
from datetime import datetime
from pathlib import Path

import optuna
from optuna.storages import BaseStorage, JournalStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend
from optuna.trial import FrozenTrial, TrialState

from tilewright.database.records import Record
from tilewright.database.schema import KEY_COLUMNS
from tilewright.ir.errors import Error

from .parameters import Domains, domains_of, point_of
from .search import quietly

_ATTRIBUTES = ("status", "detail", "ratio", "strategy", "workspace_bytes", "machine", "id")
_JOURNAL_SUFFIXES = (".log", ".journal")


def study_of(log: Sequence[Record], storage: BaseStorage | None = None) -> optuna.Study:
    """`log` has the trials of one key, oldest first. A study of the same name in `storage` is replaced."""
    name = "{workload} on {target}, threads={threads}, cache={cache}".format_map(log[0])
    domains = domains_of(map(_knobs, log))
    with quietly():
        if storage:
            with suppress(KeyError):
                optuna.delete_study(study_name=name, storage=storage)
        study = optuna.create_study(study_name=name, storage=storage, direction="minimize")
        study.set_metric_names(["seconds"])
        for column in KEY_COLUMNS:
            study.set_user_attr(column, log[0][column])
        study.add_trials(_trial(row, domains) for row in log)
    return study


def open_storage(path: Path) -> BaseStorage:
    """A journal file if it is named like one, and otherwise an SQLite file. Other studies in it are kept."""
    is_journal = path.suffix in _JOURNAL_SUFFIXES
    if path.exists() and not (path.is_file() and (not path.stat().st_size or _holds_studies(path, is_journal))):
        raise Error(f"{path} exists and is not a storage of optuna's; write to another file")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.open("ab").close()
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None
    if is_journal:
        return JournalStorage(JournalFileBackend(str(path)))

    def connect() -> sqlite3.Connection:
        # optuna commits each trial, and waiting for the disk would take most of the time. The file can be made again.
        connection = sqlite3.connect(path)
        connection.execute("PRAGMA synchronous = OFF")
        connection.execute("PRAGMA journal_mode = MEMORY")
        return connection

    return RDBStorage("sqlite:///studies", engine_kwargs={"creator": connect})


def _holds_studies(path: Path, is_journal: bool) -> bool:
    if is_journal:
        with path.open("rb") as file:
            return file.read(10) == b'{"op_code"'
    with suppress(sqlite3.Error), closing(sqlite3.connect(path)) as connection:
        connection.execute("SELECT study_name FROM studies LIMIT 1")
        return True
    return False


def _knobs(row: Record) -> Record:
    """Someone may have edited a schedule into something else."""
    return row["schedule"] if isinstance(row["schedule"], dict) else {}


def _trial(row: Record, domains: Domains) -> FrozenTrial:
    point = point_of(_knobs(row), domains)
    is_timed = row["status"] == "ok" and isinstance(row["seconds"], float)
    trial = optuna.trial.create_trial(
        state=TrialState.COMPLETE if is_timed else TrialState.FAIL,
        value=row["seconds"] if is_timed else None,
        params=point,
        distributions={name: domains[name] for name in point},
        user_attrs={name: row[name] for name in _ATTRIBUTES},
    )
    with suppress(ValueError):  # optuna's times are local, with no zone.
        trial.datetime_complete = datetime.fromisoformat(row["created"]).astimezone().replace(tzinfo=None)
        trial.datetime_start = trial.datetime_complete
    return trial
