"""BLAS's routines: their products, and what they add to the contraction's plan, menu and features."""
