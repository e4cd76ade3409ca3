"""The lines that oneDNN prints under ONEDNN_VERBOSE=1, and that it printed as DNNL and as MKL-DNN.

A line for an execution has a prefix, then these fields:

    engine, primitive, implementation, propagation, tensors, attributes, auxiliary, problem, milliseconds

MKL-DNN 0.x has no engine and no attributes, and other versions leave out one field or another. So the fields in
the middle are known by what they hold, and not by their place.
"""

import math
import re
from functools import lru_cache
from typing import NamedTuple

from tilewright.ir.errors import SpecError, quote

from ...tally import SkippedError
from ..calls import Call, PackedWeights
from .problems import Context, Memory, problem_call

_EXECUTION = re.compile(
    r"(?:v\d+,)?(?:[\d.]+,)?(?:(?P<component>[a-z]+),)?exec(?::external)?(?:,|$)"
    r"(?:(?P<engine>[cg]pu(?::\d+)?),)?",
    re.IGNORECASE,
)
_MILLISECONDS = re.compile(r"[0-9]{1,12}(?:\.[0-9]+)?(?:e[-+][0-9]{1,2})?(?![0-9x:])", re.IGNORECASE)
_PRODUCTS = ("matmul", "gemm_api", "convolution", "inner_product")

# As in src:f32::blocked:ab:64x1:f0. Older versions write src_f32.
_TENSOR = re.compile(
    r"\b(?P<name>src|wei|bia|dst)[:_](?P<dtype>\w+):\w*:\w*:(?P<tag>\w*)"
    r"(?::(?P<strides>\d{1,19}(?:x\d{1,19})+))?"
)
# MKL-DNN 0.x gives only the layouts of a product's tensors, as in fsrc:nchw, and out:f32_OIhw8i8o for a reorder.
_OLD_TENSOR = re.compile(r"\bf(src|wei|bia|dst):(\w+)")
_OLD_REORDER_RESULT = re.compile(r"\bout:[a-z0-9]+_(\w+)")


class Execution(NamedTuple):
    primitive: str
    description: str
    """The fields between the primitive and the problem."""
    problem: str
    seconds: float | None


def logged_execution(message: str) -> Execution | None:
    """The fields of the text that follows `onednn_verbose,`, or None if it reports something other than a run."""
    prefix = _EXECUTION.match(message)
    if not prefix:
        return None
    if (prefix["component"] or "").lower() == "graph":
        # The primitives that a partition runs have lines of their own, which hold its time.
        return Execution("graph partitions", "", "", None)
    fields = message[prefix.end() :].rstrip(',;" \t').split(",")
    usual_count = 8 if prefix["engine"] else 7
    if len(fields) > usual_count and fields[-2].isdigit():
        fields[-2:] = [".".join(fields[-2:])]  # The program has a locale with a decimal comma.
    if len(fields) < 6:
        raise SpecError("the line is cut short")
    primitive, *description, problem, time = fields
    milliseconds = _MILLISECONDS.match(time)
    seconds = float(milliseconds[0]) / 1000 if milliseconds else None
    return Execution(primitive.lower(), ",".join(description), problem, seconds)


def packed_by(execution: Execution) -> PackedWeights | None:
    """What this execution writes, if it is a reorder into a blocked layout."""
    if execution.primitive != "reorder":
        return None
    return _reorder_result(execution.description, execution.problem)


def logged_call(execution: Execution) -> Call:
    if execution.primitive not in _PRODUCTS:
        raise SkippedError(f"oneDNN's {execution.primitive[:40]}")
    return _product(execution.primitive, execution.description, execution.problem)


@lru_cache(maxsize=1024)
def _reorder_result(description: str, shape: str) -> PackedWeights | None:
    old = _OLD_REORDER_RESULT.search(description)
    result = Memory(tag=old[1]) if old else _tensors(description).get("dst")
    if result is None or not re.fullmatch(r"[0-9]{1,10}(?:x[0-9]{1,10}){0,11}", shape):
        return None
    return result.packed(math.prod(map(int, shape.split("x"))))


@lru_cache(maxsize=1024)
def _product(primitive: str, description: str, problem: str) -> Call:
    if re.search(r"(?:^|,)backward", description, re.IGNORECASE):
        raise SkippedError(f"oneDNN's {primitive} (backward)")
    return problem_call(problem, _context(description))


@lru_cache(maxsize=256)
def _context(description: str) -> Context:
    if re.search(r":sparse:", description):
        raise SkippedError("oneDNN's sparse products")
    tensors = _tensors(description) or _old_tensors(description)
    if "src" not in tensors:
        raise SpecError(f"no src in {quote(description)}")
    bias = tensors.get("bia")
    bias_mask = re.search(r"\bbia\S*_mask([0-9]+)", description)
    post_ops = re.search(r"post[-_]ops:'?([^', ]*)", description)
    return Context(
        source=tensors["src"],
        weights=tensors.get("wei", Memory()),
        result=tensors.get("dst", Memory()),
        has_bias=bias is not None and bias.dtype != "undef",
        bias_mask=bias_mask[1] if bias_mask else "per_oc",
        post_ops=post_ops[1] if post_ops else "",
    )


def _tensors(description: str) -> dict[str, Memory]:
    tensors: dict[str, Memory] = {}
    for tensor in _TENSOR.finditer(description):
        strides = tuple(map(int, tensor["strides"].split("x"))) if tensor["strides"] else ()
        tensors[tensor["name"]] = Memory(tensor["dtype"], tensor["tag"], strides)
    return tensors


def _old_tensors(description: str) -> dict[str, Memory]:
    """The type is not logged, but an implementation for another type than f32 has it in its name."""
    implementation = description.partition(",")[0]
    named_type = re.search(r"int8|[su]8|s16|bf16", implementation)
    dtype = named_type[0] if named_type else "f32"
    return {name: Memory(dtype, tag) for name, tag in _OLD_TENSOR.findall(description) if tag != "undef"}
