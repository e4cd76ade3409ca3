"""Running kernels' tasks on the OpenMP threads of a framework.

Those threads spin for milliseconds after each of the framework's own operators, and would take the cores from our pool.
"""

import ctypes
import os
from functools import cache

from tilewright.codegen.builder import Module
from tilewright.codegen.pool import PARALLEL
from tilewright.codegen.values import I32, I64, PTR, VOID, Pointer
from tilewright.targets.host import host_target

from .loaded import Loaded, immortal
from .loader import load_module, shared_pool

_OPENMP = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
_OWN_POOL = "tilewright_own_pool"


@cache
def pool_of(library: str) -> Loaded | None:
    """A stand-in for our pool, on the OpenMP runtime that a loaded library uses, if it uses one."""
    try:
        handle = ctypes.CDLL(library, os.RTLD_NOLOAD)
        imports = {f"lent_{name}": ctypes.cast(handle[name], ctypes.c_void_p).value or 0 for name in _OPENMP}
    except (OSError, AttributeError):
        return None
    return immortal(load_module(_generate(os.getpid()), PARALLEL, imports | {_OWN_POOL: shared_pool().address}))


def _generate(process: int) -> Module:
    module = Module(host_target())
    member = module.function("tilewright_member", [PTR], baseline=True)
    job = Pointer(member.arguments[0], I64)
    # OpenMP may give fewer threads than were asked for.
    number, team = (member.call(f"lent_{name}", I32).convert("sext", I64) for name in _OPENMP[1:])
    for index in member.loop(0, (job + 2).load()):
        with member.when((member.index(index) % team).equals(number)):
            member.call_address(job.to(PTR).load(), VOID, (job + 1).to(PTR).load(), index)
    member.ret()

    fn = module.function(PARALLEL, [PTR, PTR, I64], exported=True, baseline=True)
    task, context, count = fn.arguments
    # In a forked child, GNU OpenMP waits for ever for the threads that its parent had.
    with fn.when(~fn.call("getpid", I32).equals(process)):
        fn.call(_OWN_POOL, VOID, task, context, count)
        fn.ret()
    job = fn.local(I64, 3)
    job.to(PTR).store(task)
    (job + 1).to(PTR).store(context)
    (job + 2).store(count)
    fn.call("lent_GOMP_parallel", VOID, fn.address_of(member), job, count.convert("trunc", I32), fn.value(I32(0)))
    fn.ret()
    return module
