"""Opening a model with the front end that reads it. Each front end is imported only when it is needed."""

import os
import sys
from collections.abc import Mapping, Sequence
from importlib import util
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.ir.errors import Error, GraphError, OperandError, quote

from .model_source import PLAIN, ModelSource, Reading, Shapes, named_arguments, parse_shape, split_type

__all__ = ["PLAIN", "ModelSource", "Reading", "Shapes", "is_model", "open_model", "parse_shape", "shapes_for"]


def is_model(source: object) -> bool:
    return _kind(source) is not None


def open_model(
    source: Any, inputs: object = None, constants: Mapping[str, object] | None = None, reading: Reading = PLAIN
) -> ModelSource:
    """A file or an object of ONNX, MLIR, JAX or PyTorch, or a function of NumPy arrays. Code needs example `inputs`."""
    kind, fixed = _kind(source), {} if constants is None else constants
    if not isinstance(fixed, Mapping):
        raise OperandError(f"constants must map names to arrays, not be {type(constants).__name__}")
    examples = (
        inputs.values() if isinstance(inputs, Mapping) else inputs if isinstance(inputs, tuple | list) else [inputs]
    )
    if kind == "numpy" and any(type(each).__module__.startswith("torch") for each in examples):
        kind = "torch"
    if fixed and kind in ("numpy", "torch"):
        raise OperandError(
            "code takes no constants; its weights, and the arrays that it closes over, are its constants"
        )
    if reading.function is not None and kind != "mlir":
        raise OperandError("only an MLIR module has functions to choose from")
    if reading.fallback_threads and kind != "onnx":
        raise OperandError("fallback leaves nodes to ONNX Runtime, so it is only for ONNX models")
    if reading.fallback_threads and not util.find_spec("onnxruntime"):
        raise Error("fallback needs ONNX Runtime; run `pip install onnxruntime`")
    if kind in _PACKAGES and not util.find_spec(_PACKAGES[kind]):
        raise Error(f"reading this model needs an extra; run `pip install 'tilewright[{kind}]'`")
    if kind == "numpy":
        from .tracing.function import TracedFunction

        return TracedFunction(source, inputs)
    if kind == "torch":
        from .pytorch.module import TorchModel

        return TorchModel(source, inputs)
    if isinstance(source, os.PathLike) or (isinstance(source, str) and not _is_mlir_text(source)):
        source = Path(source).expanduser()
    if kind == "mlir":
        from .mlir.reader import MlirModel

        return MlirModel(
            source if isinstance(source, Path | str) else _lowered(source, inputs), fixed, reading.function
        )
    from .onnx.reader import OnnxModel

    return OnnxModel(source, fixed, reading.fallback_threads)


_PACKAGES = {"onnx": "onnx", "mlir": "iree"}


def _kind(source: object) -> str | None:
    """Which front end reads this source. Types are known by their names, so that no framework has to be imported."""
    if isinstance(source, str | os.PathLike):
        suffix = str(source)[-5:].lower()
        if suffix in (".onnx", ".mlir"):
            return suffix[1:]
        return "mlir" if _is_mlir_text(source) else None
    homes = {each.__module__.partition(".")[0] for each in type(source).__mro__}
    if "torch" in homes and (callable(source) or hasattr(source, "graph_signature")):
        return "torch"
    if homes & {"jax", "jaxlib"} and (hasattr(source, "as_text") or hasattr(source, "lower")):
        return "mlir"
    if callable(source):
        return "numpy"
    return "onnx" if type(source).__name__ == "ModelProto" else None


def _is_mlir_text(source: object) -> bool:
    return isinstance(source, str) and "func.func" in source


def _lowered(source: Any, inputs: object) -> str:
    if hasattr(source, "as_text"):
        return str(source.as_text())
    given = named_arguments("a JAX function", inputs)
    whole = sys.modules["jax"].jit(
        lambda *x: source(*x) if 0 in given else source(**dict(zip(given, x, strict=True))), keep_unused=True
    )
    try:
        return str(whole.lower(*given.values()).as_text())
    except Exception as error:
        raise GraphError(f"JAX cannot trace it: {str(error).strip()[:400]}") from error


def shapes_for(models: Sequence[ModelSource], shapes: Shapes | None, inputs: object = None) -> Shapes:
    """The shapes that were given, or that example inputs have. A name that no model knows is a mistake."""
    if not isinstance(shapes or {}, Mapping):
        raise OperandError(f"shapes must map names to shapes, as in {{'x': (1, 128)}}, not be {type(shapes).__name__}")
    known = {name for model in models for name in model.size_names}
    for name in shapes or {}:
        if name not in known:
            names = f"the names are {', '.join(sorted(known))}" if known else "only a model has any"
            raise OperandError(f"a shape is given for {quote(name)}, but no input or size is called that; {names}")
    if isinstance(inputs, Mapping):
        examples = dict(inputs)
    else:
        listed = inputs if isinstance(inputs, tuple | list) else [] if inputs is None else [inputs]
        examples = dict(zip(models[0].inputs if models else (), listed, strict=False))
    if not any(each.is_open for model in models for each in model.inputs.values()):
        examples = {}
    given = _without_types(models, shapes or {})
    shown: Shapes = {name: np.shape(array) for name, array in examples.items()}
    for model in models:
        shown = model.with_ranges(shown, given)
    return {**shown, **given}


def _without_types(models: Sequence[ModelSource], shapes: Shapes) -> Shapes:
    """A model states the types of its inputs, so one that is given with a shape can only confirm it."""
    plain = {}
    for name, given in shapes.items():
        plain[name], dtype = split_type(name, given)
        if dtype:
            for model in models:
                if name in model.inputs and model.inputs[name].dtype != dtype:
                    raise OperandError(f"{model.name} takes {name} as {model.inputs[name].dtype}, not {dtype}")
                if name in model.size_names - model.inputs.keys():
                    raise OperandError(f"{name} is one size of {model.name}, and has no type")
    return plain
