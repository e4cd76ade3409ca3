"""Rewrites the spellings of other releases of MLIR into those that the installed parser knows.

No rewrite adds or removes a line, so that messages still give the lines of the user's text.
"""

import re
from functools import cache

from iree.compiler import ir

_UNARY = "exp log abs ceil floor negf reciprocal round sqrt rsqrt square tanh erf"
_KINDS = {name: name for name in f"{_UNARY} add sub mul div div_unsigned powf select".split()}
_KINDS |= {"max": "max_signed", "min": "min_signed"}
"""For each named elementwise operation that Linalg once had, the kind of `linalg.elementwise` that replaces it."""

_NAMES = "|".join(_KINDS)
_ATTRIBUTES = r"\s*(?:\{(?:[^{}]|\{[^{}]*\})*+\}\s*)?"
_LIST = r"(?:[^()]|\([^()]*\))*+"
_INS, _OUTS = rf"ins\s*\((?P<ins>{_LIST})\)\s*", rf"outs\s*\((?P<outs>{_LIST})\)"
_NAMED = re.compile(rf"\blinalg\.(?P<name>{_NAMES}|elemwise_unary|elemwise_binary)(?P<rest>{_ATTRIBUTES}{_INS}{_OUTS})")
_NAMED_IN_GENERIC_FORM = re.compile(rf'"linalg\.(?:{_NAMES})"(?P<operands>\([^()]*\)) *<\{{[^{{}}\n]*\}}>')
_KIND = re.compile(r"\blinalg\.elementwise(?P<gap>\s*)(?:kind *= *#linalg\.elementwise_kind)?<(?P<kind>\w+)>")
_MAP = re.compile(rf"(?P<head>\blinalg\.map\s+(?:{_INS})?{_OUTS}{_ATTRIBUTES}\()(?P<arguments>[^()]*)\)")
_TYPE = re.compile(r"(?:tensor|memref)<(?P<sizes>(?:[\d?]+x)*)(?P<element>\w+)(?:[^<>]|<(?:->|[^<>])*>)*>|\w+")

_OLD_EXPANSION = re.compile(r"(\.expand_shape %\S+ \[[][\d, ]*\])(\s*: [^\n:]*? into \w+<)((?:\d+x)*)")
_MEMREF = r"memref<([^<>,]*)(?:[^<>]|<[^<>]*>)*+>"
_OLD_TO_TENSOR = re.compile(rf"\bbufferization\.to_tensor [^:\n]*:\s*{_MEMREF}(?!\s*to\b)")
_OLD_TO_BUFFER = re.compile(rf"(\bbufferization\.to_buffer [^:\n]*:\s*)({_MEMREF})")

_TRANSPOSED_MAPS = {"a": ("k, m", "k, n"), "b": ("m, k", "n, k")}


def respelled(text: str) -> str:
    text = re.sub(r"\btensor\.(pack|unpack)\b", r"linalg.\1", text)
    text = re.sub(r"\blinalg\.(batch_)?matmul_transpose_([ab])\b", _matmul_with_maps, text)
    text = re.sub(_OLD_EXPANSION, _with_sizes, text)
    text = re.sub(r"\bbufferization\.to_memref\b", "bufferization.to_buffer", text)
    text = _OLD_TO_TENSOR.sub(r"\g<0> to tensor<\1>", text)
    text = _OLD_TO_BUFFER.sub(r"\1tensor<\3> to \2", text)
    text = _KIND.sub(lambda found: f"linalg.elementwise{found['gap']} {_kind(found['kind'])}", text)
    text = _NAMED.sub(_as_elementwise, text)
    text = _MAP.sub(_with_output_argument, text)
    # The generic form spells out the operation's body, which is also a body for `linalg.map`.
    return _NAMED_IN_GENERIC_FORM.sub(r'"linalg.map"\g<operands>', text)


def _matmul_with_maps(found: re.Match[str]) -> str:
    batch = "b, " if found[1] else ""
    results = (*_TRANSPOSED_MAPS[found[2]], "m, n")
    maps = ", ".join(f"affine_map<({batch}m, n, k) -> ({batch}{each})>" for each in results)
    return f"linalg.{found[1] or ''}matmul indexing_maps = [{maps}]"


def _with_sizes(found: re.Match[str]) -> str:
    head, types, sizes = found.groups()
    return f"{head} output_shape [{', '.join(sizes.split('x')[:-1])}]{types}{sizes}"


def _as_elementwise(found: re.Match[str]) -> str:
    """A named operation spreads a scalar operand by itself, whereas `linalg.elementwise` needs a map for that."""
    function = re.search(r"#linalg\.(?:unary|binary)_fn<(\w+)>", found["rest"])
    default = "exp" if found["name"] == "elemwise_unary" else "add"
    kind = _KINDS.get(found["name"]) or (function[1] if function else default)
    ranks = [(each["sizes"] or "").count("x") for each in (*_types(found["ins"]), *_types(found["outs"]))]
    axes = ", ".join(f"d{axis}" for axis in range(max(ranks, default=0)))
    maps = ", ".join(f"affine_map<({axes}) -> ({axes if rank else ''})>" for rank in ranks)
    return f"linalg.elementwise {_kind(kind)} indexing_maps = [{maps}] {found['rest']}"


def _with_output_argument(found: re.Match[str]) -> str:
    """The body of `linalg.map` once had arguments only for the inputs."""
    input_count, outputs = len(_types(found["ins"] or "")), _types(found["outs"])
    if found["arguments"].count("%") != input_count or len(outputs) != 1:
        return found[0]
    comma = ", " if input_count else ""
    return f"{found['head']}{found['arguments']}{comma}%unread_output: {outputs[0]['element']})"


def _types(operands: str) -> list[re.Match[str]]:
    """The types in a list such as `%a, %b : tensor<4xf32>, f32`."""
    return list(_TYPE.finditer(operands.partition(":")[2]))


def _kind(name: str) -> str:
    return f"<{name}>" if _takes_bare_kinds() else f"kind=#linalg.elementwise_kind<{name}>"


@cache
def _takes_bare_kinds() -> bool:
    """Whether the installed parser reads `linalg.elementwise <exp>`. Older ones need the attribute's whole name."""
    sample = """func.func @f(%x: tensor<f32>) {
      %y = linalg.elementwise <exp> ins(%x : tensor<f32>) outs(%x : tensor<f32>) -> tensor<f32>
      return
    }"""
    with ir.Context() as context:
        context.enable_multithreading(False)
        try:
            ir.Module.parse(sample)
        except ir.MLIRError:
            return False
    return True
