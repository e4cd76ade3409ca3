"""Text from older and newer releases of MLIR compiles with whichever release is installed."""

import math

import ml_dtypes
import numpy as np
import pytest
from helpers import optional

import tilewright as tw

optional("iree.compiler")
A, B = np.random.default_rng(0).uniform(0.5, 4, (2, 2, 3)).astype("f")
T = "tensor<2x3xf32>"
ONE, TWO, OUT = f"ins(%a : {T})", f"ins(%a, %b : {T}, {T})", f"outs(%e : {T}) -> {T}"

UNARY = {
    **{
        name: getattr(np, name)
        for name in ["exp", "log", "abs", "ceil", "floor", "reciprocal", "round", "sqrt", "square", "tanh"]
    },
    **{"negf": np.negative, "rsqrt": lambda x: x**-0.5, "erf": np.vectorize(math.erf)},
}
BINARY = {"add": A + B, "sub": A - B, "mul": A * B, "div": A / B, "powf": A**B}
BINARY |= {"max": np.maximum(A, B), "min": np.minimum(A, B)}
OPERATIONS = {
    **{f"linalg.{name} {ONE} {OUT}": function(A) for name, function in UNARY.items()},
    **{f"linalg.{name} {TWO} {OUT}": value for name, value in BINARY.items()},
    f'linalg.sub {{note = "x"}}\n ins(%a, %s : {T}, f32)\n {OUT}': A - 2,
    f"linalg.select ins(%c, %a, %b : tensor<2x3xi1>, {T}, {T}) {OUT}": np.where(A < B, A, B),
    f"linalg.elemwise_unary {ONE} {OUT}": np.exp(A),
    f"linalg.elemwise_binary {{fun = #linalg.binary_fn<max_signed>}} ins(%a, %s : {T}, f32) {OUT}": np.maximum(A, 2),
    f"linalg.elementwise kind=#linalg.elementwise_kind<mul> {TWO} {OUT}": A * B,
    f"linalg.elementwise <div> {TWO} {OUT}": A / B,
    f"linalg.map {TWO} outs(%e : {T}) (%x: f32, %y: f32) {{ linalg.yield %y : f32 }}": B,
    f"linalg.map {ONE} outs(%e : {T}) (%x: f32, %y: f32) {{ linalg.yield %x : f32 }}": A,
    f""""linalg.add"(%a, %b, %e) <{{operandSegmentSizes = array<i32: 2, 1>}}> ({{ ^bb0(%x: f32, %y: f32, %z: f32):
        %sum = arith.addf %x, %y : f32
        linalg.yield %sum : f32 }}) : ({T}, {T}, {T}) -> {T}""": A + B,
    f"bufferization.alloc_tensor() copy(%b) : {T}": B,
}


def function_of(operations):
    names, types = ", ".join(f"%r{n}" for n in range(len(operations))), ", ".join([T] * len(operations))
    body = "\n".join(f"%r{n} = {each}" for n, each in enumerate(operations))
    return f"""func.func @main(%a: {T}, %b: {T}) -> ({types}) {{
      %e = tensor.empty() {{note = "not a copy"}} : {T}
      %s = arith.constant 2.0 : f32
      %c = arith.cmpf olt, %a, %b : {T}
      {body}
      return {names} : {types}
    }}"""


def test_every_spelling_of_an_elementwise_operation_is_read():
    results = tw.compile(function_of(OPERATIONS), threads=1)(A, B)
    for result, (text, wanted) in zip(results, OPERATIONS.items(), strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-6, err_msg=text)


def test_a_mistake_after_an_older_spelling_keeps_its_line():
    with pytest.raises(tw.Error, match="line 8"):
        tw.compile(function_of([f"linalg.add\n{TWO}\n{OUT}", f"linalg.nothing {ONE} {OUT}"]))


def test_constants_of_a_type_that_numpy_lacks_are_read():
    values = np.linspace(-3, 3, 200).astype(ml_dtypes.bfloat16)
    short, long = tw.compile(f"""func.func @main() -> (tensor<3xbf16>, tensor<200xbf16>) {{
      %short = arith.constant dense<[1.5, 0xFF80, -2.0]> : tensor<3xbf16>
      %long = arith.constant dense<"0x{values.tobytes().hex()}"> : tensor<200xbf16>
      return %short, %long : tensor<3xbf16>, tensor<200xbf16>
    }}""")()
    assert short.tolist() == [1.5, -math.inf, -2] and long.tobytes() == values.tobytes()
