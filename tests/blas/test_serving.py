import json
import shutil
import subprocess
import sys

import pytest
from blas_programs import build_c, decree, netlib, with_netlib
from from_c import HOST
from helpers import cli, sql

import tilewright as tw
from tilewright.runtime.blas import numpy_openblas

SPEC = "gemm:6x10x8:f64"

# Each argument names a case. Operands are small integers, so that any order of summing gives the same bits.
CASES = """
static __thread double x[4096], *a, *b, *c;
static void fill(void) {
    for (int i = 0; i < 4096; i++) x[i] = i * i % 7 - 3;
    a = x, b = x + 1000, c = x + 2000;
}
static long digest(void) {
    long sum = 0;
    for (int i = 0; i < 4096; i++) sum = (sum * 31 + (isnan(x[i]) ? 999 : (long)x[i])) % 1000003;
    return sum;
}
static void *repeat(void *unused) {
    long sum = 0;
    for (int i = 0; i < 200; i++)
        fill(), cblas_dgemm(ROWS, N, N, 6, 10, 8, i + 1, a, 8, b, 10, 0, c, 10), sum += digest();
    return (void *)sum;
}
void cblas_xerbla(int place, const char *routine, const char *form, ...) { printf("xerbla %d, ", place); }
void xerbla_(const char *routine, int *place) { printf("xerbla %d, ", *place); }
#define CASE(name) if (!strcmp(words[i], name))
int main(int count, char **words) {
    for (int i = 1; i < count; i++) {
        fill();
        CASE("plain") c[3] = NAN, cblas_dgemm(ROWS, N, N, 6, 10, 8, 2, a, 8, b, 10, 0, c, 10);
        CASE("columns") cblas_dgemm(COLUMNS, N, N, 10, 6, 8, 2, a, 10, b, 8, 0, c, 10);
        CASE("strided") cblas_dgemm(ROWS, N, N, 6, 10, 8, 2, a, 9, b, 13, -3, c, 11);
        CASE("aliased") cblas_dgemm(ROWS, N, N, 6, 10, 8, 2, a, 64, b, 10, 0, c, 10);
        CASE("blocks") cblas_dgemm(ROWS, N, N, 6, 10, 8, -1, x + 8 * 18, 18, x + 8, 18, 1, x + 8 * 18 + 8, 18);
        CASE("overlap") cblas_dgemm(ROWS, N, N, 6, 10, 8, -1, x + 8 * 18, 18, x + 8, 18, 1, x + 8 * 18 + 7, 18);
        CASE("in-place") cblas_dgemm(ROWS, N, N, 6, 10, 8, 1, a, 8, b, 10, 1, b + 79, 10);
        CASE("alpha-0") a[0] = NAN, cblas_dgemm(ROWS, N, N, 6, 10, 8, 0, a, 8, b, 10, 2, c, 10);
        CASE("empty") cblas_dgemm(ROWS, N, N, 0, 10, 8, 1, 0, 8, 0, 10, 0, 0, 10);
        CASE("other-shape") cblas_dgemm(ROWS, N, N, 6, 10, 7, 1, a, 8, b, 10, 0, c, 10);
        CASE("short-rows") cblas_dgemm(ROWS, N, N, 6, 10, 8, 1, a, 7, b, 10, 0, c, 10);
        CASE("bad-option") cblas_dgemm(ROWS, N + 256, N, 6, 10, 8, 1, a, 8, b, 10, 0, c, 10);
        CASE("bad-order") cblas_dgemm(7, N, N, 6, 10, 8, 1, a, 8, b, 10, 0, c, 10);
        CASE("threads") {
            pthread_t threads[4];
            void *sum;
            for (int t = 0; t < 4; t++) pthread_create(threads + t, 0, repeat, 0);
            for (int t = 0; t < 4; t++) pthread_join(threads[t], &sum), printf("%ld ", (long)sum);
        }
        printf("%s %ld\\n", words[i], digest());
    }
}"""


@pytest.fixture
def program(tool, tmp_path):
    return build_c(tool, tmp_path / "cases", CASES, *with_netlib())


@pytest.fixture
def outcome(program, tmp_path, capfd):
    """Runs some cases, checks that they print what they do without us, and gives the outcomes that are not 0."""

    def run(*cases, db=tmp_path / "won.db"):
        result = tw.run([program, *cases], db=db, stats=tmp_path / "stats.json")
        assert result.returncode == 0 and result.stats == json.loads((tmp_path / "stats.json").read_text())
        assert capfd.readouterr().out == subprocess.check_output([program, *cases], text=True)
        counts = {"served": result.stats["served"], **result.stats["passed_because"]}
        assert sum(counts.values()) == result.stats["served"] + result.stats["passed"]
        return {name: count for name, count in counts.items() if count}

    return run


def test_usual_calls_are_served_and_all_others_behave_as_the_librarys(outcome, tmp_path):
    decree(tmp_path / "won.db", [SPEC], netlib())
    assert outcome("plain", "columns", "strided", "blocks", "threads") == {"served": 804}
    assert outcome("overlap", "in-place", "alpha-0", "short-rows", "bad-option", "bad-order") == {
        "unusual_arguments": 6
    }
    assert outcome("empty", "other-shape", "aliased") == {"no_kernel": 2, "not_raced": 1}


def test_a_race_counts_only_for_its_library_its_threads_and_its_code(outcome, tmp_path):
    db = tmp_path / "won.db"
    decree(db, [SPEC], numpy_openblas().library._name)
    decree(db, [SPEC], netlib(), threads=2)
    assert outcome("plain") == {"not_raced": 1}
    decree(db, [SPEC], netlib())
    decree(db, [f"{SPEC}:lda=9:ldb=13:ldc=11"], netlib(), is_won=False, beta="other")
    assert outcome("plain", "strided", "blocks") == {"served": 1, "library_won": 1, "not_raced": 1}
    sql(db, "UPDATE promotions SET code_hash = 'of an older generator'")
    assert "served" not in outcome("plain")


@pytest.mark.thorough
def test_the_latest_race_holds_after_merging_in_any_order_and_in_an_export(outcome, tmp_path):
    decree(tmp_path / "first.db", [SPEC], netlib(), is_won=False)
    decree(tmp_path / "second.db", [SPEC], netlib())
    for name, order in (("a.db", ["first.db", "second.db"]), ("b.db", ["second.db", "first.db"])):
        tw.Database(tmp_path / name).merge(*(tmp_path / each for each in order))
        tw.Database(tmp_path / name).export(tmp_path / f"{name}.jsonl")
        assert tw.Database(tmp_path / name).best().empty, "a race is no winner"
    assert (tmp_path / "a.db.jsonl").read_text() == (tmp_path / "b.db.jsonl").read_text()
    assert outcome("plain", db=tmp_path / "a.db.jsonl") == {"served": 1}


def test_a_deployed_library_serves_with_no_python_and_says_when_it_has_no_blas_behind_it(tool, program, tmp_path):
    decree(tmp_path / "default.db", [SPEC], netlib())
    (library,) = tw.export([SPEC, "matmul:6x10x7:f64"], tmp_path / "out" / "tuned", emit="blas", threads=1)
    cases = ["plain", "strided", "aliased", "alpha-0", "empty", "other-shape", "threads"]
    expected = subprocess.check_output([program, *cases, "short-rows"])
    assert subprocess.check_output([program, *cases, "short-rows"], env={"LD_PRELOAD": str(library)}) == expected

    alone = build_c(tool, tmp_path / "alone", CASES, library)
    result = subprocess.run([alone, *cases, "short-rows"], capture_output=True, env={})
    assert result.stdout.splitlines() == expected.splitlines()[:-1]
    assert result.returncode == 2 and b"no other BLAS in this program defines cblas_dgemm" in result.stderr


@pytest.mark.thorough
def test_a_deployed_library_chooses_its_target_on_another_processor(tool, program, tmp_path):
    other = "x86_64" if HOST == "aarch64" else "aarch64"
    targets, cpu = {"aarch64": (["generic", "neoverse-v1"], "cortex-a72"), "x86_64": (["v2", "v4"], "Nehalem")}[other]
    flags = [word for name in targets for word in ("--target", f"{other}-{name}")]
    cli("compile", SPEC, "--emit", "blas", "-o", tmp_path / "tuned", "--threads", 2, *flags)
    alone = build_c(lambda _: tool(f"{other}-linux-gnu-gcc"), tmp_path / "alone", CASES, tmp_path / "tuned.so")
    cases = ["plain", "columns", "strided", "blocks", "alpha-0"]
    emulated = [tool(f"qemu-{other}"), "-cpu", cpu, "-L", f"/usr/{other}-linux-gnu", alone, *cases]
    assert subprocess.check_output(emulated) == subprocess.check_output([program, *cases])


BATCHES = """
void cblas_dgemm_batch(int, int *, int *, int *, int *, int *, double *, double **, int *, double **, int *, double *,
                       double **, int *, int, int *);
void cblas_dgemm_batch_strided(int, int, int, int, int, int, double, double *, int, int, double *, int, int, double,
                               double *, int, int, int);
"""


@pytest.mark.thorough
def test_batches_are_recorded_raced_and_served_in_each_form(tool, tmp_path, capfd):
    """The library is a slow one of our own, so the races are won on any machine."""
    library = """
    void cblas_dgemm_batch(int order, int *ta, int *tb, int *m, int *n, int *k, double *alpha, double **a, int *lda,
                           double **b, int *ldb, double *beta, double **c, int *ldc, int groups, int *size) {
        usleep(2000);
        for (int g = 0; g < groups; g++)
            for (int i = 0; i < size[g]; i++)
                cblas_dgemm(order, ta[g], tb[g], m[g], n[g], k[g], alpha[g], *a++, lda[g], *b++, ldb[g], beta[g], *c++,
                            ldc[g]);
    }
    void cblas_dgemm_batch_strided(int order, int ta, int tb, int m, int n, int k, double alpha, double *a, int lda,
                                   int sa, double *b, int ldb, int sb, double beta, double *c, int ldc, int sc,
                                   int size) {
        usleep(2000);
        for (int i = 0; i < size; i++)
            cblas_dgemm(order, ta, tb, m, n, k, alpha, a + i * sa, lda, b + i * sb, ldb, beta, c + i * sc, ldc);
    }"""
    main = """int main(void) {
        static double x[4000];
        for (int i = 0; i < 4000; i++) x[i] = i * i % 7 - 3;
        double *a[] = {x, x + 20, x + 40, x + 90, x + 60, x + 70}, *b[6], *c[6], alpha[] = {2, -1}, beta[] = {0, 3};
        for (int i = 0; i < 6; i++) b[i] = x + 500, c[i] = x + 1000 + 50 * i;
        int ta[] = {N, T}, tb[] = {T, N}, m[] = {4, 3}, n[] = {5, 2}, k[] = {3, 4}, ld[] = {5, 4}, size[] = {3, 3};
        cblas_dgemm_batch(COLUMNS, ta, tb, m, n, k, alpha, a, ld, b, ld, beta, c, ld, 2, size);
        cblas_dgemm_batch_strided(ROWS, N, N, 3, 4, 5, 2, x, 5, 16, x + 500, 4, 0, 1, x + 2000, 4, 14, 7);
        for (int i = 0; i < 4000; i++) printf("%g ", x[i] + 0);
    }"""
    slow = build_c(tool, tmp_path / "slow.so", library, "-shared", "-fPIC", *with_netlib())
    program, calls = build_c(tool, tmp_path / "main", BATCHES + main, slow), tmp_path / "calls.jsonl"
    recorded = {(x["workload"], x["scattered"], tuple(x["batch_strides"])) for x in tw.record([program], calls).calls}
    assert recorded == {
        ("gemm:5x4x3:batch=3:f64:ta:ldb=5:ldc=5", 0, (0, 20, 50)),
        ("gemm:2x3x4:f64:tb:ldc=4", 3, (0, 0, 0)),
        ("gemm:3x4x5:batch=7:f64", 0, (16, 0, 14)),
    }
    expected = list(map(float, capfd.readouterr().out.split()))
    tw.tune(calls, trials=0, quiet=True)
    stats = tw.run([program], stats=tmp_path / "stats.json").stats
    assert list(map(float, capfd.readouterr().out.split())) == expected
    assert (stats["served"], stats["passed"], len(stats["workloads"])) == (2, 0, 3)


@pytest.mark.thorough
def test_numpy_is_served_at_the_threads_that_its_library_has_at_the_time_even_after_a_fork(tmp_path):
    script = """if True:
        import os, numpy as np, threadpoolctl
        a, b = (np.arange(n * 200.0).reshape(n, 200) % 5 for n in (96, 128))
        def check():
            assert (a @ b.T == a.astype(int) @ b.astype(int).T).all()
        for threads in (1, 2, 3, 2):
            with threadpoolctl.threadpool_limits(threads):
                check()
        threadpoolctl.threadpool_limits(2)
        if not os.fork():
            check()
            os._exit(0)
        assert os.wait()[1] == 0
    """
    decree(tmp_path / "default.db", ["gemm:96x128x200:f64:tb"], numpy_openblas().library._name, threads=2)
    result = tw.run([sys.executable, "-c", script], stats=tmp_path / "stats.json")
    assert (result.returncode, result.stats["served"], result.stats["passed_because"]["not_raced"]) == (0, 3, 2)


@pytest.mark.thorough
def test_pytorch_is_recorded_and_served_on_its_own_threads(library, tmp_path):
    library("torch")
    script = """if True:
        import torch
        torch.set_num_threads(2)
        a = torch.arange(4 * 96 * 200.0).reshape(4, 96, 200) % 5
        assert (a[0] @ a[1].T == a[0].long() @ a[1].long().T).all() and (a @ a.mT == a.long() @ a.long().mT).all()
    """
    calls = tw.record([sys.executable, "-c", script], tmp_path / "calls.jsonl").calls
    assert "gemm:96x96x200:tb" in [call["workload"] for call in calls]
    for call in calls:
        decree(tmp_path / "default.db", [call["workload"]], call["library"], threads=call["threads"])
    result = tw.run([sys.executable, "-c", script], stats=tmp_path / "stats.json")
    assert (result.returncode, result.stats["served"]) == (0, sum(call["count"] for call in calls))


@pytest.mark.thorough
def test_tuning_a_record_races_every_routine_against_its_own_library_and_they_agree(tmp_path):
    script = """if True:
        import numpy as np
        from scipy.linalg import blas
        z, square = np.ones((6, 9), complex, order="F"), np.eye(6, dtype=complex)
        z.real.copy() @ z.real[:5].T.copy()
        blas.zgemv(1, z, z[:, 0], trans=2)
        blas.zherk(1, z, trans=2)
        blas.zhemm(1, square, z, beta=1, c=z)
        blas.ztrsm(1, square, z, trans_a=2)
        blas.strmm(1, square.real, z.real.T, side=1, lower=1, diag=1)
    """
    calls = tmp_path / "calls.jsonl"
    tw.record([sys.executable, "-c", script], calls)
    told = cli("tune", calls, "--trials", 1, "--threads", 1).stderr
    assert told.count("(threads=1, beta=") == 6 and "disagree" not in told and "not raced" not in told
    stats = tw.run([sys.executable, "-c", script], threads=1, stats=tmp_path / "stats.json").stats
    assert (stats["served"], stats["passed_because"]["library_won"]) == (told.count("will serve"), told.count("stays"))


@pytest.mark.thorough
def test_a_record_whose_library_is_gone_is_tuned_with_a_warning(tool, tmp_path, capfd):
    copy = shutil.copy(netlib(), tmp_path)
    program = build_c(tool, tmp_path / "cases", CASES, copy, f"-Wl,-rpath,{tmp_path}")
    tw.record([program, "plain"], tmp_path / "calls.jsonl")
    (tmp_path / "libblas.so.3").unlink()
    assert len(tw.tune(tmp_path / "calls.jsonl", trials=0, quiet=True)) == 1
    assert f"cannot race {copy}" in capfd.readouterr().err


@pytest.mark.thorough
def test_a_second_run_from_a_database_starts_without_numpy_or_the_compiler(tmp_path):
    decree(tmp_path / "default.db", [SPEC], netlib())
    command = [sys.executable, "-X", "importtime", "-m", "tilewright", "run", "--", "true"]
    first, second = (subprocess.run(command, capture_output=True, check=True).stderr for _ in range(2))
    assert b"numpy" in first and b"numpy" not in second and b"llvmlite.binding" not in second


@pytest.mark.thorough
def test_cmake_links_a_deployed_library_first_and_recording_sees_the_blas_behind_it(tool, program, tmp_path):
    tw.export(SPEC, tmp_path / "out" / "tuned", emit="blas")
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.13)\nproject(app C)\nfind_package(tuned REQUIRED)\n"
        f"add_executable(main cases.c)\ntarget_link_libraries(main tuned::tuned {netlib()} -pthread)\n"
    )
    for step in (["-S", ".", "-B", "build", f"-DCMAKE_PREFIX_PATH={tmp_path / 'out'}"], ["--build", "build"]):
        subprocess.run([tool("cmake"), *step], cwd=tmp_path, check=True)
    needed = subprocess.check_output([tool("readelf"), "-d", tmp_path / "build" / "main"], text=True)
    assert needed.index("tuned.so") < needed.index("libblas.so")

    script = tmp_path / "no_interpreter_line"
    script.write_text(f"{tmp_path}/build/main plain\n")
    script.chmod(0o755)
    (call,) = tw.record([script], tmp_path / "calls.jsonl").calls
    assert (call["library"], call["count"]) == (str(netlib().resolve()), 1)
