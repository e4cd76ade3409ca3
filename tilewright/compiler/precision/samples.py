"""Reading a user's samples, and checking that they fit a model."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from tilewright.ir.dtypes import Array
from tilewright.ir.errors import Error, OperandError
from tilewright.ir.graph import Graph

from ..binding import Binding, operands_at
from ..operands import match_arguments, name_arguments, shape_of

_MODEL = "the model"


class SampleError(OperandError):
    """Samples cannot be used."""


@dataclass(frozen=True)
class Sample:
    """The arguments of one call of a model."""

    label: str
    arrays: Sequence[Any]
    named: Mapping[str, Any]

    @property
    def example(self) -> object:
        """In the form that `inputs=` takes."""
        return dict(self.named) or tuple(self.arrays)

    def inputs_of(self, graph: Graph) -> dict[str, Array]:
        operands = [tensor.operand(name) for name, tensor in graph.inputs.items()]
        try:
            given = name_arguments(_MODEL, list(graph.inputs), self.arrays, self.named)
            sizes = Binding(_MODEL, operands).values([shape_of(name, given[name]) for name in graph.inputs])
            inputs = match_arguments(_MODEL, operands_at(operands, sizes), (), given)
            for operand in operands:
                if operand.dtype.is_real and np.isnan(inputs[operand.name]).any():
                    raise OperandError(f"{operand.name} holds NaN; give inputs like those that the model will get")
        except Error as error:
            raise self.refusal(error) from None
        return inputs

    def refusal(self, error: Error) -> SampleError:
        remedy = "; if the samples differ in size, give that size a range in shapes" * ("must have shape" in str(error))
        return SampleError(f"{self.label} does not fit: {error}{remedy}")


def digest_of(samples: Iterable[Sample], graph: Graph) -> str:
    """It raises a `SampleError` for the first sample that does not fit the graph."""
    digest = xxhash.xxh3_64()
    for sample in samples:
        for array in sample.inputs_of(graph).values():
            digest.update(str(array.shape).encode() + array.tobytes())
    return digest.hexdigest()


def read_samples(given: object) -> tuple[Sample, ...]:
    """Each is a mapping by input name, a tuple of inputs, an only input, or the path of an `.npz` file."""
    if given is None:
        return ()
    if isinstance(given, str | os.PathLike | Mapping):
        given = [given]
    # Iterating over an array would silently take its first axis for the samples.
    if not isinstance(given, Iterable) or hasattr(given, "__array__"):
        raise OperandError(f"samples must be a list, as in [{{'x': x0}}, {{'x': x1}}], not {type(given).__name__}")
    listed = [each for entry in given for each in _expanded(entry)]
    if not listed:
        raise OperandError("there are no samples; give at least one, or a folder that holds .npz files")
    return tuple(_sample(number, each) for number, each in enumerate(listed))


def _expanded(given: object) -> Sequence[object]:
    """A folder stands for the `.npz` files in it."""
    if isinstance(given, str | os.PathLike) and (folder := Path(given).expanduser()).is_dir():
        return sorted(folder.glob("*.npz"))
    return [given]


def _sample(number: int, given: object) -> Sample:
    if isinstance(given, str | os.PathLike):
        return Sample(f"the sample {given}", (), _read_npz(Path(given).expanduser()))
    label = f"sample {number}"
    if isinstance(given, Mapping):
        return Sample(label, (), dict(given))
    return Sample(label, tuple(given) if isinstance(given, tuple | list) else (given,), {})


def _read_npz(path: Path) -> dict[str, Array]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            return dict(arrays)
    except Exception as error:  # Those of zipfile, zlib and NumPy's header parser share no narrower class.
        cause = getattr(error, "strerror", None) or f"it is not an .npz file of numbers ({str(error)[:200]})"
        raise OperandError(
            f"cannot read the sample {path}: {cause}; write each with numpy.savez(path, **inputs)"
        ) from None
