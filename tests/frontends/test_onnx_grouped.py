"""Weights that are quantised by block, against ONNX Runtime."""

import numpy as np
import pytest
from helpers import optional
from onnx import TensorProto, helper, numpy_helper

import tilewright as tw

K, N = 72, 20


def model_of(nodes, inputs, weights):
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in inputs.items()
    ]
    output = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    graph = helper.make_graph(
        nodes, "g", declared, [output], [numpy_helper.from_array(x, n) for n, x in weights.items()]
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def agreeing(model, inputs, tolerance=2e-6):
    """The compiled model, once it has given what ONNX Runtime gives when that fuses nothing."""
    ort = optional("onnxruntime")
    options = ort.SessionOptions()
    options.graph_optimization_level, options.intra_op_num_threads = ort.GraphOptimizationLevel.ORT_DISABLE_ALL, 1
    (wanted,) = ort.InferenceSession(model.SerializeToString(), options).run(None, inputs)
    compiled = tw.compile(model, threads=1)
    np.testing.assert_allclose(compiled(**inputs), wanted, rtol=0, atol=tolerance * np.abs(wanted).max())
    return compiled


def workloads_of(compiled):
    return [row["workload"] for row in compiled.kernels()]


def nbits(rng, bits=4, block=32, zeros=None, extra=None, **attributes):
    blocks = -(-K // block)
    weights = {
        "b": rng.integers(0, 256, (N, blocks, block * bits // 8), np.uint8),
        "scales": rng.standard_normal((N, blocks), np.float32),
    }
    if zeros == "packed":
        weights["zeros"] = rng.integers(0, 256, (N, -(-blocks * bits // 8)), np.uint8)
    elif zeros:
        weights["zeros"] = rng.uniform(0, 2**bits, (N, blocks)).astype(np.float32)
    weights |= extra or {}
    names = ["x", *(name if name in weights else "" for name in ("b", "scales", "zeros", "g_idx", "bias"))]
    attributes = {"K": K, "N": N, "bits": bits, "block_size": block} | attributes
    node = helper.make_node("MatMulNBits", names, ["y"], "projection", domain="com.microsoft", **attributes)
    inputs = {"x": rng.standard_normal((1, 3, K), np.float32)}
    return model_of([node], inputs, weights), inputs


@pytest.mark.parametrize(
    ("options", "spec"),
    [
        ({"bits": 2, "block": 16}, "bits=2:group=16"),
        ({"zeros": "packed", "accuracy_level": 4}, "bits=4:group=32:zeros=uint8:block=32"),
        ({"zeros": "float", "block": 128}, "bits=4:group=128:zeros=f32"),
        ({"bits": 8, "zeros": "packed"}, "bits=8:group=32:zeros=uint8"),
    ],
)
def test_matmul_nbits_is_one_kernel_with_its_bias(options, spec):
    rng = np.random.default_rng(0)
    compiled = agreeing(*nbits(rng, extra={"bias": rng.standard_normal(N, np.float32)}, **options))
    assert workloads_of(compiled) == [f"matmul:3x{N}x{K}:{spec}:const:bias"]


@pytest.mark.thorough
def test_one_saved_model_serves_a_range_of_rows(tmp_path):
    model, inputs = nbits(np.random.default_rng(0), accuracy_level=4)
    wanted = agreeing(model, inputs)(**inputs)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "rows"
    tw.compile(model, shapes={"x": (1, range(0, 4), K)}, threads=1).save(tmp_path / "model.tw")
    for rows in range(4):
        np.testing.assert_array_equal(tw.load(tmp_path / "model.tw")(inputs["x"][:, :rows]), wanted[:, :rows])


def test_g_idx_may_reorder_the_blocks():
    rng = np.random.default_rng(0)
    agreeing(*nbits(rng, extra={"g_idx": rng.permutation(np.arange(K, dtype=np.int32) // 32)}))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 3}, "2, 4 or 8 bits"),
        ({"block": 24}, "power of two"),
        ({"K": K + 1}, "does not fit K=73"),
        ({"N": N + 1}, "bytes of type uint8"),
        ({"weight_prepacked": 1}, "packed for a GPU"),
        ({"extra": {"scales": np.ones(7, np.float32)}}, "one for each block"),
        ({"extra": {"zeros": np.ones(7, np.uint8)}}, "zero points .* do not fit"),
        ({"extra": {"g_idx": np.zeros(K, np.int32)}}, "blocks of unequal sizes"),
    ],
)
def test_a_matmul_nbits_that_cannot_run_is_refused_by_name(options, message):
    with pytest.raises(tw.Error, match=f"'projection'.*{message}"):
        tw.compile(nbits(np.random.default_rng(0), **options)[0])


def test_a_head_that_is_tied_to_its_embedding_holds_the_codes_once():
    rng, words, depth = np.random.default_rng(0), 4096, 128
    weights = {
        "table": rng.integers(0, 256, (words, depth // 2), np.uint8),
        "scales": rng.standard_normal((words, depth // 32), np.float32),
        "shape": np.array([words, depth // 32, 16]),
    }
    shared = {"domain": "com.microsoft", "bits": 4, "block_size": 32}
    nodes = [
        helper.make_node("GatherBlockQuantized", ["table", "ids", "scales"], ["x"], **shared),
        helper.make_node("Reshape", ["table", "shape"], ["b"]),
        helper.make_node("MatMulNBits", ["x", "b", "scales"], ["y"], K=depth, N=words, **shared),
    ]
    inputs = {"ids": np.array([[5, words - 1, -2]])}
    assert "constants: 320.0 KiB" in agreeing(model_of(nodes, inputs, weights), inputs).explain()


@pytest.mark.parametrize(("kind", "blocked"), [("int4", 1), ("uint4", 1), ("uint8", 1), ("uint4", 0)])
def test_gather_block_quantized(kind, blocked):
    rng, types = np.random.default_rng(0), optional("ml_dtypes")
    blocks = (N, 5) if blocked else (2, K)
    if kind == "uint8":
        table, zeros = (rng.integers(0, 256, shape, np.uint8) for shape in ((N, K // 2), (N, 3)))
    else:
        table, zeros = (rng.integers(0, 16, shape).astype(getattr(types, kind)) for shape in ((N, K), blocks))
    weights = {"table": table, "scales": rng.standard_normal(blocks, np.float32), "zeros": zeros}
    attributes = {"domain": "com.microsoft", "block_size": 16, "quantize_axis": blocked}
    node = helper.make_node("GatherBlockQuantized", ["table", "ids", "scales", "zeros"], ["y"], **attributes)
    inputs = {"ids": np.array([[0, N - 1], [-3, 7]], np.int32)}
    agreeing(model_of([node], inputs, weights), inputs)


@pytest.mark.parametrize(
    ("kind", "parameters", "attributes", "spec"),
    [
        ("int8", (), {}, "bits=8:zeros=uint8"),
        ("uint8", (N,), {"axis": 0}, "bits=8:zeros=uint8"),
        ("int4", (N, 3), {"axis": 1, "block_size": 32}, "bits=4:group=32:zeros=uint8"),
    ],
)
def test_weights_that_are_dequantised_before_a_gemm_stay_narrow(kind, parameters, attributes, spec):
    rng = np.random.default_rng(0)
    dtype = getattr(optional("ml_dtypes"), kind, kind)
    codes, zeros = (rng.integers(0, 256, shape).astype(dtype) for shape in ((N, K), parameters))
    weights = {"codes": codes, "scales": rng.uniform(1, 2, parameters).astype(np.float32), "zeros": zeros}
    nodes = [
        helper.make_node("DequantizeLinear", ["codes", "scales", "zeros"], ["w"], **attributes),
        helper.make_node("Gemm", ["x", "w", "bias"], ["y"], transB=1),
    ]
    inputs = {"x": rng.standard_normal((2, K), np.float32)}
    compiled = agreeing(model_of(nodes, inputs, weights | {"bias": np.ones(N, np.float32)}), inputs)
    assert workloads_of(compiled) == [f"matmul:2x{N}x{K}:{spec}:const:bias"]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("QOperator", {"is_symmetric": True, "accuracy_level": 4, "op_types_to_quantize": ("MatMul", "Gather")}),
        ("QOperator", {"bits": 8}),
        ("QDQ", {}),
    ],
)
def test_what_onnx_runtimes_quantiser_writes(form, options):
    quantiser, rng = optional("onnxruntime.quantization.matmul_nbits_quantizer"), np.random.default_rng(0)
    nodes = [helper.make_node("Gather", ["table", "ids"], ["x"]), helper.make_node("MatMul", ["x", "w"], ["y"], "m")]
    weights = {"table": rng.standard_normal((N, 96), np.float32), "w": rng.standard_normal((96, N), np.float32)}
    inputs = {"ids": np.array([[3, 1, 4]])}
    config = quantiser.DefaultWeightOnlyQuantConfig(32, quant_format=quantiser.QuantFormat[form], **options)
    process = quantiser.MatMulNBitsQuantizer(model_of(nodes, inputs, weights), algo_config=config)
    process.process()
    assert (
        f"matmul:3x{N}x96:bits={options.get('bits', 4)}:group=32"
        in workloads_of(agreeing(process.model.model, inputs))[-1]
    )
