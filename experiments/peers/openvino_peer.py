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


def whole_model(path: Path, inputs: Mapping[str, Array], threads: int) -> WholeRun:
    """Like ours, the model is compiled for the shapes of these inputs."""
    model = openvino.Core().read_model(path)
    names = {name for port in model.inputs for name in port.names}
    inputs = {name: array for name, array in inputs.items() if name in names}
    model.reshape({name: openvino.PartialShape(list(array.shape)) for name, array in inputs.items()})
    request = _request(model, inputs, threads)
    return WholeRun(_runner(request), list(request.infer().to_tuple()))


def _request(model: Any, inputs: Mapping[str, Array], threads: int) -> Any:
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",  # It would otherwise compute in bf16 where the processor can.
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
