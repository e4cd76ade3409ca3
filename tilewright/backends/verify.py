"""Checking a candidate against the float64 reference, on buffers that expose the usual faults."""

import numpy as np

from tilewright.ir.dtypes import Array
from tilewright.ir.evaluate import Estimate
from tilewright.ir.reference import agrees, expectation
from tilewright.ir.samples import sample_inputs
from tilewright.ir.workload import Workload

from .protocols import Artifact, Buffer, Device, Executable

GUARD_BYTES = 4096
POISON = 0xFF
"""In every floating-point type, these bytes are a NaN, which spoils any result that it reaches."""


class Verifier:
    """Inputs end at a fence, so reading past one faults. Outputs lie between guards, and start as poison."""

    def __init__(self, workload: Workload, device: Device) -> None:
        self.workload, self.device = workload, device
        self.inputs = sample_inputs(workload)
        # A device whose arithmetic rounds differently states its own error bound.
        self._expected: Estimate = getattr(device, "expectation", expectation)(workload, self.inputs)
        self._placed: dict[tuple[str, object], tuple[Array, Buffer]] = {}

    def check(self, artifact: Artifact, executable: Executable | None = None) -> str | None:
        """Run a kernel once, and say what is wrong with it, if anything. An `executable` runs in place of its code."""
        inputs = {name: self._input(artifact, name) for name in self.inputs}
        written = {"out": self.workload.output.nbytes, "workspace": artifact.workspace_bytes}
        outputs = {name: self._guarded(_poison(nbytes + GUARD_BYTES)) for name, nbytes in written.items()}
        buffers = [buffer for _, buffer in inputs.values()] + list(outputs.values())
        executable = executable or self.device.load(artifact)
        executable([*(buffer.address + GUARD_BYTES for buffer in buffers), *artifact.sizes])

        for name, buffer in outputs.items():
            if not _is_poison(buffer.read(0, GUARD_BYTES)) or not _is_poison(buffer.read(GUARD_BYTES + written[name])):
                return f"wrote out of bounds, next to {name}"
        for name, (data, buffer) in inputs.items():
            now = buffer.read()
            if not _is_poison(now[:GUARD_BYTES]) or not np.array_equal(now[GUARD_BYTES:], data):
                self._placed.clear()
                return f"wrote out of bounds, into its input {name}"
        return self._compare(outputs["out"].read(GUARD_BYTES, written["out"]))

    def _compare(self, result_bytes: Array) -> str | None:
        result = result_bytes.view(self.workload.output.dtype.numpy).reshape(self.workload.output.shape)
        right = agrees(result, self._expected)
        if right.all():
            return None
        first = tuple(map(int, np.unravel_index(right.argmin(), right.shape)))
        return (
            f"{right.size - np.count_nonzero(right)} of {right.size} results differ from the reference; "
            f"at {first}, {float(result[first]):.9g} should be {float(self._expected.value[first]):.9g}"
        )

    def _input(self, artifact: Artifact, name: str) -> tuple[Array, Buffer]:
        """An input and its buffer. The last one of each name is kept, since most candidates share it."""
        identity = name, artifact.packings.get(name)
        if identity not in self._placed:
            self._placed = {key: value for key, value in self._placed.items() if key[0] != name}
            data = artifact.prepare(name, self.inputs[name]).reshape(-1).view(np.uint8)
            self._placed[identity] = data, self._guarded(data)
        return self._placed[identity]

    def _guarded(self, data: Array) -> Buffer:
        buffer = self.device.allocate(GUARD_BYTES + data.nbytes, fenced=True)
        buffer.write(_poison(GUARD_BYTES))
        buffer.write(data, GUARD_BYTES)
        return buffer


def _poison(nbytes: int) -> Array:
    return np.full(nbytes, POISON, np.uint8)


def _is_poison(data: Array) -> bool:
    return bool((data == POISON).all())
