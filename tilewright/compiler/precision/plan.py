"""A plan: the choice that each layer of a model is given."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import TypeAlias

import numpy as np

from tilewright.ir.conv2d import LAYOUTS

from .layers import Layer, Table

USUAL_LAYOUT = "nhwc"


class Form(StrEnum):
    GIVEN = "as given"
    F32 = "f32"
    BF16 = "bf16"
    """Activations and weights are bf16, and sums are f32."""
    BF16_WEIGHTS = "bf16 weights"
    """Only the weights are bf16. The arithmetic is f32."""
    INT8_DYNAMIC = "int8 dynamic"
    """Weights have a scale for each filter. Activations are quantised as the model runs."""
    INT8_STATIC = "int8 static"
    """The same with calibrated scales, so that a layer can write the codes that the next one reads."""
    INT8_GROUPS = "int8 groups"
    """Weights have a scale for each group along k, and activations one for each block."""
    INT4_GROUPS = "int4 groups"


GROUPED = {Form.INT8_GROUPS: 8, Form.INT4_GROUPS: 4}
"""The bits in a code of each form that has groups."""


@dataclass(frozen=True)
class LayerChoice:
    form: Form = Form.GIVEN
    fast: bool = False
    """Whether its kernel may use Winograd's or Strassen's algorithm. Tuning the kernel chooses among them."""
    layout: str = USUAL_LAYOUT
    unfused: bool = False
    """Whether its epilogue is a step of its own."""
    threads: int | None = None
    """The most that it uses, if that is fewer than the model has."""

    def __str__(self) -> str:
        options = {
            "fast": self.fast,
            self.layout: self.layout != USUAL_LAYOUT,
            "unfused": self.unfused,
            f"threads={self.threads}": self.threads,
        }
        return ", ".join([self.form, *(option for option, is_set in options.items() if is_set)])

    @staticmethod
    def parse(text: str) -> "LayerChoice":
        """It raises `ValueError` unless the text is what `str` gives for some choice."""
        form, *options = text.split(", ")
        layout = next((each for each in options if each in LAYOUTS), USUAL_LAYOUT)
        threads = re.search("threads=([0-9]+)", text)
        choice = LayerChoice(Form(form), "fast" in options, layout, "unfused" in options, threads and int(threads[1]))
        if str(choice) != text:
            raise ValueError(f"{text!r} is no choice")
        return choice


Plan: TypeAlias = Mapping[str, LayerChoice]
"""The choice for each layer and table, by name. Any mixture of the forms that `forms_of` lists can be lowered."""


def spell(plan: Plan) -> dict[str, str]:
    return {name: str(choice) for name, choice in plan.items()}


def forms_of(part: Layer | Table) -> list[Form]:
    """The forms that a layer or a table can take."""
    values = part.values if isinstance(part, Table) else part.weights
    if values is not None and not np.abs([values.min(), values.max()]).max() < np.finfo(np.float32).max:
        return [Form.GIVEN]
    if isinstance(part, Table):
        return [Form.GIVEN, Form.BF16_WEIGHTS, *GROUPED]
    if values is None:
        has_integer_form = not part.is_convolution
        return [Form.GIVEN, Form.F32, Form.BF16, *[Form.INT8_DYNAMIC] * has_integer_form]
    return [form for form in Form if not (part.is_convolution and form in GROUPED)]
