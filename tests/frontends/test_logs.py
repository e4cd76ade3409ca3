"""The verbose logs of MKL and oneDNN."""

import itertools
import math
import random
import re
import tracemalloc

import numpy as np
import pytest
from helpers import python

from tilewright.compiler.tasks import read_sources
from tilewright.ir.reference import expectation

P = "0x7ffd0"
SGEMM = f"MKL_VERBOSE SGEMM(T,N,70,30,50,{P},{P},64,{P},50,{P},{P},70) 9.1us CNR:OFF Dyn:1 NThr:1"
EXEC = "onednn_verbose,v1,primitive,exec,cpu"


@pytest.fixture
def read(tmp_path):
    def read_text(text):
        (tmp_path / "calls.log").write_text(text)
        return read_sources(tmp_path / "calls.log")

    return read_text


def counts(tally):
    return {str(workload): count for workload, count in tally.counts.items()}


def matmul_line(problem="24x40:40x56", attributes="", src="ab:", wei="ab:", more="", milliseconds=1):
    tensors = f"src:f32::blocked:{src}:f0 wei:f32::blocked:{wei}:f0 {more}dst:f32::blocked:ab::f0"
    return f"{EXEC},matmul,brg_matmul:avx2,undef,{tensors},{attributes},,{problem},{milliseconds}\n"


def test_mkl_logs_are_column_major(read):
    lines = [
        "matmul:1x1x1 is what the program printed",
        "MKL_VERBOSE oneMKL 2025 Product build for Intel(R) 64 architecture",
        SGEMM,
        f"epoch 3: {SGEMM}",
        f"MKL_VERBOSE DGEMM(N,T,7,5,9,{P},{P},7,{P},5,{P},{P},7) 1us",
        f"MKL_VERBOSE SGEMV(T,7,5,{P},{P},7,{P},1,{P},{P},1) 1us",
        f"MKL_VERBOSE SGEMV(N,7,5,{P},{P},7,{P},1,{P},{P},1) 1us",
        f"MKL_VERBOSE SGEMM_BATCH_STRIDED(T,N,7,5,9,{P},{P},9,63,{P},9,45,{P},{P},7,35,3) 1us",
        f"MKL_VERBOSE SGEMM_BATCH(N,N,{P},{P},{P}) 1us",
        f"MKL_VERBOSE ZGETRF(7,5,{P},7,{P},0) 1us",
        "MKL_VERBOSE SGEMM(T,N,70,3",
    ]
    tally = read("\n".join(lines))
    assert counts(tally) == {
        "matmul:30x70x50:tb": 2,
        "matmul:5x7x9:f64:ta": 1,
        "matmul:5x1x7": 1,
        "matmul:1x7x5": 1,
        "matmul:5x7x9:batch=3:tb": 1,
    }
    assert all(word in note for word, note in zip(("addresses", "ZGETRF", "line 11"), tally.notes(), strict=True))


@pytest.mark.parametrize(
    ("call", "spec", "count"),
    [
        ("ZGEMM(C,N,3,4,5,P,P,6,P,7,P,P,8)", "gemm:4x3x5:c128:tb:conjb:lda=7:ldb=6:ldc=8", 1),
        ("CGEMM_BATCH_STRIDED(N,T,3,4,5,P,P,3,15,P,4,20,P,P,3,12,2)", "gemm:4x3x5:batch=2:c64:ta", 1),
        ("ZGEMV(C,3,4,P,P,6,P,-2,P,P,3)", "gemv:4x3:c128:conja:lda=6:incx=2:incy=3", 1),
        ("CGEMV_BATCH_STRIDED(N,3,4,P,P,3,50,P,1,51,P,P,1,52,2)", "gemv:4x3:c64:ta", 2),
        ("DSYRK_64(U,T,3,4,P,P,6,P,P,8)", "syrk:3x4:f64:lda=6:ldc=8", 1),
        ("SSYRK_BATCH_STRIDED(L,N,3,4,P,P,3,50,P,P,3,51,2)", "syrk:3x4:upper:ta", 2),
        ("ZHERK(U,C,3,4,P,P,4,P,P,3)", "herk:3x4:c128", 1),
        ("SSYMM(L,U,3,4,P,P,6,P,7,P,P,8)", "symm:4x3:right:lda=6:ldb=7:ldc=8", 1),
        ("CHEMM(R,L,3,4,P,P,4,P,3,P,P,3)", "hemm:4x3:c64:upper", 1),
        ("ZTRMM(L,U,C,U,3,4,P,P,6,P,8)", "trmm:4x3:c128:right:ta:conja:unit:lda=6:ldb=8", 1),
        ("DTRSM_BATCH_STRIDED(R,L,C,N,3,4,P,P,4,50,P,3,51,5)", "trsm:4x3:f64:upper:ta", 5),
    ],
)
def test_mkl_logs_give_the_other_routines_at_their_leading_dimensions(read, call, spec, count):
    assert counts(read(f"MKL_VERBOSE {call.replace(',P', f',{P}')} 1us\n")) == {spec: count}


def test_mkl_routines_that_are_empty_or_damaged_are_reported(read):
    calls = [f"DTRSM({flags},{P},{P},4,{P},4)" for flags in ("L,U,N,N,0,4", "L,X,N,N,4,4", "L,U,N,N,9,4")]
    tally = read("\n".join([SGEMM, *(f"MKL_VERBOSE {call} 1us" for call in calls)]))
    assert (tally.counts.total(), tally.skipped.total()) == (1, 3)


def test_onednn_logs_old_and_new(read):
    new, old = "onednn_verbose,v1,primitive,exec,cpu", "dnnl_verbose,exec,cpu"
    plain = "src:f32::blocked:abc::f0 wei:f32::blocked:acb::f0 dst:f32::blocked:abc::f0"
    image = "src:f32::blocked:acdb::f0 wei:f32:a:blocked:Acdb8a::f0 bia:undef::undef::: dst:f32::blocked:acdb::f0"
    lines = [
        "onednn_verbose,v1,info,cpu,isa:Intel AVX2",
        f"{new},reorder,jit:uni,undef,{plain},,,4x5x6,0.1",
        f"{new},matmul,brg,undef,{plain},,,4x5x6:4x6x7,0.1",
        f"{new},matmul,brg,undef,{plain},,,4x5x6:1x6x7,0.1",
        f"onednn_verbose,v1,primitive,create:cache_miss,cpu,matmul,brg,undef,{plain},,,4x5x6:4x6x7,0.1",
        f"{old},matmul,gemm,undef,src_bf16::blocked:ba:f0 wei_bf16::blocked:ab:f0 "
        "bia_f32::blocked:ab:f0_mask2,attr-post-ops:eltwise_relu ,,5x6:6x7:5x7,0.1",
        f"{old},inner_product,gemm,forward_inference,src_f32::blocked:ab:f0 wei_f32::blocked:ab:f0,,,mb3ic8oc9,0.1",
        f"{new},convolution,jit,forward_inference,{image},,alg:direct,g2mb1_ic4oc6_ih9oh5kh3sh2dh1ph2_iw7ow7kw1sw1dw0pw0,0.1",
        f"{new},convolution,jit,backward_data,{image},,alg:direct,mb1_ic4oc6_ih9oh9kh1sh1dh0ph0,0.1",
        f"{new},matmul,brg,undef,{plain},attr-post-ops:eltwise_relu:0.1,,4x5x6:4x6x7,0.1",
        f"{new},pooling,jit,forward_inference,{image},,alg:max,mb1ic4_ih9oh9kh1,0.1",
    ]
    tally = read("\n".join(lines))
    assert counts(tally) == {
        "matmul:5x7x6:batch=4:tb": 1,
        "matmul:20x7x6:tb": 1,
        "matmul:5x7x6:bf16:ta:bias:relu": 1,
        "matmul:3x9x8:tb": 1,
        "conv2d:1x4x9x7:filters=6:kernel=3x1:stride=2x1:pad=2x0:dilation=2x1:groups=2:nhwc": 1,
        "matmul:5x7x6:batch=4:tb:epilogue=where(0<sum,sum,sum*0.1)": 1,
    }
    assert list(tally.skipped) == ["oneDNN's reorder", "oneDNN's convolution (backward)", "oneDNN's pooling"]


@pytest.mark.parametrize("suffix", ["", "_64"])
@pytest.mark.parametrize(
    ("routine", "arguments", "spec"),
    [
        ("SGEMM", "t,n,7,5,9,P,P,9,P,9,P,P,7", "matmul:5x7x9:tb"),
        ("HGEMM", "N,N,7,5,9,P,P,7,P,9,P,P,7", "matmul:5x7x9:f16"),
        ("GEMM_F16F16F32", "N,N,7,5,9,P,P,7,P,9,P,P,7", "matmul:5x7x9:f16"),
        ("GEMM_BF16BF16F32", "N,N,7,5,9,P,P,7,P,9,P,P,7", "matmul:5x7x9:bf16"),
        ("GEMM_S8U8S32", "N,T,F,7,5,9,P,P,7,P,P,5,P,P,P,7,P", "matmul:5x7x9:int8:ta"),
        ("SGEMM_COMPUTE", "P,N,7,5,9,P,9,P,9,P,P,7", "matmul:5x7x9:const"),
        ("DGEMV_BATCH_STRIDED", "N,7,9,P,P,7,63,P,1,9,P,P,1,7,4", "matmul:1x7x9:batch=4:f64"),
        ("SGEMV_BATCH_STRIDED", "N,7,9,P,P,7,0,P,1,9,P,P,1,7,4", "matmul:4x7x9"),
        ("SGEMV_BATCH_STRIDED", "T,7,9,P,P,7,63,P,1,0,P,P,1,9,4", "matmul:36x1x7"),
    ],
)
def test_each_of_mkls_products(read, routine, arguments, spec, suffix):
    addressed = re.sub(r"(?<=,)P", P, arguments)
    assert counts(read(f"MKL_VERBOSE {routine}{suffix}({addressed}) 1us")) == {spec: 1}


@pytest.mark.parametrize(("ta", "shares_a", "shares_b"), list(itertools.product([False, True], repeat=3)))
def test_a_batch_with_a_stride_of_0_shares_that_operand(read, ta, shares_a, shares_b):
    options = ":ta" * ta
    if not shares_a and not shares_b:
        expected = {f"matmul:24x56x40:batch=8{options}": 1}
    elif not shares_a and not ta:
        expected = {"matmul:192x56x40": 1}
    else:
        expected = {f"matmul:24x56x40{options}": 8}
    stride_a, stride_b = 0 if shares_a else 960, 0 if shares_b else 2240
    operands = f"{P},56,{stride_b},{P},40,{stride_a},{P},{P},56,1344"
    assert counts(read(f"MKL_VERBOSE SGEMM_BATCH_STRIDED(N,{'NT'[ta]},56,24,40,{P},{operands},8) 1us")) == expected
    source, weights = (f"acb:{stride_a}x1x24" if ta else f"abc:{stride_a}x40x1"), f"bca:{stride_b}x56x1"
    assert counts(read(matmul_line("8x24x40:8x40x56", src=source, wei=weights))) == expected


def test_broadcast_batches_keep_all_their_arithmetic(read):
    for source, weights in itertools.product(itertools.product((1, 2), (1, 3)), repeat=2):
        problem = "{}x{}x5x6:{}x{}x6x7".format(*source, *weights)
        ((workload, count),) = read(matmul_line(problem, src="abcd:", wei="abcd:")).counts.items()
        assert count * workload.flops == 2 * 5 * 6 * 7 * math.prod(np.broadcast_shapes(source, weights))
        assert workload.batch <= min(math.prod(source), math.prod(weights))


CONVOLUTION = "mb1_g1ic8oc16_ih9oh9kh3sh1dh0ph1_iw9ow9kw3sw1dw0pw1"
PLAIN = "src_f32::blocked:ab:f0 wei_f32::blocked:ab:f0 dst_f32::blocked:ab:f0"


@pytest.mark.parametrize(
    ("line", "spec"),
    [
        (
            "mkldnn_verbose,exec,inner_product,gemm,forward_inference,fsrc:nc fwei:io fbia:x fdst:nc,,mb2ic3oc4,0.5",
            "matmul:2x4x3:bias",
        ),
        (
            f"mkldnn_verbose,exec,convolution,jit_int8:avx2,forward_inference,fsrc:nhwc fbia:undef,,{CONVOLUTION},0,5",
            "conv2d:1x8x9x9:filters=16:kernel=3x3:pad=1:int8:nhwc",
        ),
        (
            f"mkldnn_verbose,exec,convolution,forward_training,fsrc:nChw8c fbia:x,alg:direct,{CONVOLUTION},0.5",
            "conv2d:1x8x9x9:filters=16:kernel=3x3:pad=1:bias",
        ),
        (f"mkldnn_verbose,exec,cpu,inner_product,gemm,forward_training,{PLAIN},,mb2ic3oc4,0.5", "matmul:2x4x3:tb"),
        (
            f"dnnl_verbose,exec,cpu,matmul,gemm,undef,{PLAIN},post_ops:'sum;eltwise_relu;';,,b5m2n4k3,0.5",
            "matmul:2x4x3:batch=5:residual:relu",
        ),
        (f"onednn_verbose,exec,cpu,gemm_api,,undef,{PLAIN},,2x3:3x4,0.5", "matmul:2x4x3"),
        (f"onednn_verbose,1693533460193.3,primitive,exec,gpu:0,matmul,,undef,{PLAIN},,,2x3:3x4,0,5", "matmul:2x4x3"),
        (f"#3: {EXEC},matmul,gemm,undef,{PLAIN},attr-post-ops:eltwise_relu:0:1,,2x3:3x4,5e-01", "matmul:2x4x3:relu"),
    ],
)
def test_each_version_of_onednns_log(read, line, spec):
    tally = read(line)
    assert counts(tally) == {spec: 1}
    assert list(tally.seconds.values()) == [0.0005]


POST_OPS = {
    "eltwise_relu:0.25": lambda x, y: np.where(x > 0, x, 0.25 * x),
    "eltwise_relu:0:0:2": lambda x, y: 2 * np.maximum(x, 0),
    "eltwise_clip:-1:2": lambda x, y: np.clip(x, -1, 2),
    "eltwise_bounded_relu:3": lambda x, y: np.clip(x, 0, 3),
    "eltwise_linear:2:-3": lambda x, y: 2 * x - 3,
    "eltwise_elu:0.5": lambda x, y: np.where(x > 0, x, 0.5 * np.expm1(x)),
    "eltwise_swish:2": lambda x, y: x / (1 + np.exp(-2 * x)),
    "eltwise_logistic": lambda x, y: 1 / (1 + np.exp(-x)),
    "eltwise_soft_relu:1": lambda x, y: np.log1p(np.exp(x)),
    "eltwise_mish": lambda x, y: x * np.tanh(np.log1p(np.exp(x))),
    "eltwise_gelu_tanh": lambda x, y: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "eltwise_hardswish:0.166667:0.5": lambda x, y: x * np.clip(x / 6 + 0.5, 0, 1),
    "eltwise_hardsigmoid:0.2:0.5": lambda x, y: np.clip(0.2 * x + 0.5, 0, 1),
    "eltwise_abs+eltwise_sqrt+eltwise_tanh": lambda x, y: np.tanh(np.sqrt(abs(x))),
    "eltwise_clip:0:1e+06+eltwise_square": lambda x, y: np.maximum(x, 0) ** 2,
    "sum:0.5+eltwise_relu": lambda x, y: np.maximum(x + 0.5 * y, 0),
    "eltwise_relu+binary_sub:f32:3:ab": lambda x, y: np.maximum(x, 0) - y,
    "binary_mul:f32:3": lambda x, y: x * y,
    "binary_max:f32:3": lambda x, y: np.maximum(x, y),
}


@pytest.mark.parametrize("post_ops", POST_OPS)
def test_post_ops_mean_what_onednn_defines(read, post_ops):
    (workload,) = read(matmul_line("2x1:1x9", f"attr-scratchpad:user attr-post-ops:{post_ops}")).counts
    a, b = np.float32([[1], [-0.3]]), np.linspace(-4, 4, 9, dtype=np.float32)[None]
    residual = np.cos(a @ b)
    got = expectation(workload, {"a": a, "b": b, "residual": residual}).value
    np.testing.assert_allclose(got, POST_OPS[post_ops](a @ b, residual), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("mask", "options"), [(2, ":bias"), (0, ":bias"), (3, ":residual"), (1, None)])
def test_an_added_operand_is_known_by_its_mask(read, mask, options):
    as_bias = matmul_line(more=f"bia:f32::blocked:ab::f0_mask{mask} ")
    tally = read(as_bias + matmul_line(attributes=f"attr-post-ops:binary_add:f32:{mask}"))
    assert counts(tally) == ({f"matmul:24x56x40{options}": 2} if options else {})
    assert tally.skipped.total() == (0 if options else 2)


def test_weights_are_constant_if_they_are_packed_once_and_used_often(read):
    pack = f"{EXEC},reorder,jit,undef,src:f32::blocked:ab::f0 dst:f32:p:blocked:AB16b64a::f0,,,96x64,1\n"
    tensors = "src:f32::blocked:ab::f0 wei:f32:p:blocked:AB16b64a::f0 dst:f32::blocked:ab::f0"
    use = f"{EXEC},inner_product,brg,forward_inference,{tensors},,,mb33ic64oc96,1\n"
    assert counts(read(pack * 2 + use * 6)) == {"matmul:33x96x64:const": 6}
    assert counts(read(use + (pack + use) * 5)) == {"matmul:33x96x64:tb": 6}
    assert counts(read(pack.replace("96x64", "96x32") + use * 6)) == {"matmul:33x96x64:tb": 6}


def test_every_call_is_read_or_skipped_with_its_share_of_the_time(read):
    """Each line's time is in milliseconds. Some lines run into the next, as they do when threads share a log."""
    kinds = {
        matmul_line(milliseconds="{}"): None,
        SGEMM.replace("9.1us", "{}ms") + "\n": None,
        f"MKL_VERBOSE SPOTRF(U,4,{P},4,0) {{}}000.0us\n": "SPOTRF",
        f"MKL_VERBOSE SGEMM(N,N,0,4,4,{P},{P},4,{P},4,{P},{P},4) {{}}ms\n": "size of 0",
        f"{EXEC},reorder,jit,undef,{PLAIN},,,16,{{}}\n": "reorder",
        f"onednn_verbose,v1,ukernel,exec,cpu,brgemm,,undef,{PLAIN},,bs:1,2x3:3x4,{{}}\n": "brgemm",
        matmul_line(attributes="attr-post-ops:prelu:2", milliseconds="{}"): "prelu",
    }
    rng = random.Random(0)
    calls = [(rng.choice(list(kinds)), rng.randint(1, 9)) for _ in range(300)]
    lines = [line.format(time).replace("\n", rng.choice(["\n", "\nstep 1, done\n", " "])) for line, time in calls]
    tally = read("".join(lines))
    assert tally.counts.total() == sum(kinds[line] is None for line, _ in calls)
    assert tally.counts.total() + tally.skipped.total() == len(calls)
    for reason in filter(None, kinds.values()):
        times = [time for line, time in calls if kinds[line] == reason]
        (note,) = (note for note in tally.notes() if reason in note)
        assert f"({len(times)}x)" in note and f"({sum(times) / sum(time for _, time in calls):.1%} of" in note


@pytest.mark.parametrize("line", [SGEMM, matmul_line().strip()])
def test_a_line_cut_anywhere_is_never_misread(read, line):
    whole = counts(read(line))
    cuts = [line[:end] for end in range(line.index("SGEMM" if "MKL" in line else ",cpu") + 1, len(line))]
    tally = read("\n".join([line, *cuts]))
    assert counts(tally).keys() == whole.keys()
    assert tally.counts.total() + tally.skipped.total() == 1 + len(cuts)


@pytest.mark.thorough
def test_a_real_log_of_fused_layers_has_the_workloads_that_the_compiler_asks_for(read, monkeypatch):
    import torch
    from torch import nn

    activations = [
        (nn.ReLU(), ("relu", [], "")),
        (nn.GELU(), ("gelu", [], "none")),
        (nn.GELU("tanh"), ("gelu", [], "tanh")),
        (nn.ReLU6(), ("hardtanh", [0.0, 6.0], "")),
        (nn.LeakyReLU(0.1), ("leaky_relu", [0.1], "")),
        (nn.SiLU(), ("swish", [], "")),
        (nn.Hardswish(), ("hardswish", [], "")),
        (nn.Sigmoid(), ("sigmoid", [], "")),
        (nn.Tanh(), ("tanh", [], "")),
    ]
    monkeypatch.setenv("ONEDNN_VERBOSE", "1")
    log = python(f"""
import torch
ops, geometry = torch.ops.mkldnn, ([1, 1], [1, 1], [1, 1], 1)
x = torch.ones(2, 32, 8, 8).to(memory_format=torch.channels_last)
w = ops._reorder_convolution_weight(torch.ones(32, 32, 3, 3), *geometry, [2, 32, 8, 8])
for post_op in {[post_op for _, post_op in activations]}:
    ops._convolution_pointwise(x, w, torch.ones(32), *geometry, *post_op)
""")
    layers = [layer for activation, _ in activations for layer in (nn.Conv2d(32, 32, 3, padding=1), activation)]
    asked = read_sources(nn.Sequential(*layers).eval(), inputs=(torch.ones(2, 32, 8, 8),))
    assert list(counts(read(log))) == [spec for spec in counts(asked) if spec.startswith("conv2d")]


def test_a_log_is_read_as_a_stream(tmp_path):
    log = tmp_path / "long.log"
    log.write_text(f"{SGEMM}\nstep\n" * 30_000)
    tracemalloc.start()
    tally = read_sources(log)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert counts(tally) == {"matmul:30x70x50:tb": 30_000}
    assert peak < log.stat().st_size / 4
