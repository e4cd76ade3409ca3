"""The one generator of matrix products and convolutions on a CPU."""
