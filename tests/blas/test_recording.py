import json
import os
import signal
import subprocess
import sys

import pytest
from blas_programs import build_c, netlib, with_netlib
from helpers import COMMAND, cli, cli_json

import tilewright as tw
from tilewright.compiler.tasks import read_sources
from tilewright.database.store import Store


def counts(recording):
    return {(call["symbol"], call["workload"] or call["reason"]): call["count"] for call in recording.calls}


@pytest.mark.thorough
def test_numpy_and_scipy_calls_become_row_major_workloads_with_their_libraries(tmp_path):
    script = """if True:
        import numpy as np
        from scipy.linalg import blas
        a, b = np.ones((20, 30)), np.ones((30, 50), order="F")
        for _ in range(3):
            assert (a[:, :10] @ b[:10] == 10).all() and (a @ a.T == 30).all() and (a @ b[:, 0] == 30).all()
        z = np.asfortranarray(a, np.complex64)
        blas.cgemm(1j, z, z, beta=2, c=np.ones((30, 30), np.complex64), trans_a=2)
        blas.cgemv(1, z, z[:, 0], trans=2)
        blas.cherk(1, z, lower=1)
        blas.dtrsm(1, np.eye(30), b, lower=1, trans_a=1, diag=1)
        blas.dsyr2k(1, b, b)
        blas.dsymm(0, np.eye(30), b)
    """
    recording = tw.record([sys.executable, "-c", script], tmp_path / "calls.jsonl")
    assert recording.returncode == 0
    assert counts(recording) == {
        ("scipy_cblas_dgemm64_", "gemm:20x50x10:f64:tb:lda=30:ldb=30"): 3,
        ("scipy_cblas_dsyrk64_", "syrk:20x30:f64:upper"): 3,
        ("scipy_cblas_dgemv64_", "gemv:20x30:f64"): 3,
        ("scipy_cgemm_", "gemm:30x30x20:c64:tb:conjb"): 1,
        ("scipy_cgemv_", "gemv:30x20:c64:conja"): 1,
        ("scipy_cherk_", "herk:20x30:c64:upper:ta"): 1,
        ("scipy_dtrsm_", "trsm:50x30:f64:right:upper:ta:unit"): 1,
        ("scipy_dsyr2k_", "this routine has no kernels"): 1,
        ("scipy_dsymm_", "calls with an alpha of 0"): 1,
    }
    by_routine = {call["routine"]: call for call in recording.calls}
    assert "numpy" in by_routine["dgemm"]["library"] and "scipy.libs" in by_routine["cgemm"]["library"]
    assert (by_routine["dgemm"]["beta"], by_routine["cgemm"]["beta"]) == ("0", "other")
    assert 0 < recording.blas_seconds < recording.seconds and "dsyr2k" in recording.summary

    tasks = cli_json("tasks", tmp_path / "calls.jsonl")
    assert sorted(task["count"] for task in tasks) == [1, 1, 1, 1, 3, 3, 3]


def test_every_call_of_threads_and_children_counts_once_however_they_end(tool, tmp_path):
    """The reference `cblas_dgemm` calls `dgemm_`, which is ours again."""
    source = """
    static void *multiply(void *times) {
        double a[6] = {0}, c[5] __attribute__((aligned(16)));
        for (long i = 0; i < (long)times; i++) cblas_dgemm(ROWS, N, T, 2, 2, 3, 1, a, 3, a, 3, 0, c + 1, 2);
        return 0;
    }
    int main(int count, char **words) {
        if (count > 1) return multiply((void *)100) != 0;
        pthread_t threads[4];
        for (int i = 0; i < 4; i++) pthread_create(threads + i, 0, multiply, (void *)10000);
        for (int i = 0; i < 4; i++) pthread_join(threads[i], 0);
        if (!fork()) multiply((void *)1000), _exit(0);
        if (!fork()) execl(words[0], words[0], "again", NULL);
        if (!fork()) multiply((void *)10), raise(SIGKILL);
        while (wait(0) > 0) continue;
        multiply((void *)1), raise(SIGSEGV);
    }"""
    program = build_c(tool, tmp_path / "family", source, *with_netlib())
    recording = tw.record([program], tmp_path / "calls.jsonl")
    assert recording.returncode == -signal.SIGSEGV
    (call,) = recording.calls
    assert (call["workload"], call["count"], call["threads"]) == ("gemm:2x2x3:f64:tb", 41111, 1)
    assert call["alignment"][2] == 8 and call["library"] == str(netlib().resolve())


def test_two_callers_of_one_name_each_reach_their_own_library_with_its_integers(tool, tmp_path):
    library = """
    int isamax_(INT *n, float *x, INT *step) { return *n > 0 ? 2 : 0; }
    void dgemv_(char *t, INT *m, INT *n, double *alpha, double *a, INT *lda, double *x, INT *incx, double *beta,
                double *y, INT *incy) { *y = sizeof(INT); }"""
    caller = """
    void dgemv_();
    int width(void) {
        INT m = ROWS_OF_A, one = 1; double y, alpha = 1;
        dgemv_("N", &m, &one, &alpha, &y, &m, &y, &one, &alpha, &y, &one);
        return y;
    }"""
    for name, rows in (("int", 7), ("long", 2**32 + 7)):
        flags = ["-shared", "-fPIC", f"-DINT={name}", f"-DROWS_OF_A={rows}"]
        build_c(
            tool, tmp_path / f"use_{name}.so", caller, *flags, build_c(tool, tmp_path / f"{name}.so", library, *flags)
        )
    main = """int main(int count, char **words) {
        for (int i = 1; i < count; i++) {
            int (*width)(void) = dlsym(dlopen(words[i], RTLD_NOW), "width");
            if (width() != (strstr(words[i], "use_long") ? 8 : 4)) return 1;
        }
    }"""
    users = [tmp_path / f"use_{name}.so" for name in ("int", "long", "int", "long")]
    recording = tw.record([build_c(tool, tmp_path / "main", main), *users], tmp_path / "calls.jsonl")
    assert recording.returncode == 0
    seen = {(os.path.basename(call["library"]), call["shape"], call["count"]) for call in recording.calls}  # noqa: PTH119
    assert seen == {("int.so", "1x7", 2), ("long.so", f"1x{2**32 + 7}", 2)}


@pytest.fixture(params=["record -o calls.jsonl", "run", "run --stats stats.json"])
def command(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Store.for_writing(tmp_path / "default.db"):
        return [*COMMAND, *request.param.split(), "--"]


@pytest.mark.thorough
def test_streams_descriptors_the_environment_and_the_status_pass_through(command):
    reading, writing = os.pipe()
    script = f'cat; echo "$1 ${{LD_PRELOAD##*:}} $LC_CTYPE."; echo own >&2; echo piped >/dev/fd/{writing}; exit 7'
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("LC_", "LANG"))}
    result = subprocess.run(
        [*command, "sh", "-c", script, "sh", "--help"],
        input=b"\xff\0in",
        env=environment | {"LD_PRELOAD": "libm.so.6"},
        capture_output=True,
        pass_fds=[writing],
    )
    assert (result.returncode, result.stdout) == (7, b"\xff\0in--help libm.so.6 .\n")
    assert b"own\n" in result.stderr and os.read(reading, 99) == b"piped\n"


@pytest.mark.thorough
def test_signals_reach_the_program_and_one_that_kills_it_kills_the_command(command):
    script = 'trap "echo caught" INT; echo ready; while :; do sleep 0.05; done'
    with subprocess.Popen([*command, "sh", "-c", script], stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        process.send_signal(signal.SIGINT)
        assert process.stdout.readline() == b"caught\n"
        process.send_signal(signal.SIGUSR1)
        assert process.wait(60) == -signal.SIGUSR1


def test_mistakes_are_reported_before_the_program_starts(tmp_path):
    program = ["touch", tmp_path / "started"]
    (tmp_path / "damaged.db").write_bytes(b"SQLite format 3\0" + bytes(50))
    mistakes = {
        "no database": lambda: tw.run(program, db=tmp_path / "missing.db"),
        "damaged": lambda: tw.run(program, db=tmp_path / "damaged.db"),
        "would be overwritten": lambda: tw.record(program, tmp_path / "damaged.db"),
        "cannot write": lambda: tw.record(program, tmp_path),
        "cannot run": lambda: tw.record([tmp_path / "absent"], tmp_path / "calls.jsonl"),
        "as a list": lambda: tw.record("touch started", tmp_path / "calls.jsonl"),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(tw.Error, match=message):
            mistake()
    assert cli("run", "--db", tmp_path / "missing.db", "--", *program, status=2).stderr.count("\n") == 1
    assert [path.name for path in tmp_path.iterdir()] == ["damaged.db"]


LINE = {
    **{"calls_format": 1, "routine": "dgemm", "shape": "4x5x6", "workload": "gemm:4x5x6:f64", "count": 3},
    **{"seconds": 0.5, "threads": 2, "library": "/lib/libblas.so.3", "symbol": "dgemm_"},
}


def test_records_can_be_joined_and_say_what_was_skipped(tmp_path):
    lines = [LINE, LINE | {"threads": 1.0, "new": 0}, LINE | {"routine": "dsyr2k", "workload": None, "reason": "why"}]
    (tmp_path / "calls").write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, lines)))
    tally = read_sources(tmp_path / "calls")
    assert [(str(workload), count) for workload, count in tally.counts.items()] == [("gemm:4x5x6:f64", 6)]
    assert [call.threads for calls in tally.recorded.values() for call in calls] == [2, 1]
    assert tally.notes() == ["skipped (3x): dsyr2k: why (33.3% of the logged time)"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (json.dumps(LINE)[:-9], "one JSON object on each line"),
        (json.dumps(LINE | {"calls_format": 2}), "upgrade Tilewright"),
        ('{"format": 1}', "not a line of a call record"),
        (json.dumps(LINE | {"workload": "softmax:4x4"}), "one of BLAS's routines"),
        *((json.dumps(LINE | {name: [True]}), f"{name} cannot be") for name in [*LINE, "alignment", "beta"]),
        *((json.dumps({x: LINE[x] for x in LINE if x != name}), f"has no {name}") for name in LINE),
    ],
)
def test_a_damaged_line_is_named(tmp_path, line, message):
    (tmp_path / "calls").write_text(f"{json.dumps(LINE)}\n{line}\n")
    with pytest.raises(tw.Error, match=f"line 2: .*{message}"):
        read_sources(tmp_path / "calls")
