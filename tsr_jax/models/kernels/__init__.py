"""Machine code for convolutions on a CPU. Importing this module or `loader` imports no Numba."""

import numpy as np

LANES = 16  # Examples in a vector, which is a cache line. LLVM splits it into the CPU's registers.
PANEL = 6  # Output channels that are accumulated at once: 12 of AVX2's 16 registers.

# Winograd's F(4x4, 3x3) (Lavin and Gray, 2016). For a 6x6 tile d and a 3x3 kernel g, the 4x4
# outputs are OUTPUT @ ((KERNEL @ g @ KERNEL.T) * (INPUT @ d @ INPUT.T)) @ OUTPUT.T.
TILE, STRIDE, POINTS = 6, 4, 36
# They evaluate and interpolate polynomials at these nodes and at infinity. The usual 1 and 2 give
# larger rounding errors.
_NODES = np.array([0, 0.625, -0.625, 1.5, -1.5])
_BASIS = [np.poly(np.delete(_NODES, n)) for n in range(len(_NODES))]  # Lagrange's, not normalized.


def _create_evaluation_matrix(size: int) -> np.ndarray:
    return np.vstack([np.vander(_NODES, size, increasing=True), np.eye(size)[-1]])


INPUT_TRANSFORM = np.array([*(np.append(p[::-1], 0) for p in _BASIS), np.poly(_NODES)[::-1]])
KERNEL_TRANSFORM = _create_evaluation_matrix(3) / np.c_[[*map(np.polyval, _BASIS, _NODES), 1]]
OUTPUT_TRANSFORM = _create_evaluation_matrix(STRIDE).T
