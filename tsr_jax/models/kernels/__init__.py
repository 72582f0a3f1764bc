"""Machine code for convolutions on a CPU. Neither this module nor `loader` imports Numba.

`direct` and `winograd` each have `convolve`, at stride 1, and `correlate`, which is the gradient
of its weights. The batch is a multiple of LANES. The padding is the same on every side, so the
shapes determine it.
"""

LANES = 16  # Examples in a vector, which is a cache line. LLVM splits it into the CPU's registers.
PANEL = 6  # Vectors that are accumulated at once: 12 of AVX2's 16 registers.
TILE, STRIDE = 6, 4  # Winograd computes 4x4 outputs from 6x6 inputs.
POINTS = TILE * TILE
