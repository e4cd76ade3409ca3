"""LLVM IR generators, and the way from IR to machine code."""
