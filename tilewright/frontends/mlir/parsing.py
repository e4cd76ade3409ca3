"""From text to a module. MLIR parses it, after a guard against deep nesting and an update of older spellings."""

import re
from typing import Any

import numpy as np
from iree.compiler import ir

from tilewright.ir.errors import GraphError

from .values import line_of

MAX_NESTING = 200
"""MLIR's parser recurses, and would overflow the stack."""
_MAX_TERMS = 2000
"""Of one affine map, where each term is one more level."""

_MAPS = {"a": ("k, m", "k, n"), "b": ("m, k", "n, k")}
_OPAQUE = re.compile(r'"[^"\\\n]*+(?:\\.[^"\\\n]*+)*+"|//.*|->|[<>]=')
_RESOURCE = re.compile(r'"?([^\s"{,:]+)"?: "0x([0-9a-fA-F]*)"')


def parse(text: str) -> tuple[Any, dict[str, str]]:
    """The module, and its resources in hexadecimal, which the bindings cannot give."""
    text, _, resources = text.partition("{-#")
    if "\0" in text:
        raise GraphError("it is not text; print MLIR bytecode as text first, with mlir-opt")
    _refuse_deep(_OPAQUE.sub("", text))
    with ir.Context() as context:
        context.enable_multithreading(False)
        context.allow_unregistered_dialects = True
        try:
            module = ir.Module.parse(_updated(text))
        except ir.MLIRError as error:
            first = error.error_diagnostics[0]
            raise GraphError(f"{line_of(first.location)}: {first.message[:400].strip()}") from None
    return module, dict(_RESOURCE.findall(resources))


def _refuse_deep(bare: str) -> None:
    brackets = np.frombuffer(re.sub(r"[^()\[\]{}<>]+", "", bare).encode(), np.uint8)
    is_deep = np.where(np.isin(brackets, list(b"([{<")), 1, -1).cumsum().max(initial=0) > MAX_NESTING
    if is_deep or re.search(rf"(?:-\s*){{{MAX_NESTING}}}", bare):
        raise GraphError(f"it is nested more than {MAX_NESTING} deep")
    if any(len(re.findall("[-+*]|div|mod", each)) > _MAX_TERMS for each in re.findall(r"affine_\w+<[^<>]*", bare)):
        raise GraphError(f"an affine map has more than {_MAX_TERMS} terms")


def _updated(text: str) -> str:
    """Each line stays where it is."""

    def with_maps(found: re.Match[str]) -> str:
        lead = "b, " * bool(found[1])
        maps = (f"affine_map<({lead}m, n, k) -> ({lead}{each})>" for each in (*_MAPS[found[2]], "m, n"))
        return f"linalg.{found[1] or ''}matmul indexing_maps = [{', '.join(maps)}]"

    def with_shape(found: re.Match[str]) -> str:
        return f"{found[1]} output_shape [{', '.join(found[3].split('x')[:-1])}]{found[2]}{found[3]}"

    text = re.sub(r"\btensor\.(pack|unpack)\b", r"linalg.\1", text)
    text = re.sub(r"\blinalg\.(batch_)?matmul_transpose_([ab])\b", with_maps, text)
    return re.sub(r"(tensor\.expand_shape %\S+ \[[][\d, ]*\])(\s*: \S+ into tensor<)((?:\d+x)*)", with_shape, text)
