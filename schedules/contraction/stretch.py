"""A contraction whose extents are only known at run time, under a schedule that was chosen for some values of them.

The tile, the loop order and the packing stay as they are. Each call works out its own blocks, thread grid and pace of
prefetching, and reaches an edge with lower tiles or with masks.
"""

from dataclasses import replace
from functools import partial

from tilewright.ir.contracting import Contracting
from tilewright.ir.sizes import is_fixed
from tilewright.targets.target import CpuTarget

from ..ranges.menu import Switch, widest_range
from .grids import Grids
from .legality import check_knobs, check_plan, require_for
from .plan import Plan
from .product import Product, product_of
from .schedule import Schedule

_MANY_ROWS = 480
"""Enough rows to fill the caches. Most heights of a tile divide it, so no edge sways the choice among them."""


def stretched_plan(workload: Contracting, schedule: Schedule, target: CpuTarget, threads: int) -> Plan:
    contraction = workload.contraction()
    product = product_of(contraction, check_knobs(contraction.types, schedule, target))
    plan = Plan(product, stretched_schedule(product, schedule), target)
    plan.grids = Grids(product, schedule, threads)
    check_plan(plan)
    check_edges(plan)
    return plan


def stretched_schedule(product: Product, schedule: Schedule) -> Schedule:
    """Leave out the thread grid, and pack by blocks, so that the scratch does not grow with the call."""
    packings = {
        f"pack_{access.name}": "block"
        for access in (product.a, product.b)
        if getattr(schedule, f"pack_{access.name}") == "once" and not access.constant
    }
    return replace(schedule, threads_batch=1, threads_m=1, threads_n=1, threads_k=1, **packings)  # type: ignore[arg-type]


def check_edges(plan: Plan) -> None:
    """Where vectors run along an axis of unknown extent, its edge is masked. Only a plain outer product can do that."""
    require, product, axis = partial(require_for, plan.target), plan.product, plan.vector_axis
    if plan.instruction.on_tiles:
        require(is_fixed(product.extents["k"], product.extents["n"]), "tile registers need a fixed n and k")
    if not is_fixed(product.extents[axis]):
        require(plan.step == 1, f"{plan.schedule.microkernel} needs a fixed {axis}")
        require(product.is_dense(product.out, axis), f"a transposed result needs a fixed {axis}")


def contraction_switch(workload: Contracting) -> Switch:
    """Switch by the rows if they vary. A single row gets a kernel of its own, with a wider tile."""
    contraction = workload.contraction()
    rows = contraction.extent("m")
    if symbol := next((each for each in workload.symbols if each.size == rows), None):
        return Switch(symbol, (1, _MANY_ROWS))
    return widest_range(workload)
