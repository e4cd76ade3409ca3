"""All that a model needs in order to be called and explained, apart from its code and its weights.

It is plain data, so a compiled model can let go of its graph, and a saved model can hold it as JSON.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.ir.dtypes import STORED_DTYPES
from tilewright.ir.operand import Operand


@dataclass(frozen=True)
class KernelDescription:
    workload: str
    cache: str
    origin: str
    """`tuned`, `borrowed`, `predicted` or `default`."""
    explanation: str
    schedule: str
    knobs: Mapping[str, Any]
    flops: int
    result_bytes: int
    workspace_bytes: int


@dataclass(frozen=True)
class Description:
    machine: str
    """The target and the threads, as users read them."""
    inputs: Sequence[Operand]
    outputs: Sequence[Operand]
    checks: Sequence[str]
    """The message of each check that the model makes on its inputs' values."""
    kernels: Sequence[KernelDescription]
    steps: Sequence[int]
    """The number of the kernel that each step calls."""
    workspace_bytes: int
    live_bytes: int
    """The most bytes that intermediate results take at one time."""
    constant_bytes: int
    notes: Sequence[str] = ()
    """Further lines for `explain`."""

    @property
    def flops(self) -> int:
        return sum(self.kernels[number].flops for number in self.steps)

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {
            "inputs": list(map(_operand_to_json, self.inputs)),
            "outputs": list(map(_operand_to_json, self.outputs)),
            "kernels": list(map(vars, self.kernels)),
        }

    @staticmethod
    def from_json(fields: Mapping[str, Any]) -> "Description":
        parts: dict[str, Any] = {
            "inputs": list(map(_operand_from_json, fields["inputs"])),
            "outputs": list(map(_operand_from_json, fields["outputs"])),
            "kernels": [KernelDescription(**each) for each in fields["kernels"]],
        }
        return Description(**{**fields, **parts})


def _operand_to_json(operand: Operand) -> dict[str, Any]:
    return {"name": operand.name, "type": operand.dtype.name, "shape": operand.shape}


def _operand_from_json(fields: Mapping[str, Any]) -> Operand:
    return Operand(fields["name"], tuple(fields["shape"]), STORED_DTYPES[fields["type"]])
