"""oneDNN's problem descriptors, as its verbose logs and benchdnn's shape files write them."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from tilewright.ir.errors import SpecError, quote
from tilewright.ir.spec import parse_spec
from tilewright.ir.workload import Workload

from ..tally import SkippedError, Tally

_TYPES = {"f32": "f32", "f64": "f64", "bf16": "bf16", "s8": "int8", "u8": "int8"}
_POST_OPS = {"relu": "relu", "gelu_erf": "gelu"}
_PRODUCTS = ("matmul", "gemm_api", "convolution", "inner_product")

_EXECUTION = re.compile(r"dnnl?_verbose,(?:v\d+,)?(?:[\d.]+,)?(?:primitive,)?exec(?::external)?,(.*)", re.IGNORECASE)
_TENSOR = re.compile(r"\b(src|wei|bia)[:_](\w+):\w*:\w*:(\w*)")

_DIMENSIONS = r"\d{1,10}(?:x\d{1,10})+"
_MATMUL = rf"{_DIMENSIONS}(?::{_DIMENSIONS}){{1,2}}"
_ENTRY = r"(g|mb|[io]c|[iokspd][dhw])(\d{1,10})"
_PROBLEM = re.compile(rf"(?P<problem>{_MATMUL}|(?:{_ENTRY}_*){{2,30}})_*(?:n(?P<name>.*))?", re.IGNORECASE)


@dataclass
class Context:
    """What is known of a problem besides its sizes."""

    dtype: str = "f32"
    tags: dict[str, str] = field(default_factory=dict)
    """The layout of `src` and of `wei`: letters for the dimensions, outermost first."""
    bias: bool = False
    post_ops: str = ""
    weights_dtype: str = ""
    backward: bool = False
    images: int = 0
    """benchdnn's `--mb`, which overrides the problem's own."""


def verbose_call(line: str) -> Workload | None:
    """The workload of one line of the log, or None if the line reports no computation."""
    match = _EXECUTION.search(line)
    return _execution(match[1].rpartition(",")[0]) if match else None


@lru_cache(maxsize=1024)
def _execution(text: str) -> Workload | None:
    fields = text.split(",")
    if len(fields) < 7:
        raise SpecError("the line is cut short")
    _, primitive, _, propagation, tensors, attributes, *_, problem = fields
    if primitive.lower() == "reorder":
        return None
    if primitive.lower() not in _PRODUCTS or propagation.lower().startswith("backward"):
        raise SkippedError(f"oneDNN's {primitive[:40]}" + " (backward)" * propagation.startswith("backward"))
    described = {name: (dtype, tag) for name, dtype, tag in _TENSOR.findall(tensors)}
    if "src" not in described:
        raise SpecError(f"no src in {quote(tensors)}")
    post_ops = re.search(r"post[-_]ops:'?([^' ]*)", attributes)
    context = Context(
        described["src"][0],
        {name: tag for name, (_, tag) in described.items()},
        bias=described.get("bia", ("undef",))[0] != "undef",
        post_ops=post_ops[1] if post_ops else "",
        weights_dtype=described.get("wei", ("",))[0],
    )
    return _workload(problem.lower(), context)


def is_benchdnn_line(line: str) -> bool:
    return bool(re.match(r"--[a-z]", line) or _PROBLEM.fullmatch(line.split()[0]))


def read_benchdnn_line(line: str, context: Context, tally: Tally) -> None:
    """Count each problem on a line. Flags change `context`, for this line and later ones."""
    for word in re.findall(r'(?:[^\s"]|"[^"]*")+', line):
        match = _PROBLEM.fullmatch(word)
        if not match and not word.startswith("--"):
            raise SpecError(f"{quote(word)} is not a benchdnn problem")
        name = (match["name"] or "").strip('"') if match else ""
        repeats = re.search(r"\*(\d{1,9})$", name)
        name, count = (name[: repeats.start()], int(repeats[1])) if repeats else (name, 1)
        try:
            if match:
                tally.add(_workload(match["problem"].lower(), context), count, name)
            else:
                _apply_flag(word, context)
        except SkippedError as skipped:
            tally.skip(str(skipped), count)


def _apply_flag(word: str, context: Context) -> None:
    flag, _, value = word.partition("=")
    if "," in value:
        raise SpecError(f"{quote(word)} lists alternatives; give one value")
    match flag:
        case "--reset":
            vars(context).update(vars(Context()))
        case "--dt":
            context.dtype, context.weights_dtype, *_ = f"{value}:".split(":")
        case "--dir":
            context.backward, context.bias = value.upper().startswith("BWD"), value.upper() == "FWD_B"
        case "--stag" | "--wtag":
            context.tags["src" if flag == "--stag" else "wei"] = value
        case "--bia-dt" | "--bia_dt":
            context.bias = value != "undef"
        case "--attr-post-ops":
            context.post_ops = value
        case "--mb" if re.fullmatch(r"[0-9]{1,10}", value):
            context.images = int(value)
        case "--matmul" | "--conv" | "--ip":
            pass
        case _:
            raise SkippedError(f"benchdnn's flag {word[:60]}")


def _workload(problem: str, context: Context) -> Workload:
    if context.dtype not in _TYPES:
        raise SkippedError(f"oneDNN calls in {context.dtype[:20]}")
    if _TYPES.get(context.weights_dtype or context.dtype) != _TYPES[context.dtype]:
        raise SkippedError(f"oneDNN calls in {context.dtype} with weights in {context.weights_dtype[:20]}")
    if context.backward:
        raise SkippedError("backward problems")
    post_op = context.post_ops.strip(";").removeprefix("eltwise_")
    if post_op and post_op not in _POST_OPS:
        raise SkippedError(f"oneDNN calls with the post-op {post_op[:60]}")
    options = ":".join(filter(None, (_TYPES[context.dtype], "bias" * context.bias, _POST_OPS.get(post_op))))
    if re.fullmatch(_MATMUL, problem):
        return _matmul(problem, context.tags, options)
    entries = {name: int(value) for name, value in re.findall(_ENTRY, problem)}
    if not {"ic", "oc"} <= entries.keys():
        raise SpecError(f"{quote(problem)} lacks ic or oc")
    entries["mb"] = context.images or entries.get("mb", 2)
    if any(name.startswith("k") for name in entries):
        return _convolution(entries, options + ":nhwc" * (context.tags.get("src") in ("acdb", "axb", "nhwc")))
    # An inner product keeps its weights by output channel, unless their layout says otherwise.
    depth = entries["ic"] * entries.get("id", 1) * entries.get("ih", 1) * entries.get("iw", entries.get("ih", 1))
    transposed = ":tb" * (context.tags.get("wei") != "ba")
    return parse_spec(f"matmul:{entries['mb']}x{entries['oc']}x{depth}:{options}{transposed}")


def _matmul(problem: str, tags: Mapping[str, str], options: str) -> Workload:
    (*batches, m, k), (*weight_batches, depth, n) = (map(int, part.split("x")) for part in problem.split(":")[:2])
    if k != depth or len(batches) != len(weight_batches):
        raise SpecError(f"the operands of {quote(problem)} do not match")
    if 0 in (m, n, k, *batches):
        raise SkippedError("products with a size of 0")
    # A plain layout has only small letters. It is transposed if the last dimension is not the innermost.
    ta, tb = (
        bool(re.fullmatch("[a-l]{2,}", tag)) and tag[-1] != max(tag)
        for tag in (tags.get(x, "") for x in ("src", "wei"))
    )
    batch = math.prod(batches)
    if batches != weight_batches:
        if math.prod(weight_batches) > 1 or ta:
            raise SkippedError("oneDNN products that broadcast a batch")
        m, batch = m * batch, 1  # With one matrix of weights, the batch is just more rows.
    return parse_spec(f"matmul:{m}x{n}x{k}:batch={batch}:{options}{':ta' * ta}{':tb' * tb}")


def _convolution(entries: Mapping[str, int], options: str) -> Workload:
    if "id" in entries:
        raise SkippedError("3-D convolutions")
    height, width = ({name[0]: value for name, value in entries.items() if name[1:] == axis} for axis in "hw")
    # A missing width copies the height. A missing height makes the convolution one-dimensional.
    axes = [height or {"i": 1, "k": 1}, width or height]
    if not all({"i", "k"} <= axis.keys() for axis in axes):
        raise SpecError("a convolution needs both the image's size and the kernel's")
    for axis in axes:
        axis["gap"] = axis.get("d", 0) + 1  # oneDNN counts dilation from 0.
        axis.setdefault("s", 1)
        overhang = (axis["o"] - 1) * axis["s"] + (axis["k"] - 1) * axis["gap"] + 1 - axis["i"] if "o" in axis else 0
        axis.setdefault("p", max(0, overhang // 2))
        axis["after"] = axis["p"]
        # The padding at the end is not given, and is whatever the result's size needs.
        if "o" in axis and not 0 <= 2 * axis["p"] - overhang < axis["s"]:
            axis["after"] = overhang - axis["p"]
    if any(axis["after"] < 0 for axis in axes):
        raise SkippedError("convolutions with negative padding")
    size, kernel, stride, pad, after, gap = (f"{axes[0][x]}x{axes[1][x]}" for x in ("i", "k", "s", "p", "after", "gap"))
    return parse_spec(
        f"conv2d:{entries['mb']}x{entries['ic']}x{size}:filters={entries['oc']}:kernel={kernel}:stride={stride}"
        f":pad={pad}x{after}:dilation={gap}:groups={entries.get('g') or 1}:{options}"
    )
