"""A contraction with narrow weights, as one instruction sees it.

A *stored word* has 32 bits of one column, and holds several steps along k. It is unpacked into the instruction's words,
either in registers or, for many rows in f32, into a block of the scratch. Activations that are quantised by block are
packed, so their steps along k count words too.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from typing import Any, TypeAlias

from tilewright.ir.contraction import Contraction, Types
from tilewright.ir.dtypes import F32, INT8
from tilewright.ir.grouped import LARGEST_CODE, MAX_BLOCK, GroupedContraction
from tilewright.ir.operand import Operand
from tilewright.ir.weight_format import GROUP_STEP, Groups, WeightFormat, in_panels
from tilewright.targets.instructions import SATURATING, Instruction
from tilewright.targets.target import CpuTarget

from ..contraction.product import Access, Overhead, Product, in_words, product_of
from ..layout import ceil_div

Narrow: TypeAlias = Contraction | GroupedContraction
Instructions: TypeAlias = Mapping[str, Mapping[int, Instruction]]

IN_REGISTERS = "widen"
"""The name of a float multiply-add whose weights are unpacked in registers. `fma` reads them from a widened block."""
_SHORT_LIMIT = 2**15 - 1
_WHOLE_COLUMN_RUN = 128
_LEAST_TOGETHER = 128
_FEWEST_LANES = 4
_ROWS_OF_READING = 4
"""Reading and unpacking the weights takes at least as long as multiplying so many rows by them."""
_BLOCK_CYCLES = 1.5
"""What it costs to write one vector of a widened block, beside unpacking it."""


@dataclass(frozen=True, eq=False, kw_only=True)
class NarrowProduct(Product):
    form: Narrow
    instruction: Instruction
    word_steps: int
    """The steps along k in a stored word."""
    run: int = 1
    """The steps along k whose products are summed before they are scaled."""
    groups: Groups | None = None
    weights: tuple[Operand, ...] = ()
    """With `groups`, the operands that hold the codes, the scales and any zero points."""
    factors: tuple[Access, ...] = ()
    """The packed scales and any zero points. The plan says how they lie."""
    block: int = 0
    """The activations that are quantised together, or 0 if they stay floats."""
    depth: int = 0
    """With `groups`, the extent of k in elements."""

    @property
    def accesses(self) -> tuple[Access, ...]:
        return (*super().accesses, *self.factors)

    @property
    def work(self) -> int:
        return super().work + 2 * _ROWS_OF_READING * self.extents["batch"] * self.extents["n"] * self.extents["k"]

    @property
    def step_elements(self) -> int:
        """The elements in one of the instruction's words."""
        return self.instruction.group(F32)

    @property
    def widens_blocks(self) -> bool:
        return not self.block and not self.instruction.name.startswith(IN_REGISTERS)

    @property
    def whole_steps(self) -> int:
        """The fewest steps that are whole stored words and whole runs, and that part no blocks quantised together."""
        return math.lcm(self.word_steps, self.run, self.quantised_together // self.step_elements or 1)

    @property
    def quantised_together(self) -> int:
        """The activations in the blocks that are quantised at once. The narrowest vector has a lane for each."""
        return self.block and self.block * min(_FEWEST_LANES, ceil_div(_LEAST_TOGETHER, self.block))

    @property
    def code_shift(self) -> int:
        """What is taken from each code as it is unpacked, so that an instruction on signed bytes can read it."""
        is_signed = self.instruction.element == INT8 and not self.instruction.unsigned_a
        return self.groups.middle if self.groups and self.groups.bits == INT8.bits and is_signed else 0

    def instructions(self, target: CpuTarget) -> Instructions:
        return instructions_for(self.form, target)

    def depth_unit(self, tile_m: int, tile_n: int) -> int:
        return self.whole_steps

    def format_for(self, instruction: Instruction, panel: int) -> WeightFormat:
        if self.groups:
            return WeightFormat.of_codes(self.groups, panel)
        return WeightFormat(self.types.b, self.word_steps, panel)

    def nbytes(self, access: Access) -> int:
        if access is self.b:
            return self.extents["n"] * ceil_div(self.extents["k"], self.word_steps) * F32.size
        return super().nbytes(access)


@lru_cache(maxsize=256)
def instructions_for(form: Narrow, target: CpuTarget) -> Instructions:
    """The instructions that can multiply these weights, by name and then by width in bits.

    Their `slots` and `temporaries` are those of this use.
    """
    if not isinstance(form, GroupedContraction) or not form.block:
        plain, spare = target.instructions(F32), 2 if isinstance(form, GroupedContraction) else 1
        unpacking = {
            (renamed := name.replace("fma", IN_REGISTERS)): {
                bits: replace(each, name=renamed, temporaries=each.temporaries + spare) for bits, each in widths.items()
            }
            for name, widths in plain.items()
        }
        return unpacking | dict(plain)
    found = dict(target.instructions(Types.usual(INT8)))
    for each in (each for each in SATURATING if each.features <= target.features):
        found[each.name] = {**found.get(each.name, {}), each.bits: each}
    return {
        name: {bits: _on_codes(each) for bits, each in widths.items()}
        for name, widths in found.items()
        if not any(each.on_tiles or each.by_halves or not _exact_run(each, form.groups) for each in widths.values())
    }


def _on_codes(instruction: Instruction) -> Instruction:
    """The mask that unpacks codes takes a register. An addition follows an instruction that does not accumulate."""
    slots = instruction.slots if instruction.accumulates else 2
    return replace(instruction, temporaries=instruction.temporaries + 1, slots=slots)


def _exact_run(instruction: Instruction, groups: Groups) -> int:
    """The most products of codes and activations, in whole units, that the instruction's sums are sure to hold."""
    if not instruction.widened_by:
        return MAX_BLOCK
    # Each sum of 16 bits takes half of a column's products.
    products = 2 * (_SHORT_LIMIT // (LARGEST_CODE * ((1 << groups.bits) - 1)))
    return products // GROUP_STEP * GROUP_STEP


@lru_cache(maxsize=256)
def narrow_product(form: Narrow, instruction: Instruction) -> NarrowProduct:
    product = _of_codes(form, instruction) if isinstance(form, GroupedContraction) else _of_halves(form, instruction)
    return replace(product, overhead=_overhead(product))


def _in_floats(contraction: Contraction, instruction: Instruction) -> dict[str, Any]:
    """The fields of the product that would read these weights in f32, without the copy that widens them."""
    plain = product_of(contraction, replace(instruction, element=None, unsigned_a=False))
    stages = tuple(each for each in plain.stages if each.source.name != contraction.b.name)
    return {each.name: getattr(plain, each.name) for each in fields(Product)} | {"stages": stages}


def _of_halves(contraction: Contraction, instruction: Instruction) -> NarrowProduct:
    shared, half = _in_floats(contraction, instruction), contraction.b.dtype
    word_steps = F32.size // half.size
    b, stages = in_words(contraction, "b", "n", word_steps)
    shared |= {"b": b, "stages": (*shared["stages"], *stages)}
    return NarrowProduct(**shared, form=contraction, instruction=instruction, word_steps=word_steps)


def _of_codes(form: GroupedContraction, instruction: Instruction) -> NarrowProduct:
    shared, groups = _in_floats(form.contraction, instruction), form.groups
    columns, depth, elements = shared["extents"]["n"], shared["extents"]["k"], instruction.group(F32)
    word_steps, steps = groups.codes_per_word // elements, depth
    span = form.block or groups.size or _WHOLE_COLUMN_RUN
    longest = _exact_run(instruction, groups)
    run = max(each for each in range(GROUP_STEP, longest + 1, GROUP_STEP) if span % each == 0)
    if form.block:
        steps = ceil_div(depth, groups.codes_per_word) * word_steps
        a: Access = shared["a"]
        shared["a"] = replace(a, digits={**a.digits, "k": ((steps, elements),)})
    codes, *factors = (in_panels(each, 1).copy for each in form.operands)
    shared["b"] = Access("b", codes.name, {"n": ((columns, 1),), "k": ((steps, columns),)}, F32, constant=True)
    shared["extents"] = {**shared["extents"], "k": steps}
    return NarrowProduct(
        **shared,
        instruction=instruction,
        form=form,
        word_steps=word_steps,
        run=run // elements,
        groups=groups,
        weights=form.operands,
        factors=tuple(Access(each.name, each.name, {}, each.dtype, constant=True) for each in factors),
        block=form.block,
        depth=depth,
    )


def _overhead(product: NarrowProduct) -> Overhead:
    groups, instruction = product.groups, product.instruction
    if not groups:
        unpacking, scaling = (1.0 if product.types.b.exponent_bits == F32.exponent_bits else 3.0), 0.0
    elif product.block:
        unpacking = 2 - 1 / product.word_steps if product.word_steps > 1 else float(product.code_shift > 0)
        scaling = 3.0 + bool(groups.zeros)
    else:
        unpacking, scaling = 3.0, 1.0
    if not product.widens_blocks:
        return Overhead(for_column=unpacking, for_sum=scaling / product.run)
    vectors = ceil_div(product.extents["n"], instruction.bits // F32.bits) * product.extents["k"]
    return Overhead(cycles=vectors * ((unpacking + scaling) / 2 + _BLOCK_CYCLES))
