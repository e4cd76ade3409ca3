"""The fused operators of ONNX Runtime's optimiser agree with ONNX Runtime."""

import numpy as np
import pytest
from numpy import float32 as f32
from numpy import int8, int32, uint8
from quantised import as_written, codes, compiled, model_of, normal, scales


def agreeing(body, inputs, constants, outputs="y"):
    model = model_of(body, inputs, constants, outputs)
    results, specs = compiled(model, inputs)
    for got, wanted in zip(results, as_written(model, inputs), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5, strict=True)
    return specs


def test_a_quantised_encoder_has_integer_projections_and_a_fused_attention():
    body = """
        e, lengths = ms.QEmbedLayerNormalization(
            ids, kinds, words, places, segments, gamma, beta, mask, s, s, s, s, s, z, z, z, z, z)
        q, sq, zq = DynamicQuantizeLinear(x)
        a = ms.QAttention<num_heads = 2>(q, w, bias, sq, sw, lengths, zq, zw)
        n = ms.SkipLayerNormalization(a, e, row, row, row)
        y = ms.BiasGelu(n, row)"""
    constants = {"words": codes(uint8, 9, 8), "places": codes(uint8, 7, 8), "segments": codes(uint8, 2, 8)}
    constants |= {"gamma": codes(uint8, 8), "beta": codes(uint8, 8, seed=1), "s": f32(0.01), "z": uint8(120)}
    constants |= {"w": codes(int8, 8, 24, bits=7), "sw": scales(0.01, 24), "zw": codes(int8, 24, bits=3)}
    inputs = {"ids": codes(uint8, 2, 5, bits=3).astype(int32), "kinds": codes(uint8, 2, 5, bits=1).astype(int32)}
    inputs |= {"mask": int32([[1, 1, 1, 0, 0], [1] * 5]), "x": normal(2, 5, 8)}
    specs = agreeing(body, inputs, constants | {"bias": normal(24), "row": normal(8)})
    assert sum(spec.startswith("matmul:10x8x8:uint8") for spec in specs) == 3
    assert sum(spec.startswith("attention") for spec in specs) == 1


@pytest.mark.thorough
@pytest.mark.parametrize(
    "mask",
    [int32([8, 7, 1, 0]), int32([[1, 0, 1, 1, 1, 1, 1, 1]] * 2), 1 - np.eye(8, dtype=int32)[None, 3:].repeat(2, 0)],
)
def test_attention_takes_a_past_and_each_kind_of_mask(mask):
    body = "y, present = ms.Attention<num_heads = 2, unidirectional = 1>(x, w, bias, mask, past)"
    inputs = {"x": normal(2, 5, 8), "mask": mask, "past": normal(2, 2, 2, 3, 4)}
    agreeing(body, inputs, {"w": normal(8, 24) / 3, "bias": normal(24)}, "y, present")


@pytest.mark.thorough
def test_the_other_float_operators():
    body = """
        e, lengths = ms.EmbedLayerNormalization(ids, "", words, places, "", row, row, ids)
        f = ms.FastGelu(e, row)  g = ms.Gelu(f)  h = ms.QuickGelu(g)
        y = ms.FusedMatMul<transB = 1, alpha = 0.3>(h, e)"""
    constants = {"words": normal(2, 8), "places": normal(7, 8), "row": normal(8)}
    agreeing(body, {"ids": int32([[1, 1, 0]])}, constants, "y, lengths")
