import random
import re
import runpy

import ml_dtypes
import numpy as np
import pytest
from emulated_gpu import emulated_fault
from from_c import check_schedules
from helpers import ROOT, cli, cli_json, python
from ptxas import assert_no_waste

import tilewright as tw
import tilewright.language as tl
from tilewright.backends.registry import backend_for, device_for, space_for
from tilewright.backends.verify import Verifier
from tilewright.schedules.key import Key, Setting

FILE = ROOT / "examples/kernels.py"
EXAMPLES = runpy.run_path(str(FILE))
CASES = [
    ("add", [(5001,), (5001,)]),
    ("add", [(1,), (1,)]),
    ("softmax", [(7, 131)]),
    ("softmax", [(3, 1)]),
    ("matmul", [(70, 300), (300, 45)]),
    ("matmul", [(256, 512), (512, 256)]),
    ("rms_norm", [(5, 333), (333,)]),
]


def arrays(shapes, dtype=np.float32):
    return [np.random.default_rng(at).standard_normal(shape).astype(dtype) for at, shape in enumerate(shapes)]


def verify(kernel, *inputs, samples=2):
    """The default and some other choices, on fenced inputs and guarded outputs."""
    key, rng = Key(kernel.workload(inputs), Setting.resolve(threads=2)), random.Random(0)
    space, target = space_for(key), key.setting.target
    verifier = Verifier(key.workload, device_for(target))
    for schedule in {space.default, *(space.sample(rng) for _ in range(samples))}:
        assert verifier.check(backend_for(target).compile(key.workload, schedule, target)) is None, schedule


@pytest.mark.parametrize(("name", "shapes"), CASES)
def test_the_examples_match_their_references(name, shapes):
    verify(EXAMPLES[name], *arrays(shapes))


@pytest.mark.parametrize("dtype", [np.float64, np.float16, ml_dtypes.bfloat16])
def test_the_examples_take_other_types(dtype):
    verify(EXAMPLES["softmax"], *arrays([(4, 50)], dtype), samples=0)
    verify(EXAMPLES["matmul"], *arrays([(9, 20), (20, 11)], dtype), samples=0)


@pytest.mark.thorough
def test_the_examples_export_and_run_as_arm_code(tool, tmp_path):
    setting = Setting.resolve("aarch64-neoverse-n1", threads=2)
    keys = [Key(EXAMPLES[name].workload(arrays(shapes)), setting) for name, shapes in CASES[::2]]
    check_schedules(tool, tmp_path, [(key, space_for(key).default) for key in keys], "max")


def causal_attention(q, k, v):
    scores = np.where(np.tri(len(q)), q @ k.T, -np.inf)
    return EXAMPLES["numpy_softmax"](scores) @ v


@tl.kernel(grid=lambda q, B: tl.cdiv(q.shape[0], B), choices={"B": [16, 5, 32]}, reference=causal_attention)
def attention(q, k, v, out, B: tl.constexpr):
    tokens, depth = q.shape
    rows, d = tl.program_id(0) * B + tl.arange(0, B), tl.arange(0, depth)[None, :]
    query = tl.load(q + rows[:, None] * depth + d)
    top, total, sums = -1e30, 0.0, tl.zeros((B, depth))
    for start in range(0, (tl.program_id(0) + 1) * B, B):
        keys = start + tl.arange(0, B)
        scores = tl.dot(query, tl.trans(tl.load(k + keys[:, None] * depth + d)))
        scores = tl.where(keys[None, :] <= rows[:, None], scores, -float("inf"))
        higher = tl.maximum(top, tl.max(scores, 1, keep_dims=True))
        weights, shrink = tl.exp(scores - higher), tl.exp(top - higher)
        total = total * shrink + tl.sum(weights, 1, keep_dims=True)
        sums = tl.dot(weights, tl.load(v + keys[:, None] * depth + d), sums * shrink)
        top = higher
    tl.store(out + rows[:, None] * depth + d, sums / total, rows[:, None] < tokens)


@tl.kernel(grid=lambda: 1, reference=lambda x: 5 * x + 8 * x[::-1])
def fibonacci(x, out):
    at = tl.arange(0, x.size)
    a, b = tl.load(x + at), tl.load(x + (x.size - 1 - at))
    for _ in range(5):
        a, b = b, a + b
    tl.store(out + at, b)


@tl.kernel(grid=lambda x: x.shape[0] + 3, reference=lambda x: np.where(x[:, :1] > 0, 2 * x, -x) + 1)
def branches(x, out):
    if tl.program_id(0) >= x.shape[0]:
        return
    at = tl.program_id(0) * x.shape[1] + tl.arange(0, x.shape[1])
    row = tl.load(x + at)
    if tl.load(x + tl.program_id(0) * x.shape[1]) > 0:
        row *= 2
    else:
        row = -row
    tl.store(out + at, row)
    tl.store(out + at, tl.load(out + at) + 1)


@tl.kernel(grid=lambda: 1, reference=lambda x, ids: x[ids].sum(0) + x.argmax(0) + x.min())
def columns(x, ids, out):
    at = tl.arange(0, x.shape[1])
    whole = tl.load(x + tl.arange(0, x.shape[0])[:, None] * x.shape[1] + at)
    picked = tl.load(x + tl.load(ids + tl.arange(0, ids.size))[:, None] * x.shape[1] + at)
    tl.store(out + at, tl.sum(picked, 0) + tl.argmax(whole, 0) + tl.min(whole))


@tl.kernel(grid=lambda x: x.shape[0], reference=lambda x: np.cumsum(x, 0).T > 0)
def scattered(x, out):
    at, total = tl.arange(0, x.shape[1]), 0
    for row in range(tl.program_id(0), -1, -1):
        for _ in tl.static_range(2):
            total += tl.load(x + row * x.shape[1] + at)
    tl.store(out + at * x.shape[0] + tl.program_id(0), total > 0)


@pytest.mark.parametrize(
    ("kernel", "inputs"),
    [
        (attention, arrays([(37, 8)] * 3)),
        (fibonacci, arrays([(21,)])),
        (branches, arrays([(9, 19)])),
        (columns, [*arrays([(9, 21)]), np.zeros(5, np.int32)]),
        (scattered, [np.zeros((6, 35), np.int32) - 1]),
    ],
    ids=lambda each: getattr(getattr(each, "function", None), "__name__", ""),
)
def test_loops_branches_gathers_and_reductions(kernel, inputs):
    verify(kernel, *inputs, samples=4)


@pytest.mark.parametrize(
    ("kernel", "inputs", "knobs", "products"),
    [
        (EXAMPLES["add"], arrays([(5001,)] * 2), {}, 0),
        (EXAMPLES["softmax"], arrays([(7, 131)]), {"ROWS": 2, "warps": 8}, 0),
        (EXAMPLES["rms_norm"], arrays([(5, 333), (333,)]), {"warps": 1}, 0),
        (EXAMPLES["matmul"], arrays([(70, 100), (100, 45)]), {"BM": 256, "BN": 128, "BK": 256}, 24),
        (EXAMPLES["matmul"], arrays([(70, 100), (100, 45)], ml_dtypes.bfloat16), {"BM": 64, "BN": 64, "BK": 64}, 8),
        (EXAMPLES["matmul"], arrays([(9, 20), (20, 11)], np.float64), {"BM": 32, "BN": 32, "BK": 64}, 0),
        (attention, arrays([(37, 8)] * 3), {"B": 5}, 6),
        (fibonacci, arrays([(221,)]), {}, 0),
        (branches, arrays([(9, 190)]), {}, 0),
        (columns, [*arrays([(9, 21)]), np.arange(5, dtype=np.int32)], {}, 0),
        (scattered, [np.arange(210, dtype=np.int32).reshape(6, 35) % 7 - 3], {}, 0),
    ],
    ids=lambda each: getattr(getattr(each, "function", None), "__name__", ""),
)
def test_a_kernel_runs_on_a_gpu_with_dot_on_the_tensor_cores(kernel, inputs, knobs, products, tool, library):
    """A product of f32 takes three instructions for each fragment, and one of widened halves takes one."""
    tool("cc"), library("nvidia")
    key = Key(kernel.workload(inputs), Setting.resolve("cuda-sm_90"))
    target, space = key.setting.target, space_for(key)
    schedule = space.read(space.default.knobs() | knobs)
    assert emulated_fault(key.workload, schedule, target) is None
    assert_no_waste(backend_for(target).compile(key.workload, schedule, target).code)
    source, _ = backend_for(target).source(key.workload, schedule, target)
    assert len(re.findall(r"= call .*nvvm\.mma", str(source))) == products


def test_a_missing_mask_cannot_reach_outside_an_array():
    @tl.kernel(grid=lambda: 3, reference=lambda x, far: np.append(x[1:], 0))
    def careless(x, far, out):
        at = tl.program_id(0) * 64 + tl.arange(0, 64) - 64
        wild = (tl.load(far).to(tl.int64) + 1) << 40
        tl.store(out + at, tl.load(x + at + 1) + tl.load(x + at - wild))
        tl.store(out + at * 3 + wild, 1.0)

    verify(careless, np.zeros(70, np.float32), np.zeros(1, np.int32))


@pytest.mark.thorough
def test_a_kernel_is_tuned_stored_under_its_source_and_exported(tmp_path):
    db, source, flags = tmp_path / "t.db", f"{tmp_path}/own.py:softmax", ["--shape", "x=16x40", "--threads", 1]
    (tmp_path / "own.py").write_text(FILE.read_text())
    cli("tune", source, *flags, "--db", db)
    assert [row["status"] for row in cli_json("log", "--db", db)] == ["ok"] * 4
    (x,) = arrays([(16, 40)])
    kernel = tw.compile(EXAMPLES["softmax"], inputs=(x,), db=db, threads=1, strict=True)
    np.testing.assert_allclose(kernel(x), EXAMPLES["numpy_softmax"](x), rtol=1e-5)
    assert "int own(const float *x, float *out" in kernel.export(tmp_path / "own")[1].read_text()
    assert kernel.workload in cli("best", "--db", db).stdout
    with pytest.raises(tw.Error, match="give the kernel itself"):
        tw.compile(kernel.workload)

    (tmp_path / "own.py").write_text(FILE.read_text().replace("    mask = rows <", "    # Note.\n    mask = rows <"))
    assert tw.compile(source, shapes={"x": x.shape}, db=db, threads=1).origin == "tuned"
    (tmp_path / "own.py").write_text(FILE.read_text().replace("(1 / tl.sum", "(2 / tl.sum"))
    assert tw.compile(source, shapes={"x": x.shape}, db=db, threads=1).origin == "default"
    assert tw.tune(source, shapes={"x": x.shape}, db=db, threads=1, trials=2, quiet=True) == []
    assert list(tw.Database(db).trials()["status"][4:]) == ["wrong"] * 2


@pytest.mark.thorough
def test_a_kernel_from_an_imported_module_reaches_the_workers(tmp_path):
    script = f"import sys; sys.path.insert(0, {str(FILE.parent)!r}); import kernels, numpy as np, tilewright as tw\n"
    assert "ROWS" in python(script + "print(tw.tune(kernels.softmax, inputs=np.ones((4, 9), 'f'), trials=2))")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("y = tl.load(x + at) + tl.zeros((3,))", "do not broadcast"),
        ("tl.store(x + at, 1.0)", "x is an input"),
        ("y = x * 2", "TypeError"),
        ("y = tl.arange(0, tl.program_id(0))", "known at compile time"),
        ("y = tl.load(x + at, mask=at)", "must be a comparison"),
        ("y = tl.load(x + at, at > 1 and at < 5)", "use & and |"),
        ("y = tl.dot(at, at)", r"\(M, K\) by \(K, N\)"),
        ("y = missing", "NameError"),
        ("while True: pass", "While"),
        ("at[0] = 1", "only names"),
        ("y = tl.zeros((5000, 5000))", "at most"),
    ],
)
def test_a_mistake_is_reported_at_its_line(tmp_path, line, message):
    head = "import tilewright.language as tl\n@tl.kernel(grid=lambda: 2, reference=abs)\ndef wrong(x, out):\n"
    (path := tmp_path / "wrong.py").write_text(
        f"{head}    at = tl.arange(0, 8)\n    for i in range(2):\n        {line}\n"
    )
    with pytest.raises(tw.Error, match=rf"wrong.py, line 6: .*({message})"):
        tw.compile(f"{path}:wrong", shapes={"x": 8})


@tl.kernel(grid=lambda: 1, reference=lambda x: x[:2].sum(0) * np.sign(x[0, 0]) + (x[:1] @ x[:, :3].T @ x[:3]) + x)
def subtle(x, out, ROWS: tl.constexpr = 3):
    at, total, previous = tl.arange(0, 3), 0, 0
    for i in range(ROWS):
        total = total + previous
        previous = tl.load(x + i * 3 + at)
    if tl.load(x) > 0:  # noqa: SIM108
        signed = total
    else:
        signed = -total
    whole = tl.load(x + at[:, None] * 3 + at)
    first = tl.dot(tl.dot(tl.load(x + at[None, :]), whole.T), whole)
    tl.store(out + at[:, None] * 3 + at, tl.where(at[:, None] < 3, first, 0.0) + whole + signed)


def test_types_pass_through_loop_variables_and_names_through_both_branches():
    verify(subtle, *arrays([(3, 3)], np.float64))


def test_a_value_cannot_leave_its_loop_in_a_list():
    @tl.kernel(grid=lambda: 1, reference=abs)
    def leaks(x, out):
        parts = []
        for i in range(3):
            parts.append(tl.load(x + i))
        tl.store(out, sum(parts))

    with pytest.raises(tw.Error, match="left its loop"):
        tw.compile(leaks, inputs=arrays([(3,)]))


def test_the_hash_follows_helpers_in_other_modules(tmp_path):
    (tmp_path / "own.py").write_text(
        "import helper, tilewright.language as tl\nKINDS = set('abcdef')\n@tl.kernel(grid=lambda: 1, reference=abs)\n"
        "def k(x, out):\n    tl.store(out, helper.act(tl.load(x)) * len(KINDS))\n"
    )
    specs = []
    for factor in (2, 2, 30):
        (tmp_path / "helper.py").write_text(f"def act(v):\n    return v * {factor}\n")
        specs.append(cli_json("tasks", f"{tmp_path}/own.py:k", "--shape", "x=1")[0]["workload"])
    assert specs[0] == specs[1] != specs[2]
