"""The installed frameworks as peers. They are called from Python, and are not charged for an idle call."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module, util
from typing import Any

from tilewright.ir.attention import Attention
from tilewright.ir.dtypes import UINT8, Array
from tilewright.ir.errors import Error
from tilewright.ir.reference import reference
from tilewright.ir.samples import sample_inputs
from tilewright.ir.workload import Fused
from tilewright.measure.timing import timed
from tilewright.schedules.key import Key

from .contestant import Contestant, is_near

TORCH, ONNX_RUNTIME, OPENVINO = ".torch_peer", ".ort_peer", ".openvino_peer"
_PACKAGES = {TORCH: ("torch",), ONNX_RUNTIME: ("onnx", "onnxruntime"), OPENVINO: ("openvino",)}
"""What the module of each peer imports."""


@dataclass(frozen=True)
class Variant:
    """One way to compute a workload."""

    run: Callable[[], Any]
    read: Callable[[Any], Array]
    """From what `run` gave to the result in the workload's layout. It is not timed."""


@dataclass(frozen=True)
class WholeRun:
    """A whole model that is ready to run."""

    run: Callable[[], object]
    """On the inputs that were bound ahead. This is what is timed."""
    compute: Callable[[Mapping[str, Array]], Sequence[Array]]
    remark: str = ""
    """It follows the peer's name, if that has several ways to run the model."""


def installed_frameworks(modules: Iterable[str]) -> list[Any]:
    return [import_module(name, __package__) for name in modules if all(map(util.find_spec, _PACKAGES[name]))]


def framework_contestants(key: Key, modules: Iterable[str], note: Callable[[str], None]) -> Iterator[Contestant]:
    """A framework keeps its own weights, which cannot be made cold. So a cold key gets no contestants."""
    workload, threads = key.workload, key.setting.threads
    is_named_operator = isinstance(workload, Fused) and not workload.formula
    is_named_operator |= isinstance(workload, Attention) and not workload.past
    if key.setting.cache == "cold" or not is_named_operator or not (peers := installed_frameworks(modules)):
        return
    inputs = sample_inputs(workload)
    expected = reference(workload, inputs)
    rounded_to = workload.inputs[0].dtype  # A framework's results have the type of its inputs.
    for peer in peers:
        for variant in peer.variants(workload, inputs, threads):
            if is_near(variant.read(variant.run()), expected, rounded_to):
                yield Contestant(peer.NAME, peer.VERSION, timed(variant.run, peer.idle(threads)))
            elif rounded_to == UINT8:  # Without VNNI, its products of unsigned and signed bytes saturate by design.
                note(f"{peer.NAME} {peer.VERSION} gives a wrong result, and is left out")
            else:
                raise Error(f"{peer.NAME} {peer.VERSION} gives a wrong result")
