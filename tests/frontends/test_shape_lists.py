import tracemalloc

import pytest

import tilewright as tw
from tilewright.compiler.tasks import read_sources

P = "0x7ffd0"
SGEMM = f"MKL_VERBOSE SGEMM(T,N,70,30,50,{P},{P},64,{P},50,{P},{P},70) 9.1us CNR:OFF Dyn:1 NThr:1"


@pytest.fixture
def read(tmp_path):
    def read_text(text, encoding="utf-8"):
        (tmp_path / "shapes").write_bytes(text.encode(encoding))
        return read_sources(tmp_path / "shapes")

    return read_text


def counts(tally):
    return {str(workload): count for workload, count in tally.counts.items()}


def test_suites_and_specs_add_up():
    sizes = {"paper": 17, "paper-layers": 17, "square": 5, "odd": 7, "skinny": 9, "small": 8}
    assert {name: len(read_sources(f"suite:{name}").counts) for name in sizes} == sizes
    assert counts(read_sources(["suite:small", "matmul:8x8x8:f32"]))["matmul:8x8x8"] == 2
    assert "matmul:256x768x768:const:bias:relu" in counts(read_sources("suite:paper-layers"))


def test_specs_one_a_line(read):
    text = "Our layers\n\n# one\nmatmul:2x3x4:bias  # two\nMATMUL:2X3X4:BIAS\n  matmul:5x5x5\n"
    assert counts(read(text)) == {"matmul:2x3x4:bias": 2, "matmul:5x5x5": 1}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        'name,m,n,k,count\nü,16,"1,024",512.0,3\n,16,1024,512,\n',
        "Größen;;;;\r\n\r\nCount; K; N; M; Name\r\n3;512,0;1 024;16;ü\r\n;;;;\r\n1;512;1.024,00;16;\r\n",
        "sep=\t\rM\tN\tK\tName\tcount\r16\t1,024\t512\tü\t4\r",
        "| m | n | k | count | name |\n|---|---|---|---|---|\n| 16 | 1.024E+03 | 512 | 4 | ü |\n",
        'workload,count,name\nmatmul:16x1024x512,2,"ü"\nworkload,count,name\n# more\nmatmul:16x1024x512,2\n',
    ],
)
def test_tables_as_people_save_them(read, text, encoding):
    tally = read(text, encoding)
    assert counts(tally) == {"matmul:16x1024x512": 4}
    assert list(tally.names.values()) == [["ü"]]


@pytest.mark.parametrize(
    "text",
    [
        "Shapes from the MKL_VERBOSE run\nm,n,k,dtype\n8,8,8,f64 # note\n#old,1,2\n",
        "matmul:8x8x8:f64  # seen in MKL_VERBOSE output\n",
        "#,m,n,k,dtype,notes\n1,8,8,8,f64\n,,,,,see above\nTotal,8,8,8\n",
        "```\nworkload,dtype\nmatmul:8x8x8,double\n```\n",
        "workload,m,n,k,dtype\nbert,8,8,8,f64\n",
        "--dt=f32:s8 8x8:8x8\n--dt=f64 8x8:8x8\n--dir=BWD_W mb8ic8oc8\n",
    ],
)
def test_what_surrounds_the_shapes_is_not_counted(read, text):
    assert counts(read(text)) == {"matmul:8x8x8:f64": 1}


def test_optional_columns(read):
    tally = read("m,n,k,batch,dtype,tb,owner\n2,3,4,5,Float64,yes,x\n2,3,4,1,fp16,,y\n")
    assert counts(tally) == {"matmul:2x3x4:batch=5:f64:tb": 1}
    assert "fp16" in tally.notes()[0] and "owner" in tally.notes()[1]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("m,n,k\n1,2,3\n16,1,024,512\n", "line 3.*4 cells"),
        ("m,n,k,count\n16,1,024,512\n", "line 2.*part of a number"),
        ("m;n;k\n16;1.024;512\n", "line 2.*ambiguous"),
        ("m;n;k\n16;1,000;512\n", "line 2.*ambiguous"),
        ("m,n,k\n16,1.02E+03,512\n", "line 2.*whole number"),
        ("m,n,k\n\n16,2.5,3\n", "line 3.*whole number"),
        ("m,n,k\n16,,3\n", "line 2.*n is empty"),
        ("m,n,k\n16,0,3\n", "line 2.*size N"),
        ('m,n,k,name\n1,2,3,"open\n4,5,6,x\n', "quote"),
        ("m,n,k,dtype\n1,2,3,complex\n", "line 2.*dtype"),
        ("m,n,k,M\n1,2,3,4\n", "line 1.*twice"),
        ("1,2,3\n4,5,6\n", "line 1.*cannot tell"),
        ("matmul:1x2x3\nmatmul:1x2\n", "line 2.*3 sizes"),
        ("matmull:1x2x3\nmatmul:1x2x3\n", "line 1"),
        ("matmul:1x2x3\noops\n", "line 2.*not a shape"),
        ("matmul 128x768x768\nmatmul:1x2x3\n", "line 1"),
        ("m,n,k,\n1,536,512,512,\n", "line 2.*cells"),
        ("workload,dtype\nmatmul:1x2x3:f64,f32\n", "line 2.*exclude"),
        ("m,n,k\n2\u00b9\u2070,2,3\n", "line 2.*whole number"),
        ("4x5:6x7\n", "line 1.*do not match"),
        ("# nothing\n", "no workloads"),
        ("\x89PNG\0\0\1" * 9, "not a text file"),
        ("x" * (2 << 20), "longer than"),
    ],
    ids=lambda value: value[:24].encode("unicode_escape").decode(),
)
def test_a_bad_or_ambiguous_row_is_named_by_line(read, text, cause):
    with pytest.raises(tw.Error, match=cause):
        read(text)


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
        f"MKL_VERBOSE ZGEMM(N,N,7,5,9,{P},{P},7,{P},9,{P},{P},7) 1us",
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
    assert all(word in note for word, note in zip(("addresses", "ZGEMM", "line 11"), tally.notes(), strict=True))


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
    }
    assert len(tally.notes()) == 3


def test_tunableop_files(read):
    tally = read(
        "Validator,PT_VERSION,2.5.0\n"
        "GemmTunableOp_float_TN,tn_70_30_50_ld_50_50_70,Gemm_Rocblas_1,0.03\n"
        "GemmStridedBatchedTunableOp_double_NT,nt_7_5_9_B_4_ld_7_5_7\n"
        "GemmAndBiasTunableOp_BFloat16_NN,nn_7_5_9\n"
        "GemmTunableOp_Half_NN,nn_7_5_9\n"
    )
    assert list(counts(tally)) == ["matmul:30x70x50:tb", "matmul:5x7x9:batch=4:f64:ta", "matmul:5x7x9:bf16:bias"]
    assert "Half" in tally.notes()[0]


def test_benchdnn_files(read):
    tally = read('# a\n10x20:20x30n"up proj*4" 3x4x5:3x5x6_n"b"\nic8ih12oc4oh12kh3n"c*2"\n--dt=bf16 mb5ic6oc7\n')
    assert counts(tally) == {
        "matmul:10x30x20": 4,
        "matmul:4x6x5:batch=3": 1,
        "conv2d:2x8x12x12:filters=4:kernel=3x3:pad=1": 2,
        "matmul:5x7x6:bf16:tb": 1,
    }
    assert list(tally.names.values()) == [["up proj"], ["b"], ["c"]]


def test_a_log_is_read_as_a_stream(tmp_path):
    log = tmp_path / "long.log"
    log.write_text(f"{SGEMM}\nstep\n" * 30_000)
    tracemalloc.start()
    tally = read_sources(log)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert counts(tally) == {"matmul:30x70x50:tb": 30_000}
    assert peak < log.stat().st_size / 4
