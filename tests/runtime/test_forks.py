"""A child that is forked while another thread is inside Tilewright can compile and run."""

import pytest
from helpers import python

SETUP = """
import os, signal, sys, threading, time
os.environ["TILEWRIGHT_CACHE"] = "off"
import tilewright as tw

def compile_and_run(rows=9):
    import numpy as np
    kernel = tw.compile(f"matmul:{rows}x9x9")
    assert (kernel(np.ones((rows, 9), "f"), np.ones((9, 9), "f")) == 9).all()

def fork(job=compile_and_run):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        job()
        os._exit(0)
    print(os.waitpid(child, 0)[1], flush=True)

def start(job):
    threading.Thread(target=job, daemon=True).start()
"""


def test_a_fork_during_the_first_imports():
    script = """
start(lambda: tw.compile("matmul:8x8x8"))
while "numpy" not in sys.modules:
    time.sleep(0.001)
fork()
"""
    assert python(SETUP + script).split() == ["0"]


def test_a_fork_while_a_thread_holds_each_lock():
    script = """
import llvmlite.binding as llvm, numpy as np
from tilewright.ir import expr, graph
from tilewright.runtime import loader

inside, parent = threading.Event(), os.getpid()
compile_and_run()

def hold(lock, seconds):
    with lock:
        inside.set()
        time.sleep(seconds)

def fork_inside(job, in_child=compile_and_run):
    inside.clear()
    start(job)
    inside.wait()
    fork(in_child)

@tw.jit
def stuck_in_the_parent(x):
    if os.getpid() == parent:
        inside.set()
        time.sleep(1000)
    return x + 1

def call_it():
    assert stuck_in_the_parent(np.ones(3)).tolist() == [2, 2, 2]

properties = [member.lock for member in vars(graph.Graph).values() if hasattr(member, "lock")]
fork_inside(lambda: hold(llvm.ffi.lib._lock, 0.1))
fork_inside(call_it, call_it)
for lock in (*properties, expr._lock):
    inside.clear()
    start(lambda: hold(lock, 1000))
    inside.wait()
fork_inside(lambda: hold(loader._lock, 1000), call_it)
"""
    assert python(SETUP + script).split() == ["0"] * 3


@pytest.mark.thorough
def test_forks_at_any_moment_of_another_threads_compiles(tuned_db):
    script = f"""
import itertools, numpy
os.environ["TILEWRIGHT_DB"] = {str(tuned_db)!r}
start(lambda: [compile_and_run(10 + rows % 50) for rows in itertools.count()])
for delay in range(16):
    time.sleep(delay / 500)
    fork()
os._exit(0)
"""
    assert python(SETUP + script).split() == ["0"] * 16
