"""Small quantised ONNX models, and what ONNX Runtime makes of them."""

import numpy as np
import onnxruntime
from graphs import onnx_model
from onnx import helper

import tilewright as tw


def codes(dtype, *shape, bits=None, seed=0):
    """Random codes over the whole range of their type, or of so many bits."""
    limits = np.iinfo(dtype)
    cut = limits.bits - (bits or limits.bits)
    return np.random.default_rng([seed, *shape]).integers(limits.min >> cut, (limits.max >> cut) + 1, shape, dtype)


def scales(middle, *shape):
    return (np.random.default_rng(shape).uniform(0.5, 1.5, shape) * middle).astype("f")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype("f")


def model_of(body, inputs, constants, outputs="y", opset=21):
    """The arrays of `inputs` give the types of the model's inputs. `ms` stands for ONNX Runtime's own domain."""
    model = onnx_model(f"g () => ({outputs}) {{ {body.replace('ms.', 'com.microsoft.')} }}", opset, **constants)
    model.ir_version = 10
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    for name, value in inputs.items():
        element = helper.np_dtype_to_tensor_dtype(value.dtype)
        model.graph.input.append(helper.make_tensor_value_info(name, element, value.shape))
    return model


def as_written(model, inputs):
    """ONNX Runtime's results with each node run by itself, so that a QDQ pattern has its float meaning."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, {name: np.asarray(value) for name, value in inputs.items()})


def compiled(model, inputs):
    """Our results, and the spec of each kernel call."""
    ours = tw.compile(model, threads=1)
    results = ours(**inputs)
    specs = [row["workload"] for row in ours.kernels() for _ in range(row["count"])]
    return list(results) if isinstance(results, tuple) else [results], specs


def assert_within_a_step(got, wanted):
    """Codes may differ by one, but only the few whose values lie next to a tie do."""
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
    assert len(np.unique(wanted)) > min(8, wanted.size // 4), "nearly all saturate, which would hide a mistake"
    distance = np.abs(got.astype(int) - wanted.astype(int))
    assert distance.max() <= 1
    assert distance.sum() <= max(1, wanted.size // 100)
