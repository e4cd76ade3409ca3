"""Finding the plan that a search of the whole model stored."""

from tilewright.database.plans import by_case, fastest_within
from tilewright.database.records import Record
from tilewright.database.store import Store
from tilewright.database.tables import PLANS
from tilewright.ir.errors import Error
from tilewright.ir.sizes import as_range

from .plan import Form, LayerChoice, Plan, forms_of
from .plannable import Plannable

UNDER_A_BUDGET = "--tolerance"
"""Among a case's flags. It has no value, since one front serves every tolerance."""


def circumstances(model: Plannable, request: str) -> Record:
    """The columns of a case that are known without reading the model's weights. `request` is the first of its flags."""
    setting, allowance = model.setting, model.allowance
    flags = [request, "--fast" * allowance.fast, "--blas" * allowance.blas, *setting.goal.flags]
    shapes = ("x".join(map(_spell, map(as_range, each.shape))) for each in model.given.inputs.values())
    return {
        "target": setting.target.name,
        "threads": setting.threads,
        "shapes": " ".join(shapes),
        "flags": " ".join(filter(None, flags)),
    }


def faster_arrangement(store: Store, model: Plannable, request: str, source: str) -> Record | None:
    """The best plan from a search over exact choices, if that found one."""
    plans = store.findings(PLANS, **circumstances(model, request), source=source)
    return fastest_within([plan for plan in plans if plan["model"] == model.digest])


def plans_under_a_budget(store: Store, model: Plannable) -> list[Record]:
    """The plans of this case. If it has none, those for other shapes or threads, since these hardly change errors."""
    wanted = circumstances(model, UNDER_A_BUDGET)
    found = by_case(store.findings(PLANS, model=model.digest, target=wanted["target"], flags=wanted["flags"]))
    return max(found, key=lambda plans: [plans[0][x] == wanted[x] for x in ("shapes", "threads")], default=[])


def is_borrowed(row: Record, model: Plannable) -> bool:
    wanted = circumstances(model, "")
    return any(row[name] != wanted[name] for name in ("shapes", "threads"))


def read_plan(row: Record, model: Plannable) -> Plan:
    """A plan for other shapes or threads gives only its forms and algorithms."""
    try:
        plan = {part.name: LayerChoice.parse(row["layers"][part.name]) for part in model.network.parts}
        if any((form := plan[x.name].form) is not Form.GIVEN and form not in forms_of(x) for x in model.network.parts):
            raise ValueError("a layer cannot take its form")
    except (ValueError, KeyError, AttributeError):
        raise Error("a stored plan of this model is damaged; tune it again into a new database") from None
    if is_borrowed(row, model):
        return {name: LayerChoice(each.form, each.fast) for name, each in plan.items()}
    return plan


def _spell(size: int | range) -> str:
    return f"{size[0]}..{size[-1]}" if isinstance(size, range) else str(size)
