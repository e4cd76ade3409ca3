"""How a campaign searches: with a built-in strategy, an optuna sampler, or a cost model of the user's.

It imports optuna only when it must, since that takes a second and mistakes should be reported first.
"""

from __future__ import annotations

import copy
import inspect
import random
from collections.abc import Callable, Mapping
from dataclasses import replace
from threading import Lock, RLock
from typing import TYPE_CHECKING, Any

from tilewright.frontends.kernels import from_file
from tilewright.ir.arguments import one_of
from tilewright.ir.errors import Error, quote
from tilewright.schedules.key import Key
from tilewright.schedules.knobs import Knobs
from tilewright.schedules.space import Space

if TYPE_CHECKING:
    from .experience import Experience
    from .guide import Guide
    from .search import Search

STRATEGIES = ("guided", "tpe", "random")


class Strategy:
    def __init__(self, name: str = "guided", sampler: object = None, cost_model: object = None, seed: int = 0) -> None:
        """The arguments are those of `tilewright.tune`."""
        self.name = one_of("strategy", name, STRATEGIES)
        """As it is stored with each trial."""
        if [name != "guided", sampler is not None, cost_model is not None].count(True) > 1:
            raise Error("strategy, sampler and cost_model each say how to search; give only one of them")
        self._cost_model = None if cost_model is None else _checked_cost_model(cost_model)
        self._sampler = None if sampler is None else _checked_sampler(sampler, seed)
        self._unused_sampler = _copy_of(self._sampler)
        self._searches: dict[Key, Search] = {}
        if self._sampler is not None:
            self.name = type(self._sampler).__name__
        elif self._cost_model is not None:
            self.name = "own cost model"

    def guide(self, key: Key, space: Space, experience: Experience, seed: int, times: Mapping[Knobs, float]) -> Guide:
        from tilewright.costmodel.model import on_one_thread
        from tilewright.costmodel.own import OwnModel

        from .guide import Guide

        with on_one_thread():
            advice = experience.advise(key, space)
            if self._cost_model is not None:
                advice = replace(advice, model=OwnModel(self._cost_model, key, space, times))
            return Guide(key, space, advice, random.Random(seed))

    def search(
        self,
        key: Key,
        space: Space,
        experience: Experience,
        seed: int,
        times: Mapping[Knobs, float],
        was_tried: Callable[[Knobs], bool],
    ) -> Search:
        """The search for one turn. A sampler of the user's may have a state, so its study lasts from turn to turn."""
        from .search import Search

        if self._sampler is None:
            is_guided = self.name not in ("tpe", "random")
            how = self.guide(key, space, experience, seed, times) if is_guided else self.name
            return Search(space, how, seed, times, was_tried)
        if key in self._searches:
            self._searches[key].resume(times, was_tried)
        else:
            # A sampler serves one study. The first workload gets the user's own, and each other one a copy.
            sampler = _copy_of(self._unused_sampler) if self._searches else self._sampler
            self._searches[key] = Search(space, sampler, seed, times, was_tried)
        return self._searches[key]


def _checked_sampler(given: object, seed: int) -> Any:
    import optuna

    from .search import quietly

    sampler = given
    if isinstance(given, str) and ".py:" in given:
        sampler = from_file(given)
    elif isinstance(given, str):
        classes = {name.removesuffix("Sampler").lower(): name for name in optuna.samplers.__all__ if "Sampler" in name}
        names = tuple(sorted(classes.keys() - {"base", "basega", "grid", "partialfixed"}))
        with quietly():
            kind = getattr(optuna.samplers, classes[one_of("sampler", given.lower().removesuffix("sampler"), names)])
            sampler = kind(seed=seed % 2**32)
    if not isinstance(sampler, optuna.samplers.BaseSampler):
        raise Error(f"sampler must be an optuna sampler, such as optuna.samplers.TPESampler(), not {quote(given)}")
    return sampler


def _checked_cost_model(given: object) -> Any:
    model = from_file(given) if isinstance(given, str) and ".py:" in given else given
    if not callable(model) or inspect.isclass(model):
        raise Error(
            f"cost_model must be a function of (workload, schedules, features), or FILE.py:NAME, not {quote(given)}"
        )
    return model


def _copy_of(sampler: Any) -> Any:
    """The copy gets new locks. A sampler that still cannot be copied, as when it holds a file, is shared."""
    parts = getattr(sampler, "__dict__", {}).values()
    locks = {id(part): make() for part in parts for make in (Lock, RLock) if type(part) is type(make())}
    try:
        return copy.deepcopy(sampler, locks)
    except (TypeError, copy.Error):
        return sampler
