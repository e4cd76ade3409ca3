"""A range that is served by calling one kernel of a fixed size again and again."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilewright.ir.operand import Operand
from tilewright.ir.sizes import Dim
from tilewright.ir.workload import Workload
from tilewright.targets.target import CpuTarget

from ..knobs import Knobs
from ..menu import CpuPlan
from ..storage import Packing, Storage


@dataclass(frozen=True)
class RepeatedPlan:
    """Each operand of `whole` is either that of `unit`, or `count` of those one after another."""

    whole: Workload
    unit: Workload
    count: Dim
    inner: CpuPlan

    @property
    def schedule(self) -> Knobs:
        return self.inner.schedule

    @property
    def target(self) -> CpuTarget:
        return self.inner.target

    @property
    def storage(self) -> Storage:
        """The unit lays out the workspace itself."""
        return Storage([])

    @property
    def workspace_bytes(self) -> int:
        return self.inner.workspace_bytes

    @property
    def strides(self) -> list[int]:
        """The bytes by which each operand moves from one call to the next."""
        return [0 if x == y else y.nbytes for x, y in zip(self.whole.operands, self.unit.operands, strict=True)]

    def packings(self, operands: Sequence[Operand]) -> Mapping[str, Packing]:
        return self.inner.packings(self.unit.operands)
