"""StableHLO and Linalg on tensors, read through the MLIR bindings of `iree-base-compiler`."""
