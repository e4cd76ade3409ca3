import gc

import numpy as np
import pytest

import tilewright as tw
from tilewright.targets.host import host_target

RNG = np.random.default_rng(0)
A, B, BIAS = (RNG.standard_normal(shape, np.float32) for shape in ((6, 10), (10, 7), (7,)))
EXPECTED = A.astype(float) @ B + BIAS


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    return tw.compile("matmul:6x7x10:bias", db=tmp_path_factory.mktemp("none") / "none.db")


def unaligned(array):
    view = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    view[...] = array
    assert not view.flags.aligned
    return view


def read_only(array):
    return np.broadcast_to(array.copy(), array.shape)


LAYOUTS = [
    np.copy,
    np.asfortranarray,
    unaligned,
    lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
    lambda x: x[::-1].copy()[::-1],
    lambda x: x.astype(x.dtype.newbyteorder()),
    lambda x: x.view(np.dtype(x.dtype, metadata={"unit": "m"})).copy(),
    lambda x: x.copy().view(np.memmap),
]


@pytest.mark.parametrize("layout", [*LAYOUTS, read_only, memoryview])
def test_any_layout_of_an_input_gives_the_right_answer(kernel, layout):
    np.testing.assert_allclose(kernel(layout(A), layout(B), layout(BIAS)), EXPECTED, atol=1e-5)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_of_out_is_filled_and_returned(kernel, layout):
    out = layout(np.zeros((6, 7), np.float32))
    assert kernel(A, B, BIAS, out=out) is out
    np.testing.assert_allclose(out, EXPECTED, atol=1e-5)


def test_inputs_pass_by_name(kernel):
    np.testing.assert_array_equal(kernel(A, bias=BIAS, b=B), kernel(A, B, BIAS))


def test_a_batch_of_one_keeps_its_axis():
    result = tw.compile("matmul:6x7x10:batch=1")(A[None], B[None])
    np.testing.assert_allclose(result, A[None] @ B[None], atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("arrays", "named", "cause"),
    [
        ((A.T, B, BIAS), {}, r"a of .* shape \(6, 10\), not \(10, 6\)"),
        ((A, B, BIAS[None]), {}, "bias of .* shape"),
        ((A, B.astype(float), BIAS), {}, "b of .* float32, not float64"),
        ((A.view(np.int32), B, BIAS), {}, "not int32"),
        ((None, B, BIAS), {}, "NoneType"),
        (([[1], [2, 3]], B, BIAS), {}, "must be an array"),
        ((np.ma.masked_less(A, 0), B, BIAS), {}, "masked"),
        ((A, B), {}, "bias is missing"),
        ((A, B, BIAS, BIAS), {}, "4 arrays"),
        ((A, B, BIAS), {"a": A}, "twice"),
        ((A, B), {"c": BIAS}, "got 'c'"),
        ((A, B, BIAS), {"out": np.zeros((7, 6), np.float32)}, "out of .* shape"),
        ((A, B, BIAS), {"out": np.zeros((6, 7))}, "out of .* float32"),
        ((A, B, BIAS), {"out": [0]}, "NumPy array"),
        ((A, B, BIAS), {"out": read_only(np.zeros((6, 7), np.float32))}, "read-only"),
    ],
)
def test_a_wrong_call_names_its_cause(kernel, arrays, named, cause):
    with pytest.raises(tw.Error, match=cause):
        kernel(*arrays, **named)


def test_out_may_touch_an_input_but_not_overlap_it(kernel):
    memory = np.zeros(200, np.float32)
    a = memory[42:102].reshape(6, 10)
    a[...] = A
    for start in (0, 102):
        np.testing.assert_allclose(
            kernel(a, B, BIAS, out=memory[start : start + 42].reshape(6, 7)), EXPECTED, atol=1e-5
        )
    for start in (1, 101):
        with pytest.raises(tw.Error, match="overlaps the input a"):
            kernel(a, B, BIAS, out=memory[start : start + 42].reshape(6, 7))
    np.testing.assert_array_equal(a, A)


def test_constants_are_copied_when_compiling():
    b, bias = np.asfortranarray(B), BIAS.copy()
    fixed = tw.compile("matmul:6x7x10:const:bias", constants={"b": b, "bias": bias})
    b[...], bias[...] = 0, 0
    gc.collect()
    np.testing.assert_allclose(fixed(A), EXPECTED, atol=1e-5)


@pytest.mark.parametrize(
    ("spec", "options", "cause"),
    [
        ("matmul:6x7x10:const", {}, "needs the constants b"),
        ("matmul:6x7x10", {"constants": {"b": B}}, "add :const"),
        ("matmul:6x7x10:const", {"constants": {"b": A}}, "shape"),
        ("matmul:1000000x1000000x1000000", {}, "GiB of memory"),
        ("suite:small", {}, "one workload"),
        ("matmul:6x7x10", {"threads": 0}, "threads"),
        ("matmul:6x7x10", {"cache": "warm"}, "hot, cold"),
        (42, {}, "not int"),
    ],
)
def test_a_wrong_request_names_its_cause(spec, options, cause):
    with pytest.raises(tw.Error, match=cause):
        tw.compile(spec, **options)


def test_a_kernel_for_another_machine_refuses_to_run():
    other = "aarch64-neoverse-v1" if host_target().architecture.name == "x86_64" else "x86_64-znver3"
    with pytest.raises(tw.Error, match="cannot run code"):
        tw.compile("matmul:6x7x10", target=other)(A, B)
