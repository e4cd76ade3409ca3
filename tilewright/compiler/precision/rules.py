"""The rules that give each layer its form, for the precision that a user names."""

import math

import numpy as np

from tilewright.ir.conv2d import Conv2d
from tilewright.ir.dtypes import BF16, F32, INT8, DType
from tilewright.ir.matmul import Matmul
from tilewright.ir.sizes import greatest, least, typical
from tilewright.targets.target import CpuTarget, Target

from .layers import Layer, Network, Table
from .plan import GROUPED, Form, LayerChoice, Plan, forms_of

PRECISIONS = ("f32", "bf16", "int8", "int4")


_FEW_ROWS = 4
"""A product of so few rows waits for its weights, and gains nothing from faster arithmetic."""
_LEAST_SIDE = 32
"""Converting both operands on every call pays only if each element then takes part in so many products."""
_LEAST_REUSE = 96
"""Finding the range of an image and quantising it pays only if each of its values takes part in so many products."""
_WIDE_TABLES = 1 / 64
"""The smallest tables stay as they are, up to this share of all weights. Those of positions are small and delicate."""


def plan_for(network: Network, precision: str, target: Target, is_calibrated: bool) -> Plan:
    rules = _Rules(network, precision, target, is_calibrated)
    wanted: dict[Layer | Table, Form] = {layer: rules.layer_form(layer) for layer in network.layers.values()}
    wanted_of_tables: dict[Layer | Table, Form] = {
        x: wanted[x.head] if x.head and wanted[x.head] in GROUPED else rules.table_form(x)
        for x in network.tables.values()
    }
    return {
        part.name: LayerChoice(form if form is Form.GIVEN or form in forms_of(part) else Form.GIVEN)
        for part, form in (wanted_of_tables | wanted).items()
    }


class _Rules:
    def __init__(self, network: Network, precision: str, target: Target, is_calibrated: bool) -> None:
        self._precision, self._target, self._is_calibrated = precision, target, is_calibrated
        layers, tables = network.layers.values(), network.tables.values()
        vocabularies = {table.shape[0] for table in tables if table.shape[0] > table.shape[1]}
        self._is_language_model = any(x.filters in vocabularies and x is list(layers)[-1] for x in layers) or any(
            getattr(node.workload, "causal", False) for node in network.graph.steps
        )
        """A few of its channels dwarf the others, so each channel or each block needs a scale of its own."""
        weights = sum(x.weights.size for x in layers if x.weights is not None) + sum(x.node.size for x in tables)
        rising = sorted(tables, key=lambda table: table.node.size)
        totals = np.cumsum([table.node.size for table in rising])
        self._wide_tables = {x for x, total in zip(rising, totals, strict=True) if total <= _WIDE_TABLES * weights}

    def table_form(self, table: Table) -> Form:
        if self._precision == "f32" or table in self._wide_tables:
            return Form.GIVEN
        if self._precision == "bf16":
            return Form.BF16_WEIGHTS if table.node.dtype.size > BF16.size else Form.GIVEN
        return Form.INT4_GROUPS if self._precision == "int4" else Form.INT8_GROUPS

    def layer_form(self, layer: Layer) -> Form:
        workload = layer.workload
        if self._precision == "f32":
            return Form.F32 if workload.dtype.size > F32.size else Form.GIVEN
        if self._precision == "bf16":
            return self._bf16_form(layer)
        if layer.weights is None:
            pays = has_dot_products(self._target, INT8) and _is_large(workload)
            return Form.INT8_DYNAMIC if pays else Form.GIVEN
        if isinstance(workload, Conv2d):
            return Form.INT8_STATIC if self._is_calibrated else self._dynamic_form(workload)
        if isinstance(self._target, CpuTarget):
            if self._precision == "int4":
                return Form.INT4_GROUPS
            is_static = self._is_calibrated and least(workload.m) > _FEW_ROWS
            if (self._is_language_model and not is_static) or _has_few_rows(workload):
                return Form.INT8_GROUPS
        return Form.INT8_STATIC if self._is_calibrated else Form.INT8_DYNAMIC

    def _bf16_form(self, layer: Layer) -> Form:
        workload, is_fast = layer.workload, has_dot_products(self._target, BF16)
        if workload.dtype == BF16:
            return Form.GIVEN
        if layer.weights is None:
            return Form.BF16 if is_fast and _is_large(workload) else Form.GIVEN
        if is_fast and not (_has_few_rows(workload) and isinstance(self._target, CpuTarget)):
            return Form.BF16
        # A depthwise convolution has next to no weights.
        return Form.BF16_WEIGHTS if workload.takes_format else Form.GIVEN

    @staticmethod
    def _dynamic_form(workload: Conv2d) -> Form:
        reuse = workload.filters // workload.groups * math.prod(workload.kernel) // math.prod(workload.stride)
        return Form.INT8_DYNAMIC if reuse >= _LEAST_REUSE else Form.GIVEN


def has_dot_products(target: Target, dtype: DType) -> bool:
    """Whether it multiplies this type as it is, and so faster than f32."""
    if not isinstance(target, CpuTarget):
        return True
    instructions = (each for widths in target.instructions(dtype).values() for each in widths.values())
    return any(each.intrinsic and each.accumulates and each.element == dtype for each in instructions)


def _has_few_rows(workload: Matmul | Conv2d) -> bool:
    return isinstance(workload, Matmul) and greatest(workload.m) <= _FEW_ROWS


def _is_large(workload: Matmul | Conv2d) -> bool:
    contraction = workload.contraction()
    return all(typical(contraction.extent(role)) >= _LEAST_SIDE for role in "mnk")
