"""Running a kernel's tasks on the threads of the library that it stands in for.

A BLAS's workers spin for milliseconds after a call. A pool of ours would have to fight them for the cores whenever a
program mixes calls that we serve with calls that we pass. So ours is used only where the library has none to lend.
"""

from tilewright.codegen.builder import Module
from tilewright.codegen.pool import PARALLEL
from tilewright.codegen.values import I32, I64, VOID
from tilewright.targets.limits import MAX_THREADS

from .binding import BINDING
from .process import process_of, this_thread
from .words import Layout, address_of, call_at, function, is_set, widened

OWN_POOL = "tilewright_own_pool"

_JOB = Layout("task", "context", "count", "binding")
_SHARE = Layout("job", "index")


def generate_threads(module: Module) -> None:
    """Define the function through which kernels start their tasks."""
    on_openblas = function(module, "task_on_openblas", 1, VOID)
    share = _SHARE.at(on_openblas.arguments[0])
    job = _JOB.at(share["job"])
    call_at(on_openblas, job["task"], VOID, job["context"], share["index"])
    on_openblas.ret()

    # OpenMP may give fewer threads than were asked for.
    on_openmp = function(module, "tasks_on_openmp", 1, VOID)
    job = _JOB.at(on_openmp.arguments[0])
    binding = BINDING.at(job["binding"])
    member, team = (widened(call_at(on_openmp, binding[x], I32)) for x in ("omp_get_thread_num", "omp_get_num_threads"))
    for index in on_openmp.loop(0, job["count"]):
        with on_openmp.when((on_openmp.index(index) % team).equals(member)):
            call_at(on_openmp, job["task"], VOID, job["context"], index)
    on_openmp.ret()

    fn = function(module, PARALLEL, 3, VOID, exported=True)
    task, context, count = fn.arguments
    job, binding = _JOB.local(fn), BINDING.at(this_thread(fn)["binding"])
    job["task"], job["context"], job["count"], job["binding"] = task, context, count, binding.address
    with fn.when(is_set(binding["gotoblas_pthread"])):
        shares = address_of(fn.local(I64, MAX_THREADS * _SHARE.words))
        for index in fn.loop(0, count):
            share = _SHARE.at(shares, index)
            share["job"], share["index"] = job.address, index
        routine = address_of(fn.address_of(on_openblas))
        call_at(fn, binding["gotoblas_pthread"], I32, count, routine, shares, _SHARE.nbytes)
        fn.ret()
    # In a forked child, GNU OpenMP waits for ever for the threads that its parent had.
    with (
        fn.when(is_set(binding["GOMP_parallel"])),
        fn.when(widened(fn.call("getpid", I32)).equals(process_of(fn)["id"])),
    ):
        call_at(fn, binding["GOMP_parallel"], VOID, address_of(fn.address_of(on_openmp)), job.address, count, 0)
        fn.ret()
    fn.call(OWN_POOL, VOID, task, context, count)
    fn.ret()
