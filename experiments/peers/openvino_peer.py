"""OpenVINO as a peer for whole models: one stream for the least latency, on its own buffers, which are filled ahead."""

import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.ir.dtypes import Array

from .frameworks import WholeRun

# Importing OpenVINO also imports its model converter, which reports the use to Intel if the telemetry package is
# installed. With this entry that package cannot be imported, and the converter does without.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
openvino: Any = import_module("openvino")

NAME = "OpenVINO"
VERSION = str(openvino.__version__).partition("-")[0]


def idle(threads: int) -> Callable[[], object]:
    x = openvino.opset13.parameter([1], np.float32, name="x")
    model = openvino.Model([openvino.opset13.relu(x)], [x])
    return _runner(_request(model, {"x": np.ones(1, np.float32)}, threads))


def whole_model(path: Path, inputs: Mapping[str, Array], threads: int, form: str) -> list[WholeRun]:
    """Like ours, the model is compiled for the shapes of these inputs.

    By default OpenVINO computes floats in bf16 where the processor can. Only the form `bf16` does so here, and a second
    run of each quantised form.
    """
    core = openvino.Core()
    model = core.read_model(path)
    names = {name for port in model.inputs for name in port.names}

    def own(arrays: Mapping[str, Array]) -> dict[str, Array]:
        return {name: array for name, array in arrays.items() if name in names}

    def way(floats: str, remark: str = "") -> WholeRun:
        request = _request(model, own(inputs), threads, floats)
        apart = request.get_compiled_model()
        return WholeRun(_runner(request), lambda arrays: list(apart(own(arrays)).to_tuple()), remark)

    model.reshape({name: openvino.PartialShape(list(array.shape)) for name, array in own(inputs).items()})
    has_bf16 = "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    if form == "bf16":
        return [way("bf16")] if has_bf16 else []
    return [way("f32"), way("bf16", " with bf16")] if form and has_bf16 else [way("f32")]


def _request(model: Any, inputs: Mapping[str, Array], threads: int, floats: str = "f32") -> Any:
    settings = {
        "INFERENCE_PRECISION_HINT": floats,
        "PERFORMANCE_HINT": "LATENCY",
        "NUM_STREAMS": 1,
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": True,  # It would otherwise use fewer threads than we do.
        "ENABLE_CPU_PINNING": False,  # It would pin the calling thread, which every contestant shares.
    }
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
    for name, array in inputs.items():
        request.get_tensor(name).data[...] = array
    return request


def _runner(request: Any) -> Callable[[], object]:
    return lambda: request.infer(share_outputs=True)
