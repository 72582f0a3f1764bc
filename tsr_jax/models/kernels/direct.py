"""Direct convolution with a square kernel of any size.

Feature maps are (channels, height, width, batch). Kernels are (size, size, inputs, outputs), with
a multiple of PANEL outputs.
"""

from tsr_jax.models.kernels import LANES, PANEL, simd
from tsr_jax.models.kernels.ffi import Buffer, fill_zeros, get_pointer
from tsr_jax.models.kernels.simd import Line, inline

_SEGMENT_LENGTH = 56 * LANES  # A panel's segments of a row stay in the L1 cache.


@inline
def _get_panel(y: Buffer, output: int, row: int, offset: int) -> Line:
    data = get_pointer(y, output, row, 0) + offset
    return Line(data, y.strides[0], 0, y.shape[0] - output)


@inline
def convolve(x: Buffer, kernel: Buffer, y: Buffer, _: Buffer) -> None:
    size, (inputs, height, width, batch) = kernel.shape[0], x.shape
    padding = (y.shape[1] - height + size - 1) // 2
    for row in range(y.shape[1]):
        top = row - padding
        for output in range(0, y.shape[0], PANEL):
            for column in range(y.shape[2]):
                left = column - padding
                for lane in range(0, batch, LANES):
                    sums = simd.create_sums()
                    for a in range(max(0, -top), min(size, height - top)):
                        for b in range(max(0, -left), min(size, width - left)):
                            for i in range(inputs):
                                source = get_pointer(x, i, top + a, left + b) + lane
                                factors = get_pointer(kernel, a, b, i) + output
                                sums = simd.add_scaled(sums, source, factors, 1)
                    simd.store_sums(sums, _get_panel(y, output, row, column * batch + lane))


@inline
def correlate(x: Buffer, y: Buffer, kernel: Buffer, _: Buffer) -> None:
    """A tap's gradient is the dot product of `y` with the shifted `x`, row by row."""
    size, (inputs, height, width, batch) = kernel.shape[0], x.shape
    padding = (y.shape[1] - height + size - 1) // 2
    fill_zeros(kernel.data, kernel.shape[0] * kernel.strides[0])
    for row in range(y.shape[1]):
        top = row - padding
        for output in range(0, y.shape[0], PANEL):
            factors = _get_panel(y, output, row, 0)
            for start in range(0, y.strides[1], _SEGMENT_LENGTH):
                stop = min(start + _SEGMENT_LENGTH, y.strides[1])
                for i in range(inputs):
                    for a in range(max(0, -top), min(size, height - top)):
                        for b in range(size):
                            sums, source = simd.create_sums(), get_pointer(x, i, top + a, 0)
                            shift = (b - padding) * batch
                            first, end = max(start, -shift), min(stop, width * batch - shift)
                            for n in range(first, end, LANES):
                                sums = simd.add_products(sums, source + (n + shift), factors, n)
                            simd.accumulate_lanes(sums, get_pointer(kernel, a, b, i) + output)
