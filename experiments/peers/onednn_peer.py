"""oneDNN as a peer: one primitive with post-ops for the epilogue, called from our native loop on our buffers."""

import ctypes
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from tilewright.codegen.kernel import Frame
from tilewright.codegen.values import I32
from tilewright.ir.conv2d import Conv2d
from tilewright.ir.dtypes import INT8, Array
from tilewright.ir.matmul import Matmul
from tilewright.ir.reference import reference, to_nchw
from tilewright.ir.rows import LayerNorm, Softmax
from tilewright.ir.samples import sample_inputs
from tilewright.ir.workload import Fused, Workload
from tilewright.measure.rig import Rig
from tilewright.runtime.buffers import address_of, aligned_copy, allocate
from tilewright.runtime.timer import NativeTimer

from .contestant import Contestant, is_near, native_kernel
from .dnnl import Dnnl, Handle, Slot, Step, UnimplementedError, dims, installed_dnnl

NAME = "onednn"

# From dnnl_types.h.
_INFERENCE, _DIRECT_CONVOLUTION, _ACCURATE_SOFTMAX, _BINARY_ADD = 96, 1, 0x30000, 0x1FFF0
_ACTIVATIONS = {"relu": 0x20, "gelu": 0x31}
_SCALE_AND_SHIFT, _STRICT_MATH = 2 | 4, 0

_SLOTS = {"out": Slot.RESULT, "b": Slot.WEIGHTS, "w": Slot.WEIGHTS, "bias": Slot.BIAS, "scale": Slot.SCALE}
_SLOTS |= {"a": Slot.SOURCE, "x": Slot.SOURCE}


@dataclass(frozen=True)
class _Recipe:
    """One way to ask oneDNN for a workload."""

    operation: str
    arguments: Callable[[Mapping[str, Handle]], tuple[Any, ...]]
    """From each operand's layout to the arguments of the operation's plan, between the engine and the attributes."""
    views: Mapping[str, Callable[[Array], Array]] = field(default_factory=dict)
    """For the operands whose axes oneDNN counts in another order than we do, how to see them its way."""
    reordered_ahead: tuple[str, ...] = ()
    """The operands that it may lay out as it likes, at no charge."""
    reordered_in_call: tuple[str, ...] = ()
    """The inputs that it may lay out as it likes, by a reorder that is timed."""
    slots: Mapping[str, Slot] = field(default_factory=lambda: _SLOTS)

    def view(self, name: str, array: Array) -> Array:
        return self.views[name](array) if name in self.views else array


def onednn_contestants(workload: Workload, threads: int, rig: Rig, note: Callable[[str], None]) -> Iterator[Contestant]:
    """A wrong result is noted and left out, since some are by design: without VNNI, its int8 products saturate."""
    if not isinstance(workload, Fused) or workload.formula or not (dnnl := installed_dnnl()):
        return
    if not (recipes := list(_recipes(workload))):
        return
    dnnl.set_threads(threads)
    inputs = sample_inputs(workload)
    expected = reference(workload, inputs)
    for recipe in recipes:
        try:
            call = _Call(dnnl, workload, recipe, inputs)
        except UnimplementedError:
            continue
        if is_near(call.result(), recipe.view("out", expected), workload.output.dtype):
            rows = rig.arguments(None, offsets=(0,), resized=call.sizes)
            yield Contestant(NAME, dnnl.version, NativeTimer(call.kernel, rows, keep=call))
        else:
            note(f"{NAME} {dnnl.version} gives a wrong result by its {call.implementation}, which is left out")


def _recipes(workload: Fused) -> Iterator[_Recipe]:
    # Its integer weights are signed, and its float ones have the type of the data.
    if isinstance(workload, Matmul | Conv2d) and workload.weight_type != (
        workload.dtype if workload.dtype.is_real else INT8
    ):
        return
    if isinstance(workload, Matmul):
        yield from _products(workload)
    elif isinstance(workload, Conv2d):
        yield from _convolutions(workload)
    elif isinstance(workload, Softmax) and not workload.bias:
        yield _Recipe("softmax_forward", lambda at: (_INFERENCE, _ACCURATE_SOFTMAX, at["x"], at["out"], 1))
    elif isinstance(workload, LayerNorm):
        options = ctypes.c_float(workload.eps), _SCALE_AND_SHIFT
        yield _Recipe(
            "layer_normalization_forward",
            lambda at: (_INFERENCE, at["x"], at["out"], None, *options),
            slots=_SLOTS | {"bias": Slot.SHIFT},
        )


def _products(workload: Matmul) -> Iterator[_Recipe]:
    """A matmul on the operands as they lie. With constant weights, also two ways that reorder them ahead."""

    def tensors(at: Mapping[str, Handle]) -> tuple[Any, ...]:
        return at["a"], at["b"], at.get("bias"), at["out"]

    views: dict[str, Callable[[Array], Array]] = {
        "a": lambda a: a.mT if workload.ta else a,
        "b": lambda b: b.mT if workload.tb else b,
        "bias": lambda bias: bias.reshape((1,) * (len(workload.output.shape) - 1) + bias.shape),
    }
    yield _Recipe("matmul", tensors, views)
    if workload.const:
        yield _Recipe("matmul", tensors, views, ("b",))
    if workload.const and workload.batch == 1 and not workload.ta:
        by_column = {"b": lambda b: views["b"](b).mT}
        yield _Recipe("inner_product_forward", lambda at: (_INFERENCE, *tensors(at)), by_column, ("b",))


def _convolutions(workload: Conv2d) -> Iterator[_Recipe]:
    """On images in the workload's layout, and in the layout that oneDNN would hand from one layer to the next."""
    gaps = dims(step - 1 for step in workload.dilation)
    window = dims(workload.stride), gaps, dims(workload.pad[:2]), dims(workload.pad[2:])

    def arguments(at: Mapping[str, Handle]) -> tuple[Any, ...]:
        return _INFERENCE, _DIRECT_CONVOLUTION, at["x"], at["w"], at.get("bias"), at["out"], *window

    images = ("x", "residual", "out")
    views: dict[str, Callable[[Array], Array]] = {x: partial(to_nchw, layout=workload.layout_of(x)) for x in images}
    if workload.groups > 1:
        views["w"] = lambda w: w.reshape(workload.groups, -1, *w.shape[1:])
    ahead, in_call = (("w",), ()) if workload.const else ((), ("w",))
    if workload.block == 1:  # Strides cannot describe a blocked layout.
        yield _Recipe("convolution_forward", arguments, views, ahead, in_call)
    yield _Recipe("convolution_forward", arguments, views, (*ahead, *images), in_call)


class _Call:
    """A recipe made ready to run, as a kernel that takes an address for each of the workload's operands."""

    def __init__(self, dnnl: Dnnl, workload: Fused, recipe: _Recipe, inputs: Mapping[str, Array]) -> None:
        self._dnnl = dnnl
        output = workload.output
        poison = np.full(output.nbytes, 0xFF, np.uint8).view(output.dtype.numpy).reshape(output.shape)
        self._arrays = {name: recipe.view(name, aligned_copy(x)) for name, x in {**inputs, "out": poison}.items()}
        plan = self._plan(workload, recipe)
        self.implementation = dnnl.implementation(plan)
        if self.implementation.startswith("ref"):
            raise UnimplementedError("it only has reference code, which is not meant to be fast")
        slots = dict(recipe.slots)
        if workload.residual:
            slots["residual"] = next(
                x for x in (Slot.OLD_ADDEND, Slot.ADDEND) if dnnl.nbytes(dnnl.chosen_layout(plan, x))
            )

        self._buffers = dict(self._arrays)
        """What the kernel is given for each operand: the array itself, or a copy in oneDNN's layout."""
        self._copies: list[Array] = []
        self._steps: list[Step] = []
        self._last_reorders: list[Step] = []
        given: dict[str, Handle] = {}
        used: dict[Slot, Handle] = {}
        for name, array in self._arrays.items():
            layout, slot = dnnl.layout_of(array), slots[name]
            given[name] = used[slot] = plain = dnnl.memory(layout, array)
            if name not in (*recipe.reordered_ahead, *recipe.reordered_in_call):
                continue
            chosen = dnnl.chosen_layout(plan, slot)
            self._copies.append(copy := allocate(dnnl.nbytes(chosen)))
            used[slot] = dnnl.memory(chosen, copy)
            if name in recipe.reordered_in_call:
                self._steps.append(self._reorder(layout, plain, chosen, used[slot]))
                continue
            given[name], self._buffers[name] = used[slot], copy
            if name == "out":
                self._last_reorders.append(self._reorder(chosen, used[slot], layout, plain))
            else:
                self._reorder(layout, plain, chosen, used[slot]).run()
        self._steps.append(Step(dnnl, plan, used))

        def emit(frame: Frame) -> None:
            for operand in workload.operands:
                frame.fn.call("set_data", I32, given[operand.name].address, frame.pointer(operand.name, operand.dtype))
            for step in self._steps:
                frame.fn.call("execute", I32, *step.arguments)

        imports = {"set_data": dnnl.address("memory_set_data_handle"), "execute": dnnl.address("primitive_execute")}
        self.kernel = native_kernel(workload, emit, imports)

    @property
    def sizes(self) -> dict[str, int]:
        """The bytes that the kernel expects for each operand. oneDNN's layouts may be padded."""
        return {name: buffer.nbytes for name, buffer in self._buffers.items()}

    def result(self) -> Array:
        """Run the kernel once on the inputs. The result has its axes in oneDNN's order."""
        no_workspace = 0
        NativeTimer(self.kernel, [[*map(address_of, self._buffers.values()), no_workspace]])(1)
        for reorder in self._last_reorders:
            reorder.run()
        return self._arrays["out"]

    def _plan(self, workload: Fused, recipe: _Recipe) -> Handle:
        dnnl, free = self._dnnl, (*recipe.reordered_ahead, *recipe.reordered_in_call)
        layouts = {name: (dnnl.any_layout if name in free else dnnl.layout_of)(x) for name, x in self._arrays.items()}
        post_ops = dnnl.create("post_ops", "post_ops_create")
        if workload.residual:
            dnnl.call("post_ops_append_binary", post_ops, _BINARY_ADD, layouts["residual"])
        if workload.activation:
            zero = ctypes.c_float(0)
            dnnl.call("post_ops_append_eltwise", post_ops, _ACTIVATIONS[workload.activation], zero, zero)
        attributes = dnnl.create("primitive_attr", "primitive_attr_create")
        dnnl.call("primitive_attr_set_post_ops", attributes, post_ops)
        # The variable ONEDNN_DEFAULT_FPMATH_MODE would otherwise let it round f32 operands to a narrower type.
        dnnl.call("primitive_attr_set_fpmath_mode", attributes, _STRICT_MATH)
        return dnnl.plan(recipe.operation, dnnl.engine, *recipe.arguments(layouts), attributes)

    def _reorder(self, source_layout: Any, source: Handle, result_layout: Any, result: Handle) -> Step:
        dnnl = self._dnnl
        plan = dnnl.plan("reorder", source_layout, dnnl.engine, result_layout, dnnl.engine, None)
        return Step(dnnl, plan, {Slot.SOURCE: source, Slot.RESULT: result})
