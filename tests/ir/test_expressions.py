import pickle
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from tilewright.ir.evaluate import evaluate
from tilewright.ir.expr import axis
from tilewright.ir.indexing import affine
from tilewright.ir.nest import Nest
from tilewright.ir.reference import agrees, expectation, reference
from tilewright.ir.samples import sample_inputs
from tilewright.ir.spec import parse_spec

X = "loops:3x4:x=f32[3,4]:out="


@pytest.mark.parametrize(
    ("written", "canonical"),
    [
        ("( x[i, j] * 2.50 ) + 1", "x[i,j]*2.5+1"),
        ("x[i,1+j*2-j]-(x[0,0]-1)", "x[i,j+1]-(x[0,0]-1)"),
        ("where(x[i,j]>0,1.,-0.)", "where(0<x[i,j],f32(1),f32(-0.0))"),
        ("exp(x[i,j])/(1+exp(x[i,j]))", "t0=exp(x[i,j]);t0/(1+t0)"),
        ("x[(4*i+j)//4,(4*i+j)%4]", "x[i,j]"),
        ("m=max(x[i,r],r=4);x[i,j]-m", "x[i,j]-max(x[i,r],r=4)"),
    ],
)
def test_an_expression_has_one_spelling(written, canonical):
    workload = parse_spec(X + written)
    assert str(workload) == X + canonical
    assert parse_spec(X + canonical) == workload == pickle.loads(pickle.dumps(workload))


def test_an_epilogue_is_spelled_with_options_where_they_can():
    assert str(parse_spec("matmul:2x3x4:epilogue=relu(sum+bias+residual)")) == "matmul:2x3x4:bias:residual:relu"
    workload = parse_spec("matmul:2x3x4:const:epilogue=sum*bias2+residual")
    assert [(x.name, x.shape, x.constant) for x in workload.inputs[2:]] == [
        ("bias2", (3,), True),
        ("residual", (2, 3), False),
    ]


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        (X + "y[i]", "'y' is unknown"),
        (X + "x[i]", "takes 2 indices"),
        (X + "x[i,0.5]", "not a value of type int64"),
        (X + "x[i,j]+i", "both f32 and int64"),
        (X + "x[i,j]//2", "floordiv does not take f32"),
        (X + "max(x[i,j],0)", "is a reduction"),
        (X + "x[i,r]+sum(x[i,r],r=4)", "outside its reduction"),
        (X + "sum(x[r,j],r=3)+sum(x[i,r],r=4)", "two meanings"),
        (X + "x[i,j].real", "not part of the notation"),
        (X + "__import__('os')", "no function"),
        (X + "x[i,", "cannot read"),
        (X + "x[i,j]" + "*3" * 500, "nested"),
        (X + "(" * 900 + "x[i,j]" + ")" * 900, "cannot read|nested"),
        (X + "x[i,99999999999999999*j]", "beyond"),
        (X + "x[i,j]*" + "9" * 400, "too large"),
        (X + "f32(1)", "x is not used"),
        (X + "sum(x[0,0],a=99999999,b=99999999)", "too long"),
        ("loops:3:x=float[3]:out=x[i]", "declare the input"),
        ("loops:3:i=f32[3]:out=i", "cannot name"),
        ("loops:3", "needs a result"),
        ("matmul:2x3x4:epilogue=bias", "does not use sum"),
        ("matmul:2x3x4:epilogue=sum<0", "not bool"),
        ("matmul:2x3x4:epilogue=sum+pad(bias,0)", "elementwise"),
        ("matmul:2x3x4:relu:epilogue=sum", "replaces"),
        ("matmul:2x3x4:int8:gelu", "floating-point"),
        ("softmax:2x3:int8", "floating-point"),
        ("layernorm:2x3:eps=x", "must be a number"),
        ("attention:1x2x3x4:causal:mask", "exclude"),
        ("attention:1x2x3x4:mask=1x3x3x3", "must have the shape"),
        ("conv2d:1x3x4x4:filters=8:kernel=1:layout=nchw8c", "multiples of 8"),
        ("conv2d:1x3x4x4:filters=8:kernel=1:pad=1x2x3", "TOPxLEFT"),
    ],
)
def test_a_bad_spec_names_its_cause(spec, cause):
    with pytest.raises(tw.Error, match=cause):
        parse_spec(spec)


PIECES = [
    "x[i,j]",
    "x[",
    "i",
    "j",
    "r",
    "]",
    "(",
    ")",
    ",",
    "+",
    "-",
    "*",
    "/",
    "<",
    "&",
    "~",
    "2",
    ".5",
    "nan",
    ";",
    "t=",
    "t",
]


@settings(derandomize=True, database=None, deadline=None, max_examples=600)
@given(
    st.lists(
        st.sampled_from([*PIECES, "sum(", ",r=4)", "where(", "pad(", "int8(", "bits(", "exp(", "'", "\0"]), max_size=9
    )
)
def test_any_text_is_an_expression_or_a_user_error(pieces):
    try:
        workload = parse_spec(X + "x[i,j]" + "".join(pieces))
    except tw.Error as error:
        assert str(error).startswith("bad spec")
    else:
        assert parse_spec(str(workload)) == workload


def test_a_deeply_shared_expression_stays_small():
    workload = parse_spec(X + "a0=x[i,j];" + "".join(f"a{n + 1}=a{n}*a{n};" for n in range(80)) + "a80")
    assert len(str(workload)) < 1500
    assert (tw.compile(str(workload))(np.ones((3, 4), "f")) == 1).all()


def test_tidying_an_index_keeps_its_value_and_its_bounds_hold():
    rng, i, j = random.Random(0), axis("i", 6), axis("j", 5)
    for _ in range(200):
        index = rng.randint(-6, 12) * i + rng.randint(-2, 3) * j + rng.randint(-9, 9)
        for _ in range(2):
            index = rng.choice([index // rng.randint(1, 6), index % rng.randint(1, 12), 3 * index - j])
        values, form = evaluate(Nest((i, j), index), {}), affine(index)
        np.testing.assert_array_equal(evaluate(Nest((i, j), form.expr), {}), values)
        assert form.bounds[0] <= values.min() and values.max() <= form.bounds[1]


def test_the_evaluator_agrees_with_plain_numpy():
    x = np.arange(12, dtype="f").reshape(3, 4)
    cases = {
        "x[i,3-j]": x[:, ::-1],
        "pad(x[i-1,j],9)": np.vstack([np.full(4, 9), x[:2]]),
        "sum(where(r<=j,x[i,r],0),r=4)": x.cumsum(axis=1),
        "x[i,j]-max(x[r,j],r=3)": x - x.max(axis=0),
    }
    for text, expected in cases.items():
        np.testing.assert_array_equal(reference(parse_spec(X + text), {"x": x}), expected)


def test_convolution_matches_its_definition():
    workload = parse_spec("conv2d:1x4x5x6:filters=6:kernel=2x3:stride=2x1:pad=1x2x0x1:dilation=1x2:groups=2:bias")
    inputs, expected = sample_inputs(workload), np.zeros(workload.output.shape)
    for (_, f, p, q), (c, r, s) in ((at, tap) for at in np.ndindex(expected.shape) for tap in np.ndindex(2, 2, 3)):
        if 0 <= (h := 2 * p + r - 1) < 5 and 0 <= (w := q + 2 * s - 2) < 6:
            expected[0, f, p, q] += float(inputs["x"][0, f // 3 * 2 + c, h, w]) * float(inputs["w"][f, c, r, s])
    np.testing.assert_allclose(reference(workload, inputs), expected + inputs["bias"][:, None, None])


@pytest.mark.parametrize(
    "spec",
    [
        "softmax:9x70",
        "layernorm:9x70",
        "attention:1x2x30x16",
        X + "tanh(x[i,j])/sum(exp(where(r<=i,x[i,r],-inf)-1),r=4)",
    ],
)
def test_the_tolerance_admits_rounding_and_little_more(spec):
    workload = parse_spec(spec)
    expected = expectation(workload, sample_inputs(workload))
    assert agrees(expected.value.astype("f"), expected).all()
    assert not agrees((expected.value * (1 + 5e-5)).astype("f"), expected).all()
    assert not agrees(np.full(workload.output.shape, np.nan, "f"), expected).any()
