"""PyTorch: modules and FX graphs, decomposed into core ATen."""
