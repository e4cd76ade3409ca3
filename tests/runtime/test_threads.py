import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import python

import tilewright as tw

SETUP = """
import os, signal, threading, time, numpy as np, tilewright as tw
kernel = tw.compile("matmul:150x300x400", threads=3)
a, b = np.ones((150, 400), "f"), np.ones((400, 300), "f")
def check():
    assert (kernel(a, b) == 400).all()
def threads():
    return set(os.listdir("/proc/self/task"))
"""

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.mark.parametrize("threads", [1, 4])
def test_concurrent_callers_get_their_own_answers_bit_for_bit(threads):
    kernel = tw.compile("matmul:130x260x520:tb", threads=threads)
    assert kernel.workspace_bytes > 0
    rng = np.random.default_rng(0)
    cases = [(rng.random((130, 520), np.float32), rng.random((260, 520), np.float32)) for _ in range(6)]
    expected = [kernel(a, b) for a, b in cases]

    def is_steady(index):
        return all(np.array_equal(kernel(*cases[index]), expected[index]) for _ in range(40))

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(is_steady, range(6)))


@on_linux
def test_workers_start_once_and_sleep_when_idle():
    script = """
before = threads(); check(); workers = threads() - before
assert len(workers) == 2, workers
for _ in range(3):
    for _ in range(2000):
        states = [open(f"/proc/self/task/{w}/stat").read().rpartition(")")[2].split()[0] for w in workers]
        if states == ["S", "S"]:
            break
        time.sleep(0.01)
    print(*states); check()
assert threads() - before == workers
time.sleep(0.2)
assert all(os.sched_getaffinity(int(w)) == os.sched_getaffinity(0) for w in workers)
"""
    assert python(SETUP + script).split() == ["S"] * 6


@on_linux
def test_a_forked_child_gets_its_own_workers_even_if_forked_mid_call():
    script = """
def spin():
    while True: check()
check(); threading.Thread(target=spin, daemon=True).start()
for _ in range(10):
    if (child := os.fork()) == 0:
        signal.alarm(60); check(); check()
        os._exit(0 if len(threads()) == 3 else 1)
    print(os.waitpid(child, 0)[1])
"""
    assert python(SETUP + script).split() == ["0"] * 10


@pytest.mark.parametrize(("size", "releases"), [(400, True), (8, False)])
def test_the_gil_is_released_unless_the_call_is_tiny(size, releases):
    kernel = tw.compile(f"matmul:{size}x{size}x{size}", threads=1)
    a, out = np.ones((size, size), np.float32), np.empty((size, size), np.float32)
    kernel(a, a, out=out)
    go, ran = threading.Event(), []
    other = threading.Thread(target=lambda: go.wait() and ran.append(True))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # Now another thread runs only if this one gives up the GIL.
    try:
        other.start()
        go.set()
        for _ in range(2000):
            if not ran:
                kernel(a, a, out=out)
        other_ran = bool(ran)
    finally:
        sys.setswitchinterval(interval)
    other.join()
    assert other_ran == releases
