"""Catching a program's BLAS calls, to record them or to serve them with tuned kernels. docs/blas.md describes it.

The interposer is native code that is generated here. Its entry points (`entries`) find the library that the caller
would have reached (`binding`) and put the arguments in one form (`decoding`). Then either the `recorder` times the
call, or the `server` looks it up in a `table` of the `races` that our kernels have won.
"""
