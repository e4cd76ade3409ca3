"""ONNX's random operators. They have its distributions, but not the very numbers of another runtime."""

from tilewright.ir.dtypes import F32, F64, INT32, DType
from tilewright.ir.errors import GraphError
from tilewright.ir.expr import apply, cast
from tilewright.ir.graph import Tensor

from ..ops import noise
from ..ops.elementwise import convert, each, fold, widen
from ..ops.layers import softmax
from ..ops.movement import insert_axes
from ..ops.scans import cumulative_sum
from .node import OnnxNode, element_type, translates


def _key(node: OnnxNode) -> Tensor:
    return node.around.random_key(node.get("seed", None))


def _type(node: OnnxNode, default: DType) -> DType:
    return element_type(code) if (code := node.get("dtype", 0)) else default


@translates("RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike")
def _random(node: OnnxNode) -> Tensor:
    shape, usual = (node[0].shape, node[0].dtype) if node.inputs else (node.get("shape"), F32)
    if not (dtype := _type(node, usual)).is_real:
        raise GraphError(f"it gives floating-point numbers, not {dtype}; set its dtype")
    if "Normal" in node.proto.op_type:
        numbers, start, scale = noise.normal(_key(node), shape, dtype), node.get("mean", 0.0), node.get("scale", 1.0)
    else:
        numbers, start = noise.uniform(_key(node), shape, dtype), node.get("low", 0.0)
        scale = node.get("high", 1.0) - start
    return each(lambda x: x * scale + start, numbers, dtype=dtype)


@translates("Bernoulli")
def _bernoulli(node: OnnxNode) -> Tensor:
    chances = widen(node[0])
    numbers = noise.uniform(_key(node), chances.shape, chances.dtype)
    return convert(each(lambda x, chance: x < chance, numbers, chances), _type(node, node[0].dtype))


@translates("Multinomial")
def _multinomial(node: OnnxNode) -> Tensor:
    """A sample is the number of classes whose running total of chances lies at or below a uniform number."""
    (batch, classes), dtype = node[0].shape, _type(node, INT32)
    totals = cumulative_sum(softmax(convert(node[0], F64), 1), 1)
    numbers = noise.uniform(_key(node), (batch, node.get("sample_size", 1), 1), F64)
    passed = each(lambda total, x: cast(total <= x, dtype), insert_axes(totals, [1]), numbers)
    return each(lambda count: apply("minimum", count, classes - 1), fold("sum", passed, [2]))
