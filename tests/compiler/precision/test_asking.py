import numpy as np
import pytest
from helpers import cli, optional, sql
from lowered import Lowered, distance, forms_in, normal, perceptron

import tilewright as tw

X, *SAMPLES = ({"x": normal(16, 40, seed=seed)} for seed in range(5))
STATIC, DYNAMIC = ["int8 static"] * 2, ["int8 dynamic"] * 2
OPTIONS = {"precision": "int8", "threads": 1}


def exact(x):
    w0, b0, w1 = (np.frombuffer(each.raw_data, "f").reshape(each.dims) for each in perceptron().graph.initializer)
    return np.maximum(x @ w0 + b0, 0) @ w1


def test_stored_scales_serve_every_size_of_that_model_alone(tmp_path):
    db = tmp_path / "t.db"
    winners = tw.tune(perceptron(), samples=SAMPLES, db=db, trials=0, quiet=True, **OPTIONS)
    model = tw.compile(perceptron(), inputs=X, db=db, **OPTIONS)
    assert {each["workload"] for each in model.kernels()} == {each["workload"] for each in winners}
    assert "int8, calibrated on 4 samples" in model.explain()
    assert forms_in(model.explain()) == STATIC
    assert 0.002 < distance(model(**X), exact(**X)) < 0.03
    assert np.array_equal(model(**X), tw.compile(perceptron(), inputs=X, samples=SAMPLES, **OPTIONS)(**X))

    tw.Database(db).export(exported := tmp_path / "t.jsonl")
    assert Lowered(perceptron(), {"x": normal(9, 40)}, precision="int8", db=exported).forms == STATIC
    assert Lowered(perceptron(seed=1), X, precision="int8", db=db).forms == DYNAMIC

    sql(db, """UPDATE scales SET ranges = replace(ranges, '"scales":[', '"scales":[1,')""")
    with pytest.raises(tw.Error, match="scales of this model are damaged"):
        Lowered(perceptron(), X, precision="int8", db=db)


def test_scales_are_not_taken_from_a_model_that_prepares_its_input_otherwise(tmp_path):
    db, w = tmp_path / "t.db", normal(40, 8)
    tw.tune(lambda x: (x / 255) @ w, samples=SAMPLES, db=db, trials=0, quiet=True, **OPTIONS)
    assert Lowered(lambda x: (x / 255) @ w, X, precision="int8", db=db).forms == ["int8 static"]
    assert Lowered(lambda x: (x / 3) @ w, X, precision="int8", db=db).forms == ["int8 dynamic"]


@pytest.mark.parametrize("samples", [None, [normal(rows, 40) for rows in (30, 7, 1)]])
def test_a_range_of_sizes_is_lowered_once(samples):
    model = tw.compile(perceptron(), shapes={"rows": range(1, 40)}, samples=samples, **OPTIONS)
    assert forms_in(model.explain()) == (STATIC if samples else DYNAMIC)
    for x in (normal(1, 40, seed=9), normal(39, 40)):
        assert 0.002 < distance(model(x), exact(x)) < 0.05


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([X, {"x": normal(16, 41)}], r"sample 1 does not fit: x .*\(16, 41\)"),
        ([{"x": X["x"].astype("d")}], "x .*float32, not float64"),
        ([{"y": X["x"]}], "takes the input x, but got 'y'"),
        ([{}], "x is missing"),
        ([{"x": np.full((16, 40), np.nan, "f")}], "x holds NaN"),
        ([], "no samples"),
        (X["x"], "must be a list"),
        (["absent.npz"], "cannot read the sample absent.npz: No such file"),
        ([__file__], "not an .npz file"),
    ],
)
def test_samples_that_do_not_fit_are_refused(samples, message, tmp_path):
    with pytest.raises(tw.Error, match=message):
        tw.tune(perceptron(16), samples=samples, db=tmp_path / "t.db", **OPTIONS)
    assert not (tmp_path / "t.db").exists()
    with pytest.raises(tw.Error, match=message):
        tw.compile(perceptron(), samples=samples, precision="bf16")


def test_mistaken_requests_are_refused():
    with pytest.raises(tw.Error, match=r"precision .*f32, bf16, int8"):
        tw.jit(precision="int7")
    with pytest.raises(tw.Error, match="also ask for one"):
        tw.compile(perceptron(), samples=SAMPLES)
    for door in (tw.compile, tw.tune):
        with pytest.raises(tw.Error, match="a spec names its own types"):
            door("matmul:8x8x8", precision="int8")


def test_jit_lowers_the_arrays_that_it_closes_over():
    w = normal(40, 24)
    function = tw.jit(lambda x: x @ w, precision="int4", threads=1)
    assert 0.02 < distance(function(**X), X["x"] @ w) < 0.12
    assert forms_in(function.explain()) == ["int4 groups"]


@pytest.mark.thorough
def test_torch_compile_finds_the_scales_of_a_tuned_module(tmp_path, capsys):
    torch = optional("torch")
    module = torch.nn.Sequential(torch.nn.Linear(40, 64), torch.nn.GELU(), torch.nn.Linear(64, 24)).eval()
    x, *samples = (torch.from_numpy(each["x"]) for each in (X, *SAMPLES))
    tw.tune(module, samples=samples, db=tmp_path / "t.db", trials=0, quiet=True, **OPTIONS)
    compiled = torch.compile(
        module, backend="tilewright", options={"db": tmp_path / "t.db", "explain": True, **OPTIONS}
    )
    with torch.no_grad(), pytest.warns(match="no exact winner"):
        assert 0.002 < distance(compiled(x), module(x)) < 0.03
    assert forms_in(capsys.readouterr().err) == STATIC


@pytest.mark.thorough
def test_the_commands_tune_with_sample_files_and_export_strictly(tmp_path):
    (path := tmp_path / "net.onnx").write_bytes(perceptron(16).SerializeToString())
    files = [tmp_path / f"{number}.npz" for number in range(len(SAMPLES))]
    for file, sample in zip(files, SAMPLES, strict=True):
        np.savez(file, **sample)
    flags = ("--precision", "int8", "--threads", 1, "--db", tmp_path / "t.db")
    cli("tune", path, "--samples", *files, "--trials", 1, *flags)
    cli("compile", path, "--strict", "--emit", "model", "-o", tmp_path / "net", *flags)
    model = tw.load(tmp_path / "net.tw")
    assert "calibrated on 4 samples" in model.explain()
    assert 0.002 < distance(model(**X), exact(**X)) < 0.03
