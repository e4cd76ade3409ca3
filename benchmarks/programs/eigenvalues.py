"""SciPy: the largest eigenvalues of a kernel matrix, by subspace iteration with a Cholesky QR."""

import sys

import numpy as np
from scipy.linalg import blas, cholesky, eigvalsh
from scipy.spatial.distance import cdist

steps = int(sys.argv[1]) if sys.argv[1:] else 3000
random = np.random.default_rng(0)
points = random.random((800, 6))
matrix = np.asfortranarray(np.exp(-4 * cdist(points, points)))
basis = np.asfortranarray(random.standard_normal((800, 48)))
for _ in range(steps):
    image = blas.dsymm(1.0, matrix, basis)
    triangle = cholesky(blas.dsyrk(1.0, image, trans=1), check_finite=False)
    basis = blas.dtrsm(1.0, triangle, image, side=1)
print(*eigvalsh(blas.dgemm(1.0, basis, blas.dsymm(1.0, matrix, basis), trans_a=1))[-5:])
