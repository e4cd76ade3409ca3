"""The prior: measurements that ship with the package, and the networks fitted to them. Both are plain data."""

import contextlib
import io
import json
import lzma
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, fields, replace
from functools import cache
from pathlib import Path
from typing import Any, Self

import numpy as np

from tilewright.backends.registry import backend_for, space_for
from tilewright.ir.errors import ScheduleError
from tilewright.ir.files import write_file
from tilewright.ir.spec import parse_spec
from tilewright.schedules.key import Key, Setting
from tilewright.schedules.knobs import Knobs
from tilewright.targets.lookup import resolve_target
from tilewright.targets.target import Caches

from .lessons import Course, Lesson, by_family
from .network import Network

FOLDER = Path(__file__).parent / "prior_data"
_MEASUREMENTS = "measurements.jsonl.xz"
_NETWORKS = "networks.npz"


@dataclass(frozen=True)
class Survey:
    """One key's trials on one processor, fastest first.

    A trial is a row of values for `knobs`, followed by its time as a multiple of the fastest.
    """

    key: Key
    processor: str
    """The target of the machine that measured, which may be newer than the key's."""
    knobs: Sequence[str]
    trials: Sequence[Sequence[Any]]

    @classmethod
    def of(cls, key: Key, processor: str, times: Mapping[Knobs, float]) -> Self:
        ranked = sorted(times, key=times.__getitem__)
        trials = [[*each.knobs().values(), round(times[each] / times[ranked[0]], 4)] for each in ranked]
        return cls(key, processor, list(ranked[0].knobs()), trials)

    @classmethod
    def parse(cls, line: str) -> Self:
        row = json.loads(line)
        target = replace(resolve_target(row["target"]), caches=Caches(*row["caches"]))
        workload = backend_for(target).accept(parse_spec(row["workload"]))
        key = Key(workload, Setting(target, row["threads"], row["cache"]))
        return cls(key, row["processor"], row["knobs"], row["trials"])

    def line(self) -> str:
        setting = self.key.setting
        row = {"workload": str(self.key.workload), "target": setting.target.name, "processor": self.processor}
        more = {"caches": astuple(setting.target.caches), "threads": setting.threads, "cache": setting.cache}
        return json.dumps(row | more | {"knobs": self.knobs, "trials": self.trials}, separators=(",", ":"))

    def legal(self) -> Self:
        """Return this survey without the trials that the generator no longer accepts."""
        space = space_for(self.key)
        trials = []
        for row in self.trials:
            with contextlib.suppress(ScheduleError):
                space.read(dict(zip(self.knobs, row, strict=False)))
                trials.append(row)
        return replace(self, trials=trials)

    def times(self, count: int | None = None) -> dict[Knobs, float]:
        family = space_for(self.key).menu.family
        return {family.from_knobs(dict(zip(self.knobs, row, strict=False))): row[-1] for row in self.trials[:count]}


@dataclass(frozen=True)
class Prior:
    surveys: Sequence[Survey]
    networks: Mapping[str, Network]
    """One for each family of schedules."""

    @classmethod
    def fit(cls, surveys: Sequence[Survey]) -> Self:
        families = by_family([Lesson.of(survey.key, survey.times()) for survey in surveys])
        return cls(surveys, {family: Network.fit(Course.of(lessons)) for family, lessons in families.items()})

    @classmethod
    def load(cls, folder: Path) -> Self:
        lines = lzma.decompress((folder / _MEASUREMENTS).read_bytes()).decode().splitlines()
        with np.load(folder / _NETWORKS, allow_pickle=False) as arrays:
            networks = {
                family: Network(*(arrays[f"{family}.{field.name}"] for field in fields(Network)))
                for family in {name.partition(".")[0] for name in arrays}
            }
        return cls([Survey.parse(line) for line in lines], networks)

    def save(self, folder: Path) -> None:
        text = "".join(sorted(f"{survey.line()}\n" for survey in self.surveys))
        write_file(folder / _MEASUREMENTS, lzma.compress(text.encode()))
        arrays: dict[str, Any] = {
            f"{family}.{name}": x for family, each in self.networks.items() for name, x in vars(each).items()
        }
        np.savez_compressed(content := io.BytesIO(), **arrays)
        write_file(folder / _NETWORKS, content.getvalue())

    def has_measured(self, key: Key) -> bool:
        """Whether any survey ran on this key's processor, leaving aside added and removed features."""
        processor = key.setting.target.name.partition("+")[0]
        return any(survey.processor.partition("+")[0] == processor for survey in self.surveys)


NO_PRIOR = Prior((), {})


@cache
def shipped_prior() -> Prior:
    return Prior.load(FOLDER)
