"""NumPy: a driven, leaking optical cavity. It integrates Lindblad's equation and prints the photon statistics."""

import sys

import numpy as np

steps, levels, dt = int(sys.argv[1]) if sys.argv[1:] else 3000, 96, 2e-3
lower = np.diag(np.sqrt(np.arange(1.0, levels)), 1).astype(complex)
raising = lower.conj().T.copy()
number = raising @ lower
drift = -1j * (0.5 * number + 0.01 * number @ number + 3 * (lower + raising)) - 0.5 * number
adjoint = drift.conj().T.copy()


def slope(state):
    return drift @ state + state @ adjoint + lower @ state @ raising


state = np.eye(levels, dtype=complex) / levels + 1e-3
for _ in range(steps):
    k1 = slope(state)
    k2 = slope(state + dt / 2 * k1)
    k3 = slope(state + dt / 2 * k2)
    k4 = slope(state + dt * k3)
    state += dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
print(np.trace(number @ state).real, np.trace(number @ number @ state).real)
