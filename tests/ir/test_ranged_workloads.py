import pickle

import pytest

from tilewright.ir.dtypes import F32
from tilewright.ir.errors import SpecError
from tilewright.ir.formula import at, loops
from tilewright.ir.graph import Tensor
from tilewright.ir.indexing import guards, offset
from tilewright.ir.matmul import Matmul
from tilewright.ir.sizes import Symbol
from tilewright.ir.spec import parse_spec

batch, length, past = (each.size for each in (Symbol("batch", 1, 4), Symbol("length", 1, 512), Symbol("past", 0)))


@pytest.mark.parametrize(
    "spec",
    [
        "matmul:1..512x768x768:const:bias",
        "matmul:1..x64x0..9:batch=2..8",
        "matmul:s0xs0x64:s0=1..512",
        "conv2d:1..8x3x8x8:filters=4:kernel=3x3",
        "layernorm:1..512x384",
        "attention:1..4x12x1..512x64",
        "attention:1x12x1..512x64:keys=s1:mask=1x1x1xs1:s1=1..",
        "loops:s0x4:s0=1..9:x=f32[4,s0]:out=x[j,i]*f32(s0)",
        "loops:4:s0=0..9:s1=1..3:x=f32[s0+s1,4]:out=sum(x[r+s0,i],r=s1)/f32(size(s0*s1+1))",
        "loops:max(5,s0)x2:s0=1..9:x=f32[min(4,s0),2]:out=x[i,j]",
    ],
)
def test_a_spec_with_ranges_reads_back_as_it_is_spelled(spec):
    workload = parse_spec(spec)
    assert str(workload) == spec
    assert pickle.loads(pickle.dumps(workload)) == workload == workload.generic()[0]
    assert not workload.typical.symbols


@pytest.mark.parametrize(
    ("spec", "complaint"),
    [
        ("matmul:9..1x4x4", "must run upwards"),
        ("matmul:s0x4x4", "has no range"),
        ("matmul:4x4x4:s0=1..9", "not used"),
        ("matmul:s0-5x4x4:s0=1..9", "must be positive"),
        ("conv2d:1x1..4x8x8:filters=4:kernel=3", "channels"),
        ("gemm:1..4x4x4", "whole number"),
    ],
)
def test_a_bad_range_is_explained(spec, complaint):
    with pytest.raises(SpecError, match=complaint):
        parse_spec(spec)


def test_a_key_does_not_depend_on_how_a_size_came_about():
    generic, values = Matmul(batch * length, 8, 8).generic()
    assert (str(generic), values) == ("matmul:1..2048x8x8", (batch * length,))
    assert generic.at({"s0": 7}) == Matmul(7, 8, 8) == parse_spec("matmul:7..7x8x8")


def test_a_nest_joins_the_symbols_that_are_only_ever_multiplied():
    x = Tensor.input((batch, length, 8), F32)
    generic, values = loops((8, batch, length), lambda k, b, s: at(x, b, s, k)).node.workload.generic()
    assert (str(generic), values) == ("loops:8xs0:s0=1..2048:x0=f32[s0,8]:out=x0[j,i]", (batch * length,))


def test_indices_stay_affine_and_unguarded_over_run_time_strides():
    x = Tensor.input((batch, past + length, 3, 8), F32)
    element = loops((batch, 3, length, 8), lambda b, h, s, d: at(x, b, s + past, h, d)).node.workload.nest.value
    assert offset(element).is_plain
    assert not guards(element)
    assert len(element.arguments) == 4
