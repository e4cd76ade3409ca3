"""A user's own kernel on a CPU: its choices as a menu, and where each program keeps its arrays."""

from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache

from tilewright.ir.blocks import BlockProgram, Dot, leaves
from tilewright.ir.contraction import SUM, Contraction
from tilewright.ir.custom import Custom
from tilewright.ir.expr import Expr, axis, symbol
from tilewright.ir.indexing import Affine, load, offset
from tilewright.ir.operand import Operand
from tilewright.targets.target import CACHE_LINE, CpuTarget

from .choices import ChoiceMenu, Choices
from .contraction.menu import ContractionMenu
from .contraction.plan import Plan
from .layout import round_up
from .space import Space
from .storage import Packing, Storage

_FLOPS_PER_THREAD = 1 << 18


class BlockMenu(ChoiceMenu):
    """The choices that the kernel's author declared, and one more: whether to run on one thread or on all."""

    def __init__(self, kernel: Custom, target: CpuTarget, threads: int) -> None:
        self._kernel = kernel
        self._target = target
        definition = kernel.definition
        # The first count is the default, so a large kernel lists the threaded one first.
        is_large = kernel.flops >= threads * _FLOPS_PER_THREAD
        counts = sorted({1, threads}, reverse=is_large)
        super().__init__(f"{kernel.name}@{kernel.digest}", {**definition.choices, "threads": counts}, definition.admits)

    def plan(self, schedule: Choices) -> "BlockPlan":
        return BlockPlan(self._kernel, schedule, self._target, super().plan(schedule).features())


class BlockPlan:
    """A plan that lowers the kernel lazily, because ranking a schedule needs only its features."""

    def __init__(self, kernel: Custom, schedule: Choices, target: CpuTarget, features: dict[str, float]) -> None:
        self.schedule = schedule
        self.target = target
        self._kernel = kernel
        self._features = features

    def features(self) -> dict[str, float]:
        return self._features

    @cached_property
    def program(self) -> BlockProgram:
        return self._kernel.definition.program(self.schedule.knobs())

    @cached_property
    def offsets(self) -> dict[Operand | None, int]:
        """Where each of the program's arrays begins in one thread's scratch.

        The key None gives the start of the space after them, which the matrix products use in turn.
        """
        offsets: dict[Operand | None, int] = {}
        end = 0
        for home in dict.fromkeys(self.program.homes.values()):
            offsets[home] = end
            end += round_up(home.nbytes, CACHE_LINE)
        offsets[None] = end
        return offsets

    @cached_property
    def thread_bytes(self) -> int:
        products = (self.product(each) for each, _ in leaves(self.program.body) if isinstance(each, Dot))
        shared_bytes = max((product.scratch.nbytes for product in products), default=0)
        return self.offsets[None] + round_up(shared_bytes, CACHE_LINE)

    @cached_property
    def storage(self) -> Storage:
        return Storage([], self.schedule.threads * self.thread_bytes)

    @property
    def workspace_bytes(self) -> int:
        return self.storage.workspace_bytes

    def packings(self, operands: Sequence[Operand]) -> Mapping[str, Packing]:
        return {}

    def product(self, dot: Dot) -> Plan:
        """Plan a `dot` as a contraction with the default schedule.

        Its operands are rebased to begin at offset 0, so one plan serves wherever in their arrays the blocks lie.
        """
        axes = {old: axis(name, old.extent) for name, old in zip("mnk", dot.axes, strict=True)}

        def from_its_start(name: str, element: Expr) -> Expr:
            form = Affine(tuple((axes[atom], step) for atom, step in offset(element).terms if atom in axes))
            return load(Operand(name, (form.bounds[1] + 1,), element.dtype), form.expr)

        a, b, out = map(from_its_start, ("a", "b", "out"), (dot.a, dot.b, dot.target))
        m, n, k = ((each,) for each in axes.values())
        sums = symbol(SUM, dot.target.dtype)
        contraction = Contraction((axis("batch", 1),), m, n, k, a, b, out, sums, (), dot.accumulates)
        return _default_plan(contraction, self.target.without_scalable)


@lru_cache(maxsize=256)
def _default_plan(contraction: Contraction, target: CpuTarget) -> Plan:
    space = Space(ContractionMenu(contraction, target, 1))
    plan = space.plan(space.default)
    assert isinstance(plan, Plan)
    return plan
