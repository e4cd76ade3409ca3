"""Kernels for NVIDIA GPUs: LLVM IR for one thread, and from that PTX."""
