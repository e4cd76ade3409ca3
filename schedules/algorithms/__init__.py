"""Other ways to compute a contraction, which a workload must allow: Winograd, Strassen and BLAS."""
