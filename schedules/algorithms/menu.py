"""The menu of a workload that allows other algorithms. Each has a contraction's menu for the knobs that follow."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, ClassVar

from tilewright.ir.contraction import Contraction
from tilewright.ir.conv2d import Conv2d
from tilewright.ir.errors import ScheduleError
from tilewright.ir.matmul import Matmul
from tilewright.ir.workload import Workload
from tilewright.targets.limits import MAX_THREADS
from tilewright.targets.target import CpuTarget

from ..contraction.menu import HINTS, ContractionMenu
from ..contraction.plan import Plan
from ..contraction.schedule import Schedule
from ..knobs import Knobs
from ..menu import Chosen, Wish
from ..ranges.menu import Switch
from ..ranges.repeated import RepeatedPlan
from ..space import Space
from .plans import (
    BLAS,
    DIRECT,
    AlgorithmSchedule,
    LibraryPlan,
    Strassen,
    Transformed,
    TransformedPlan,
    Winograd,
    direct_cycles,
)

_OWN = ("algorithm", "bands")
_WINOGRAD_TILES = {"winograd2": 2, "winograd3": 3, "winograd4": 4}
"""For each of Winograd's algorithms, the side of its tiles of results."""
_LEAST_BAND = 10
"""The fewest tiles in a band. With fewer, the weights would be read more often than they are used."""
_BANDS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128, 256, 1024)
"""The numbers of bands on offer, for each thread."""
_BARRIER_COST = 1.1
"""The factor by which threads slow down when they share each step, and so must wait for one another after it."""


def algorithms_for(workload: Workload) -> list[str]:
    algorithms = [DIRECT]
    if isinstance(workload, Conv2d) and workload.suits_winograd:
        algorithms += list(_WINOGRAD_TILES)
    if isinstance(workload, Matmul):
        algorithms += [f"strassen{levels}" for levels in workload.strassen_levels]
        if workload.blas and not workload.symbols:
            algorithms.append(BLAS)
    return algorithms


def has_other_algorithms(workload: Workload) -> bool:
    return len(algorithms_for(workload)) > 1


def image_by_image(workload: Conv2d, schedule: AlgorithmSchedule, target: CpuTarget, threads: int) -> RepeatedPlan:
    """Winograd's transforms are made for one size, so a batch that each call counts takes one image at a time."""
    unit = replace(workload, images=1)
    return RepeatedPlan(workload, unit, workload.images, AlgorithmMenu(unit, target, threads).plan(schedule))


def one_image(workload: Conv2d) -> Switch:
    return Switch(workload.symbols[0], (1,))


class AlgorithmMenu:
    family: ClassVar[type[Knobs]] = AlgorithmSchedule
    name = Schedule.__name__
    """It shares the cost model of plain contractions."""
    hints = HINTS

    def __init__(self, workload: Workload, target: CpuTarget, threads: int) -> None:
        self._workload = workload
        self._target = target
        self._threads = threads
        self._algorithms = algorithms_for(workload)
        self._direct = workload.lower()
        self._transformed = cache(self._make_transformed)
        self._menu = cache(self._make_menu)
        self._knobs = cache(lambda *variant: self._menu(*variant).knobs)
        self.kinds = len(self._algorithms)

    @property
    def knobs(self) -> dict[str, Callable[[Chosen], Sequence[Any]]]:
        # The contraction's knobs mean nothing to the library, so there each has only its default to offer.
        fixed = cache(lambda: self._menu(BLAS, 0).chosen(Space(self._menu(BLAS, 0)).default))

        def of_its_menu(knob: str, chosen: Chosen) -> Sequence[Any]:
            if chosen["algorithm"] == BLAS:
                return [fixed()[knob]]
            return self._knobs(chosen["algorithm"], chosen["bands"])[knob](chosen)

        inner = {knob: partial(of_its_menu, knob) for knob in self._knobs(DIRECT, 0)}
        return {"algorithm": lambda _: self._algorithms, "bands": lambda x: self._bands(x["algorithm"]), **inner}

    def schedule(self, chosen: Chosen) -> AlgorithmSchedule:
        algorithm, bands = (chosen[name] for name in _OWN)
        inner = self._menu(algorithm, bands).schedule({k: v for k, v in chosen.items() if k not in _OWN})
        outer = self._threads if algorithm == BLAS else max(1, min(bands, self._threads))
        return AlgorithmSchedule(**inner.knobs(), algorithm=algorithm, bands=bands, threads_outer=outer)

    def chosen(self, schedule: Knobs) -> dict[str, Any]:
        own = {"algorithm": getattr(schedule, "algorithm", DIRECT), "bands": getattr(schedule, "bands", 0)}
        return self._menu(DIRECT, 0).chosen(schedule) | own

    def plan(self, schedule: AlgorithmSchedule) -> Plan | TransformedPlan | LibraryPlan:
        algorithm, bands, outer = schedule.algorithm, schedule.bands, schedule.threads_outer
        if algorithm not in self._algorithms:
            raise ScheduleError(f"{self._workload} does not allow this algorithm")
        if bands and not (algorithm in _WINOGRAD_TILES and 0 < bands <= max(_BANDS) * MAX_THREADS):
            raise ScheduleError("it cannot have so many bands")
        has_outer_threads = bands > 0 or algorithm == BLAS
        unused_threads = schedule.inner.threads if has_outer_threads else outer
        if not 1 <= outer <= MAX_THREADS or unused_threads != 1:
            raise ScheduleError("threads share either the bands or the product")
        if algorithm == DIRECT:
            return self._menu(DIRECT, 0).plan(schedule.inner)
        if algorithm == BLAS:
            assert isinstance(self._workload, Matmul)
            return LibraryPlan(self._workload, schedule, self._target, self._menu(BLAS, 0).plan(schedule.inner))
        transformed = self._transformed(algorithm, bands)
        return TransformedPlan(transformed, schedule, self._target, self._gain(algorithm, bands))

    def starting_points(self) -> Iterator[Wish]:
        """Yield each algorithm's best starting point, in the order of their estimated gains, and then the rest."""
        variants = [(each, max(self._bands(each), key=partial(self._gain, each))) for each in self._algorithms]
        starts = []
        for algorithm, bands in sorted(variants, key=lambda variant: -self._gain(*variant)):
            wishes = self._menu(algorithm, bands).starting_points()
            starts.append([{**wish, "algorithm": algorithm, "bands": bands} for wish in wishes])
        yield from (each[0] for each in starts)
        yield from (wish for each in starts for wish in each[1:])

    def economies(self, chosen: Chosen) -> Iterator[Wish]:
        direct = self._menu(DIRECT, 0)
        if chosen["algorithm"] != DIRECT:
            chosen = self.chosen(Space(direct).default)
            yield chosen
        yield from direct.economies(chosen)

    def _gain(self, algorithm: str, bands: int) -> float:
        """Estimate how many times faster an algorithm is than the direct one."""
        if algorithm in (DIRECT, BLAS):
            return 1.0
        barriers = _BARRIER_COST if self._threads > 1 and not bands else 1.0
        cycles = self._transformed(algorithm, bands).cycles(self._target)
        return direct_cycles(self._direct, self._target) / cycles / barriers

    def _bands(self, algorithm: str) -> list[int]:
        if algorithm not in _WINOGRAD_TILES:
            return [0]
        whole = self._transformed(algorithm, 0)
        assert isinstance(whole, Winograd)
        counts = (each * self._threads for each in _BANDS)
        return [0, *(count for count in counts if 1 < count <= whole.tiles // _LEAST_BAND)]

    def _make_transformed(self, algorithm: str, bands: int) -> Transformed:
        if isinstance(self._workload, Conv2d):
            return Winograd(self._workload, _WINOGRAD_TILES[algorithm], bands)
        assert isinstance(self._workload, Matmul)
        return Strassen(self._workload, int(algorithm.removeprefix("strassen")))

    def _make_menu(self, algorithm: str, bands: int) -> ContractionMenu:
        contraction: Contraction = (
            self._direct if algorithm in (DIRECT, BLAS) else self._transformed(algorithm, bands).contraction
        )
        return ContractionMenu(contraction, self._target, 1 if bands or algorithm == BLAS else self._threads)
