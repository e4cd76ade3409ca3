"""Static scales: measuring them on samples, and keeping them in the database."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from tilewright.database.store import Store
from tilewright.database.tables import SCALES
from tilewright.frontends.ops.elementwise import convert
from tilewright.ir.dtypes import F32, Array
from tilewright.ir.errors import Error
from tilewright.ir.expr import nodes
from tilewright.ir.graph import Graph, Node, Tensor
from tilewright.ir.loops import Loops

from .codings import Coding, Observed, choose_coding
from .layers import Layer, Network
from .plan import Form, forms_of
from .running import run_exactly
from .samples import Sample, SampleError

_LEAST_BATCHES = 8
"""Fewer samples are each cut into several batches of rows."""


@dataclass(frozen=True, eq=False)
class Calibration:
    source: str
    """The digest of the samples."""
    samples: int
    ranges: Mapping[str, Any]
    """Each tensor's coding as JSON, by a name that does not depend on the sizes of the inputs."""

    @staticmethod
    def stored(store: Store, digest: str, source: str | None = None) -> "Calibration | None":
        """That from these samples, or else the model's latest."""
        rows = store.findings(SCALES, model=digest, **({} if source is None else {"source": source}))
        return Calibration(rows[-1]["source"], rows[-1]["samples"], rows[-1]["ranges"]) if rows else None

    def store(self, store: Store, digest: str) -> None:
        known = Calibration.stored(store, digest)
        if not known or (known.source, known.ranges) != (self.source, self.ranges):
            store.put(SCALES, model=digest, source=self.source, samples=self.samples, ranges=dict(self.ranges))

    def codings(self, network: Network) -> dict[Tensor, Coding]:
        try:
            return {x: Coding.from_json(self.ranges[name], x.shape[1]) for x, name in _coded_tensors(network).items()}
        except (ValueError, KeyError, TypeError, OverflowError):
            raise Error("the stored scales of this model are damaged; tune it again with samples") from None


def calibrate(network: Network, samples: Sequence[Sample], source: str = "") -> Calibration:
    """Run the model as it is given on each sample, and choose a coding for every tensor that a layer reads."""
    names, graph = _coded_tensors(network), network.graph
    seen = {tensor: Observed() for tensor in names}
    watching = Graph(graph.inputs, {name: convert(tensor, F32) for tensor, name in names.items()}, graph.checks)
    batches = -(-_LEAST_BATCHES // len(samples))
    for sample, results in zip(samples, run_exactly(watching, samples) if names else (), strict=False):
        for tensor, values in zip(names, results, strict=True):
            with np.errstate(all="ignore"):
                for rows in np.array_split(values, min(batches, max(len(values), 1))):
                    seen[tensor].add(rows)
            if not np.isfinite(seen[tensor].moments).all():
                raise SampleError(f"{sample.label} gives infinite values or NaN in {names[tensor]}; leave it out")
    readers: dict[Tensor, list[Layer]] = {tensor: [] for tensor in names}
    for layer in _static_layers(network):
        readers[layer.data].append(layer)
    ranges = {name: choose_coding(seen[tensor], readers[tensor]).to_json() for tensor, name in names.items()}
    return Calibration(source, len(samples), ranges)


def _static_layers(network: Network) -> list[Layer]:
    return [layer for layer in network.layers.values() if Form.INT8_STATIC in forms_of(layer)]


def _coded_tensors(network: Network) -> dict[Tensor, str]:
    """The tensors that may become codes, each named after its first reader."""
    names: dict[Tensor, str] = {}
    for layer in _static_layers(network):
        names.setdefault(layer.data, f"{layer.name}.data")
        for number, residual in enumerate(layer.residuals if layer.is_convolution else ()):
            if residual.node in network.layers:
                names.setdefault(residual, f"{layer.name}.residual{number}")
    return names


def model_digest(given: Graph, network: Network) -> str:
    """It tells apart models that compute different things, but not one model's graphs for inputs of different sizes.

    `given` is the graph as it was read, in which no constant has yet been cut to the size of an input.
    """
    constants = (node.value for node in given.nodes if node.value is not None and node.dtype.is_real)
    parts = sorted({_hash(each) for each in constants if each.size > 1})
    parts += sorted({step for node in given.steps for step in _float_steps(node)})
    for layer in network.layers.values():
        weights = layer.node.inputs[1].value
        parts.append(f"{layer.name} {layer.workload.epilogue!r} {weights is not None and _hash(weights)}")
    return xxhash.xxh3_128_hexdigest("\n".join(parts).encode())


def _hash(values: Array) -> str:
    return xxhash.xxh3_128_hexdigest(values.view(np.uint8).data)


def _float_steps(node: Node) -> Iterator[str]:
    """The numbers that a nest computes with. Those that follow a reduction are left out, since a mean's is a size."""
    sources = [each.workload for each in (node, *node.inputs)]
    if isinstance(node.workload, Loops) and not any(isinstance(x, Loops) and x.nest.value.reduces for x in sources):
        for each in nodes(node.workload.nest.value):
            if each.dtype.is_real and each.op not in ("load", "pad", "cast"):
                yield f"{each.op} {each.detail}"
