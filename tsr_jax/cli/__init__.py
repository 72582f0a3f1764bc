"""Flags in, one library call, text out."""

import os

# Otherwise NumPy's idle threads spin after its import and each matmul, on the cores that XLA needs.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
