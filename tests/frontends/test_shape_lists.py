import re

import pytest

import tilewright as tw
from tilewright.compiler.tasks import read_sources
from tilewright.frontends.lists.specs import listed_workload
from tilewright.ir.dtypes import DTYPES
from tilewright.ir.spec import parse_spec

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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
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
    assert list(tally.names.values()) == [[r"\xfc" if encoding == "cp1252" else "ü"]]


@pytest.mark.parametrize(
    "text",
    [
        "Shapes from the MKL_VERBOSE run\nm,n,k,dtype\n8,8,8,f64 # note\n#old,1,2\n",
        "matmul:8x8x8:f64  # seen in MKL_VERBOSE output\n",
        "#,m,n,k,dtype,notes\n1,8,8,8,f64\n,,,,,see above\nTotal,8,8,8\n",
        "```\nworkload,dtype\nmatmul:8x8x8,double\n```\n",
        "workload,m,n,k,dtype\nbert,8E+00,8,8,f64\n",
        "--dt=f32:s8 8x8:8x8\n--dt=f64 8x8:8x8\n--dir=BWD_W mb8ic8oc8\n",
    ],
)
def test_what_surrounds_the_shapes_is_not_counted(read, text):
    assert counts(read(text)) == {"matmul:8x8x8:f64": 1}


def test_optional_columns(read):
    tally = read("m,n,k,batch,dtype,tb,owner\n2,3,4,5,Float64,yes,x\n2,3,4,1,fp16,,y\n")
    assert counts(tally) == {"matmul:2x3x4:batch=5:f64:tb": 1, "matmul:2x3x4:f16": 1}
    assert "owner" in tally.notes()[0]


def test_every_spelling_of_every_type_is_read_or_reported(read):
    for dtype in DTYPES.values():
        spellings = [dtype.name, f"torch.{dtype.numpy_name}", *map(str.upper, dtype.aliases)]
        tally = read("m,n,k,dtype\n" + "".join(f"2,3,4,{spelling}\n" for spelling in spellings))
        read_as = [(workload.dtype, count) for workload, count in tally.counts.items()]
        assert read_as == ([(dtype, len(spellings))] if dtype.is_operator_type else [])
        assert tally.counts.total() + tally.skipped.total() == len(spellings)


@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_row_that_begins_with_a_hash_is_read_or_reported(read, delimiter):
    names = ["#REF!", "#N/A", "#NAME?", "#DIV/0!", "#VALUE!", "#BEZUG!", "#NV", "#¡REF!", "#######", "#12"]
    lines = ["name,m,n,k", *(f"{name},8,8,8" for name in names), "# a remark, in 3 parts", "#old,4,4,4", "#######"]
    tally = read("\n".join(lines).replace(",", delimiter))
    assert counts(tally) == {"matmul:8x8x8": len(names)}
    (note,) = tally.notes()
    assert "line 13: a row that begins with #" in note


def test_rows_that_are_left_out_are_reported(read):
    tally = read("m,n,k,count\n8,8,8,2\n#4,4,4,1\n5,5,5,0\n")
    assert counts(tally) == {"matmul:8x8x8": 2}
    assert [note.split("line ")[1][0] for note in tally.notes()] == ["3", "4"]
    assert "#REF!" in read("matmul:8x8x8\n#REF!\n").notes()[0]


@pytest.mark.parametrize("mark", ["\xa0", "\u2019"])
def test_digits_grouped_in_windows_1252(read, mark):
    assert counts(read(f"m\xa0;n;k\n1{mark}024;2\xa0;3\n", "cp1252")) == {"matmul:1024x2x3": 1}
    with pytest.raises(tw.Error, match="whole number"):
        read("m;n;k\n1\u2013128;2;3\n", "cp1252")


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32", "utf-32-be"])
@pytest.mark.parametrize("text", ["m,n,k\n1,2,3\n", "\r\nmatmul:1x2x3\r\n", f"\n{SGEMM}\n"])
def test_an_encoding_that_is_not_read_is_refused_with_a_remedy(read, text, encoding):
    with pytest.raises(tw.Error, match=r"save .* as UTF-8"):
        read(text, encoding)


@pytest.mark.parametrize(
    ("text", "is_stated"),
    [
        ("m,n,k,count\n30,70,50,1\n", True),
        ("matmul:30x70x50\nmatmul:30x70x50\n", True),
        ('30x50:50x70n"a*1"\n', True),
        (SGEMM, True),
        ("m,n,k\n30,70,50\n", False),
        ("matmul:30x70x50\n", False),
        ("GemmTunableOp_float_NN,nn_70_30_50\n", False),
        ("matmul:30x70x50  # missed with --target host --threads 1 --cache hot\n" * 2, False),
    ],
)
def test_a_count_is_stated_only_where_the_file_gives_one(read, text, is_stated):
    tally = read(text)
    assert tally.stated == (set(tally.counts) if is_stated else set())
    assert not read_sources(["suite:small", "matmul:8x8x8"]).stated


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
        ("m,n,k\n#REF!,2,3\n", "line 2.*whole number"),
        ("m,n,k,M\n1,2,3,4\n", "line 1.*twice"),
        ("Gemm Tunable Op,tn_7_5_9\nGemmTunableOp_float_NN,nn_7_5_9\n", "line 1.*cannot tell"),
        ("m,n,k\n1E+03,2,3\n", "line 2.*whole number"),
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


def test_tunableop_files(read):
    tally = read(
        "Validator,PT_VERSION,2.5.0\n"
        "GemmTunableOp_float_TN,tn_70_30_50_ld_50_50_70,Gemm_Rocblas_1,0.03\n"
        "GemmStridedBatchedTunableOp_double_NT,nt_7_5_9_B_4_ld_7_5_7\n"
        "GemmAndBiasTunableOp_BFloat16_NN,nn_7_5_9\n"
        "GemmTunableOp_Half_NN,nn_7_5_9\n"
        "GemmStridedBatchedTunableOp_float_NN,nn_7_5_9_B_4,[BLAS_PARAMS]: - { stride_a: 0, stride_b: 45, M: 7 }\n"
        "GemmTunableOp_c10::complex<float>_NN,nn_7_5_9,Default,0.01\n"
    )
    assert list(counts(tally)) == [
        "matmul:30x70x50:tb",
        "matmul:5x7x9:batch=4:f64:ta",
        "matmul:5x7x9:bf16:bias",
        "matmul:5x7x9:f16",
        "matmul:20x7x9",
    ]
    assert tally.notes() == ["skipped (1x): TunableOp's Gemm in c10::complex<float> (25.0% of the logged time)"]


def test_benchdnn_files(read):
    tally = read('# a\n10x20:20x30n"up proj*4" 3x4x5:3x5x6_n"b"\nic8ih12oc4oh12kh3n"c*2"\n--dt=bf16 mb5ic6oc7\n')
    assert counts(tally) == {
        "matmul:10x30x20": 4,
        "matmul:4x6x5:batch=3": 1,
        "conv2d:2x8x12x12:filters=4:kernel=3x3:pad=1": 2,
        "matmul:5x7x6:bf16:tb": 1,
    }
    assert list(tally.names.values()) == [["up proj"], ["b"], ["c"]]


@pytest.mark.parametrize(
    ("text", "spec"),
    [
        ("--cfg=bf16bf16f32 2x3:3x4", "matmul:2x4x3:bf16"),
        ("--dt=u8:s8:s32 \\\n m2n4k3", "matmul:2x4x3:int8"),
        ("--attr-post-ops=add:f32:per_oc+sum+relu 2x3:3x4", "matmul:2x4x3:bias:residual:relu"),
        ("--bia-dt=f32 --bia_mask=3 2x3:3x4", "matmul:2x4x3:residual"),
        ("--dtag=ba --wtag=ba 2x3:3x4", "matmul:4x2x3:tb"),
        ("--dt=f16 --reset --ip mb2ic3id2oc4", "matmul:2x4x24:tb"),
        ("--deconv ic4ih4oc4oh8kh2sh2\n--pool\nic4ih4kh2\n--matmul 2x3:3x4", "matmul:2x4x3"),
    ],
)
def test_benchdnn_flags(read, text, spec):
    assert counts(read(text)) == {spec: 1}


@pytest.mark.parametrize("sizes", ["1x2x3", "99999x99999x99999", "0x2x3", "2x3", "100000x2x3", "2000000000x99999x9"])
def test_a_listed_spec_reads_as_it_does_alone(sizes):
    options = ["", ":", ":f64:ta:const", ":batch=99999", ":epilogue=sum*residual+residual2", ":int8:gelu", ":oops"]
    for spec in (f"matmul:{sizes}{each}" for each in options):
        try:
            expected = parse_spec(spec)
        except tw.Error as error:
            with pytest.raises(tw.Error, match=re.escape(str(error))):
                listed_workload(spec)
        else:
            assert listed_workload(spec) == expected


def test_a_list_takes_products_of_every_kind(read):
    options = ["bits=4:group=32:block=32", "uint8:weights=int8:const", "weights=bf16:const", "batch=1..4"]
    specs = [f"matmul:3x64x128:{each}" for each in options]
    assert list(read("\n".join(specs)).counts) == list(map(parse_spec, specs))
