"""Faulty kernels for `SPEC`: each runs a real kernel, and then does some harm."""

from dataclasses import replace

from tilewright.backends.registry import backend_for, space_for
from tilewright.codegen.builder import Module
from tilewright.codegen.contraction.phases import operand_views
from tilewright.codegen.kernel import ENTRY, Frame, Signature
from tilewright.codegen.machine import emit_object
from tilewright.codegen.values import I32, PTR, VOID, Pointer
from tilewright.schedules.storage import Storage

M, N, K = 24, 40, 32
SPEC = f"matmul:{M}x{N}x{K}"


def skips_a_tile(fn, views, run):
    corner = views["out"].at(m=M - 1, n=N - 4).origin
    before = corner.load(4)
    run()
    corner.store(before)


def does_nothing(fn, views, run):
    pass


def is_slightly_off(fn, views, run):
    run()
    views["out"].origin.store(views["out"].origin.load() + 1e-3)


def writes_past_the_end(fn, views, run):
    run()
    (views["out"].origin + M * N).store(views["out"].origin.load())


def writes_before_the_start(fn, views, run):
    run()
    (views["out"].origin + -1).store(views["out"].origin.load())


def writes_into_an_input(fn, views, run):
    run()
    views["a"].origin.store(views["out"].origin.load())


def reads_past_an_input(fn, views, run):
    views["out"].origin.store((views["b"].origin + K * N).load())
    fn.call("getpid", I32)  # Keeps LLVM from dropping the store as overwritten.
    run()


def crashes(fn, views, run):
    fn.call("abort", VOID)


def hangs(fn, views, run):
    with fn.forever():
        fn.call("sched_yield", I32)


def plant(key, schedule, fault):
    target = key.setting.target
    backend = backend_for(target)
    module = Module(target)
    fn = module.function(ENTRY, [PTR], exported=True)
    frame = Frame(fn, Signature(key.workload.operands, Storage([]), {}))
    fault(
        fn,
        operand_views(frame, space_for(key).plan(schedule).product),
        lambda: fn.call("real", VOID, Pointer(fn.arguments[0], PTR)),
    )
    fn.ret()
    real = backend.source(key.workload, schedule, target).replace(ENTRY, "real")
    return replace(backend.compile(key.workload, schedule, target), code=emit_object([str(module), real], target))
