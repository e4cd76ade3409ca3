"""ONNX models of a few nodes, run by Tilewright and by ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
from graphs import onnx_model
from special import assert_same

import tilewright as tw


def model_of(lines, inputs, opset=19, **weights):
    """Each line is a node. Those that give a name which starts with `y` give the model's outputs."""
    model = onnx_model(f"g () => (float y) {{ {' '.join(lines)} }}", opset, **weights)
    del model.graph.output[:]
    outputs = [name for node in model.graph.node for name in node.output if name.startswith("y")]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, outputs))
    for name, x in inputs.items():
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, code_of(x.dtype), None))
    return model


def code_of(dtype):
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def ours(model, inputs):
    results = tw.compile(model, threads=1)(**inputs)
    return results if isinstance(results, tuple) else (results,)


def session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def same_as_runtime(expressions, inputs, weights=None, **options):
    model = model_of([f"y{n} = {each}" for n, each in enumerate(expressions)], inputs, **weights or {})
    assert_same(ours(model, inputs), session(model).run(None, inputs), **options)
