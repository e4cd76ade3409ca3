"""The operators of language models agree with ONNX Runtime, and a decoder compiles once for all its steps."""

import numpy as np
import pytest
from graphs import onnx_model
from numpy import int32, int64
from onnx import helper
from quantised import as_written, compiled, model_of, normal

import tilewright as tw

ANGLES = np.arange(12)[:, None] * 0.6 ** np.arange(8)
TABLES = {"cos": np.cos(ANGLES).astype("f"), "sin": np.sin(ANGLES).astype("f")}
HEADS = "num_heads = 4, kv_num_heads = 2"


def close(results, wanted):
    for got, expected in zip(results, wanted, strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5, strict=True)


def agreeing(body, inputs, constants, outputs="y"):
    model = model_of(body, inputs, constants, outputs)
    results, specs = compiled(model, inputs)
    close(results, as_written(model, inputs))
    return specs


@pytest.fixture(scope="module")
def decoder():
    """One layer, as ONNX Runtime's model builder writes it."""
    cache = "float[batch, 2, past, 16]"
    text = f"""g (float[batch, tokens, 32] x, int64[batch, total] mask, {cache} keys, {cache} values)
        => (y, new_keys, new_values) {{
        counts = ReduceSum(mask, axes)  last = Sub(counts, axes)  lengths = Cast<to = 6>(last)
        shape = Shape(mask)  columns = Gather(shape, one)  total = Cast<to = 6>(columns)
        n = SimplifiedLayerNormalization(x, gain)
        qkv = MatMul(n, w)
        a, new_keys, new_values = com.microsoft.GroupQueryAttention<{HEADS}, do_rotary = 1>(
            qkv, "", "", keys, values, lengths, total, cos, sin)
        o = MatMul(a, back)
        y = com.microsoft.SkipSimplifiedLayerNormalization(o, x, gain) }}"""
    model = onnx_model(text, 21, axes=int64([1]), one=int64(1), gain=(32,), w=(32, 128), back=(64, 32), **TABLES)
    model.ir_version = 10
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    ours = tw.compile(model, threads=1)
    assert "compiles for each" not in ours.explain()
    return model, ours


def test_a_decoder_grows_its_cache_or_writes_into_it(decoder):
    model, ours = decoder
    grown = [np.zeros((1, 2, 0, 16), "f")] * 2
    keys, values = (np.full((1, 2, 11, 16), np.nan, "f") for _ in range(2))
    for count in (7, 1, 2, 1):
        total = grown[0].shape[2] + count
        x, mask = normal(1, count, 32) + total, np.ones((1, total), int64)
        wanted = as_written(model, {"x": x, "mask": mask, "keys": grown[0], "values": grown[1]})
        y, *grown = ours(x, mask, *grown)
        close([y, *grown], wanted)
        y, *same = ours(x, mask, keys, values, out=[None, keys, values])
        assert same[0] is keys and same[1] is values
        close([y, keys[:, :, :total], values[:, :, :total]], wanted)
    assert ours.explain().count("x attention:") == 1 and "group=2:past" in ours.explain()


def test_each_sequence_of_a_batch_has_its_own_length(decoder):
    model, ours = decoder
    mask = int64([[1] * 6, [1] * 3 + [0] * 3])
    inputs = {"x": normal(2, 1, 32), "mask": mask, "keys": normal(2, 2, 5, 16), "values": normal(2, 2, 5, 16) + 1}
    close(ours(**inputs)[:1], as_written(model, inputs)[:1])


def test_a_length_beyond_the_angles_is_refused(decoder):
    cache = normal(1, 2, 12, 16)
    with pytest.raises(tw.Error, match=r"positions of the GroupQueryAttention node .* from 0 to 11"):
        decoder[1](normal(1, 1, 32), np.ones((1, 13), int64), cache, cache)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("attributes", "more"),
    [
        ("local_window_size = 3, scale = 0.4, do_rotary = 1, rotary_interleaved = 1", 'cos, sin, "", bias'),
        ("softcap = 1.5, do_rotary = 1", 'cos, sin, positions, "", sinks'),
        ("smooth_softmax = 1", '""'),
    ],
)
def test_grouped_attention_takes_each_option(attributes, more):
    body = f"y, k2, v2 = ms.GroupQueryAttention<{HEADS}, {attributes}>(q, k, v, keys, values, last, total, {more})"
    inputs = {"q": normal(1, 2, 128), "k": normal(1, 2, 64), "v": normal(1, 2, 64) - 1}
    inputs |= {"keys": normal(1, 2, 5, 32), "values": normal(1, 2, 5, 32) * 2, "last": int32([6]), "total": int32(7)}
    constants = {"bias": normal(1, 4, 2, 7), "positions": int64([[9, 3]]), "sinks": normal(4)}
    model = model_of(body, inputs, TABLES | constants, "y, k2, v2")
    ours = tw.compile(model, threads=1)
    close(ours(**inputs), as_written(model, inputs))
    for name, wrong in (("total", int32(5)), ("last", int32([7]))):
        with pytest.raises(tw.Error, match=r"(total_sequence_length|seqlens_k) of the GroupQueryAttention node"):
            ours(**inputs | {name: wrong})


@pytest.mark.thorough
def test_rotary_embeddings_and_attention_with_a_past():
    body = """
        q = ms.RotaryEmbedding(x, positions, cos, sin)
        k = ms.RotaryEmbedding<interleaved = 1, num_heads = 1, rotary_embedding_dim = 16>(x, start, cos, sin)
        turned = ms.RotaryEmbedding(past, start, cos, sin)
        y, k2, v2 = ms.MultiHeadAttention<num_heads = 2, unidirectional = 1>(q, k, x, bias, mask, "", turned, past)"""
    inputs = {"x": normal(2, 3, 32), "past": normal(2, 2, 4, 16), "mask": int32([[1] * 7, [0] + [1] * 6])}
    inputs |= {"positions": int64([[4, 5, 6], [11, 0, 2]]), "start": int64([4])}
    specs = agreeing(body, inputs, TABLES | {"bias": normal(96)}, "y, k2, v2")
    assert sum(spec.startswith("attention") for spec in specs) == 1
