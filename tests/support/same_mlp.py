"""One perceptron, written for each front end."""

import numpy as np


def weights(width, layers=3):
    rng = np.random.default_rng(0)
    return [
        (rng.standard_normal((width, width), "f") / width**0.5, rng.standard_normal(width, "f")) for _ in range(layers)
    ]


def in_arrays(layers, library=np):
    def mlp(x):
        for w, b in layers:
            x = library.maximum(x @ w + b, 0)
        return x

    return mlp


def in_torch(layers):
    import torch

    module = torch.nn.Sequential()
    for w, b in layers:
        module.extend([linear := torch.nn.Linear(*w.shape), torch.nn.ReLU()])
        linear.load_state_dict({"weight": torch.from_numpy(w.T), "bias": torch.from_numpy(b)})
    return module.eval()


def in_onnx(layers, x):
    from onnx import TensorProto, helper, numpy_helper

    nodes, constants = [], []
    for at, (w, b) in enumerate(layers):
        constants += [numpy_helper.from_array(w, f"w{at}"), numpy_helper.from_array(b, f"b{at}")]
        nodes.append(helper.make_node("Gemm", [f"x{at}", f"w{at}", f"b{at}"], [f"y{at}"]))
        nodes.append(helper.make_node("Relu", [f"y{at}"], [f"x{at + 1}"]))
    first, last = (helper.make_tensor_value_info(f"x{at}", TensorProto.FLOAT, x.shape) for at in (0, len(layers)))
    return helper.make_model(helper.make_graph(nodes, "mlp", [first], [last], constants))


def in_linalg(module, *inputs):
    from torch_mlir import fx

    return str(fx.export_and_import(module, *inputs, output_type="linalg-on-tensors"))
