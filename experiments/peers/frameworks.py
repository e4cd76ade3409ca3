"""The installed frameworks as peers, for the workloads that no BLAS computes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module, util
from typing import Any

import numpy as np

from tilewright.ir.dtypes import Array
from tilewright.ir.errors import Error
from tilewright.ir.loops import Loops
from tilewright.ir.reference import reference, sample_inputs
from tilewright.ir.workload import Fused
from tilewright.measure.timing import timed
from tilewright.schedules.key import Key

_PEERS = {".torch_peer": ("torch",), ".ort_peer": ("onnx", "onnxruntime")}


@dataclass(frozen=True)
class Variant:
    """One way to compute a workload."""

    run: Callable[[], Any]
    read: Callable[[Any], Array]
    """From what `run` gave to the result in the workload's layout. It is not timed."""


@dataclass(frozen=True)
class Contestant:
    name: str
    version: str
    run: Callable[[int], float]


def installed_frameworks(only: str | None = None) -> list[Any]:
    names = (name for name, needs in _PEERS.items() if only in (None, name) and all(map(util.find_spec, needs)))
    return [import_module(name, __package__) for name in names]


def framework_contestants(key: Key, only: str | None = None) -> Iterator[Contestant]:
    """A framework keeps its own weights, which cannot be made cold. So a cold key gets none."""
    workload = key.workload
    if key.setting.cache == "cold" or isinstance(workload, Loops) or (isinstance(workload, Fused) and workload.formula):
        return
    inputs = sample_inputs(workload)
    expected = reference(workload, inputs)
    # This only guards against a wrong set-up. They round their results to the inputs' type, and we do not.
    allowed = max(1e-4, 8 * workload.inputs[0].dtype.epsilon) * np.abs(expected).max()
    for peer in installed_frameworks(only):
        for variant in peer.variants(workload, inputs, key.setting.threads):
            if not (np.abs(variant.read(variant.run()) - expected) <= allowed).all():
                raise Error(f"{peer.NAME} {peer.VERSION} gives a wrong result")
            yield Contestant(peer.NAME, peer.VERSION, timed(variant.run, peer.idle(key.setting.threads)))
