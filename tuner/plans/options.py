"""The changes that a search offers a model's layers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from tilewright.compiler.precision.layers import Layer
from tilewright.compiler.precision.plan import GROUPED, Form, LayerChoice, Plan, forms_of
from tilewright.compiler.precision.plannable import Plannable
from tilewright.compiler.precision.rules import has_dot_products, plan_for
from tilewright.ir.conv2d import LAYOUTS, Conv2d
from tilewright.ir.dtypes import BF16, F32
from tilewright.ir.expr import operations
from tilewright.ir.sizes import typical
from tilewright.targets.target import CpuTarget

_COSTLY_EPILOGUE = 12
"""An epilogue of fewer operations costs less than storing the sums and loading them again would."""


@dataclass(frozen=True)
class Option:
    """One change, made to every layer that can take it. A model with all of them times each layer in its place."""

    name: str
    choices: Plan


def rounding_options(model: Plannable, has_scales: bool) -> list[Option]:
    """The changes that add error. The forms that the precisions would use come first, in case time is short."""
    network, target = model.network, model.setting.target
    usual = [
        plan[layer.name].form
        for plan in (plan_for(network, precision, target, has_scales) for precision in ("int8", "bf16"))
        for layer in sorted(network.layers.values(), key=lambda layer: -typical(layer.workload.flops))[:1]
    ]

    def suits(layer: Layer, form: Form) -> bool:
        is_useful = {
            Form.GIVEN: False,
            Form.F32: layer.workload.dtype.size > F32.size,
            Form.BF16: layer.workload.dtype != BF16 and has_dot_products(target, BF16),
            Form.BF16_WEIGHTS: layer.workload.weight_type.size > BF16.size and layer.workload.takes_format,
            Form.INT8_STATIC: has_scales,
            **dict.fromkeys(GROUPED, isinstance(target, CpuTarget)),
        }
        return is_useful.get(form, True) and form in forms_of(layer)

    def with_form(form: Form) -> Option:
        return _option(model, form, lambda layer: LayerChoice(form) if suits(layer, form) else None)

    def with_algorithms(layer: Layer) -> LayerChoice | None:
        allowed = replace(layer.workload, const=layer.weights is not None).allowing(True, False)
        return LayerChoice(fast=True) if allowed.may_mix_sums and not model.allowance.fast else None

    first, rest = dict.fromkeys(usual), [form for form in Form if form not in usual]
    options = [*map(with_form, first), _option(model, "other algorithms", with_algorithms), *map(with_form, rest)]
    return [option for option in options if option.choices]


def exact_options(model: Plannable, base: Plan) -> list[Option]:
    """The changes to a plan that at most reorder sums."""
    setting = model.setting
    if not isinstance(setting.target, CpuTarget):
        return []

    def change(name: str, suits: Callable[[Layer], bool], **fields: object) -> Option:
        return _option(model, name, lambda x: replace(base[x.name], **fields) if suits(x) else None)  # type: ignore[arg-type]

    def in_layout(layout: str) -> Option:
        return change(layout, lambda x: _takes_layout(x, layout) and base[x.name] == LayerChoice(), layout=layout)

    def changes() -> Iterator[Option]:
        yield change(
            "halved weights", lambda x: base[x.name] == LayerChoice() and _fits_bf16(x), form=Form.BF16_WEIGHTS
        )
        yield change("unfused", lambda x: operations(x.workload.epilogue) >= _COSTLY_EPILOGUE, unfused=True)
        for threads in sorted({1, setting.threads // 2} - {0, setting.threads}):
            yield change(f"threads={threads}", lambda _: True, threads=threads)
        if not model.allowance.fast:  # Winograd's algorithm needs the channels last.
            yield from map(in_layout, ("nchw", f"nchw{lanes}c"))

    lanes = setting.target.vector_bits // F32.bits
    return [option for option in changes() if option.choices]


def _option(model: Plannable, name: str, choose: Callable[[Layer], LayerChoice | None]) -> Option:
    return Option(name, {x.name: choice for x in model.network.layers.values() if (choice := choose(x))})


def _takes_layout(layer: Layer, layout: str) -> bool:
    if not isinstance(conv := layer.workload, Conv2d) or layout not in LAYOUTS:
        return False
    unit = LAYOUTS[layout] * (1 if conv.is_depthwise else conv.groups)
    return conv.channels % unit == conv.filters % unit == 0


def _fits_bf16(layer: Layer) -> bool:
    """Whether its f32 weights lose nothing in bf16, as those of a model that was trained in that type do not."""
    values = layer.node.inputs[1].value
    if values is None or layer.workload.weight_type != F32 or not layer.workload.takes_format:
        return False
    low_halves = values.view(np.uint32) & 0xFFFF
    return not low_halves.any() and Form.BF16_WEIGHTS in forms_of(layer)
