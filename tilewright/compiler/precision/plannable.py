"""A model under one setting, and the graph that any plan gives it."""

from dataclasses import dataclass
from functools import cached_property

from tilewright.ir.allowance import Allowance
from tilewright.ir.graph import Graph
from tilewright.schedules.key import Setting

from ..pipeline import FINISHING, FUSING, optimise
from .arranging import mark, restructure
from .calibration import Calibration, model_digest
from .layers import Network
from .lowering import lower
from .plan import Form, LayerChoice, Plan


@dataclass(frozen=True, eq=False)
class Plannable:
    given: Graph
    """As its front end read it."""
    setting: Setting
    allowance: Allowance

    @cached_property
    def fused(self) -> Graph:
        return optimise(self.given, FUSING)

    @cached_property
    def network(self) -> Network:
        return Network(self.fused)

    @cached_property
    def digest(self) -> str:
        return model_digest(self.given, self.network)

    @property
    def as_given(self) -> Plan:
        return {part.name: LayerChoice() for part in self.network.parts}

    def lowered(self, plan: Plan | None, calibration: Calibration | None) -> Graph | None:
        """The graph with each layer in its form, before any pass has run on that. None if no form changes."""
        forms = {choice.form for choice in (plan or {}).values()}
        if not plan or forms == {Form.GIVEN}:
            return None
        codings = calibration.codings(self.network) if calibration and Form.INT8_STATIC in forms else {}
        return lower(self.network, plan, codings)

    def graph(self, plan: Plan | None = None, calibration: Calibration | None = None) -> Graph:
        """The finished graph. With no plan, each layer is as it is given."""
        if not plan:
            return self.allowance.graph(optimise(self.fused, FINISHING))
        lowered = self.lowered(plan, calibration)
        arranged = restructure(self.network, optimise(lowered, FUSING) if lowered else self.fused, plan)
        return self.allowance.graph(mark(self.network, optimise(arranged, FINISHING), plan))
