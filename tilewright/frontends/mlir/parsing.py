"""From text to a module. MLIR parses it, after a guard against deep nesting and an update of older spellings."""

import re
from typing import Any

import numpy as np
from iree.compiler import ir

from tilewright.ir.errors import GraphError

from .spellings import respelled
from .values import line_of

MAX_NESTING = 200
"""MLIR's parser recurses, and would overflow the stack."""
_MAX_TERMS = 2000
"""The most terms in one affine map. The parser goes one level deeper for each."""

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
            module = ir.Module.parse(respelled(text))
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
