"""Winograd convolution with a 3x3 kernel, which needs a quarter of the multiplications.

Feature maps are (channels, height, width, batch). Each tile of LANES examples is transformed to
POINTS points, multiplied and transformed back before the next, so that it stays in the L2 cache.
"""

from collections.abc import Callable

import numpy as np

from tsr_jax.models.kernels import LANES, PANEL, POINTS, STRIDE, TILE, simd
from tsr_jax.models.kernels.ffi import Buffer, fill_zeros, get_pointer
from tsr_jax.models.kernels.simd import Line, Pointer, inline

type Corner = tuple[int, int, int]  # A tile's first row, column and example.
type TileFunction = Callable[[Buffer, Corner, Pointer, int], None]

# The transforms evaluate and interpolate polynomials at these nodes and at infinity (Lavin and
# Gray, 2016). The usual 1 and 2 give four times the rounding error.
_NODES = np.array([0, 0.625, -0.625, 1.5, -1.5])
_BASIS = [np.poly(np.delete(_NODES, n)) for n in range(len(_NODES))]  # Lagrange's, not normalized.
_NORMS = [np.polyval(polynomial, _NODES[n]) for n, polynomial in enumerate(_BASIS)]


def _create_evaluation_matrix(size: int) -> np.ndarray:
    return np.vstack([np.vander(_NODES, size, increasing=True), np.eye(size)[-1]])


# Along one axis, outputs = OUTPUT @ ((KERNEL @ kernel) * (INPUT @ inputs)).
INPUT_TRANSFORM = np.array([*(np.append(p[::-1], 0) for p in _BASIS), np.poly(_NODES)[::-1]])
KERNEL_TRANSFORM = _create_evaluation_matrix(3) / np.c_[[*_NORMS, 1]]
OUTPUT_TRANSFORM = _create_evaluation_matrix(STRIDE).T

_allocate_stage = simd.create_allocator(POINTS)  # For a tile between its two transformed axes.
_allocate_tile = simd.create_allocator(LANES * STRIDE * STRIDE)


@inline
def _count_tiles(y: Buffer) -> int:
    return -(-y.shape[1] // STRIDE) * -(-y.shape[2] // STRIDE) * (y.shape[3] // LANES)


@inline
def _locate_tile(x: Buffer, y: Buffer, tile: int) -> tuple[Corner, Corner]:
    """Its corners in `x` and in `y`."""
    vector_count, padding = y.shape[3] // LANES, (y.shape[1] - x.shape[1] + 2) // 2
    row, column = divmod(tile // vector_count, -(-y.shape[2] // STRIDE))
    top, left, lane = row * STRIDE, column * STRIDE, tile % vector_count * LANES
    return (top - padding, left - padding, lane), (top, left, lane)


@inline
def _get_line(data: Pointer, stride: int) -> Line:
    """Without bounds: no operation takes more than LANES vectors."""
    return Line(data, stride, 0, LANES)


@inline
def _get_row(maps: Buffer, channel: int, corner: Corner, row: int, size: int) -> Line:
    """Also prefetches that row of the next channel, which is too far for the CPU to predict."""
    top, left, lane = corner
    data = get_pointer(maps, channel, top + row, left) + lane
    for column in range(size):
        simd.prefetch(data + (maps.strides[0] + column * maps.strides[2]))
    return Line(data, maps.strides[2], -left, maps.shape[2] - left)


def _create_tile_reader(matrix: np.ndarray) -> TileFunction:
    transform, size = simd.create_transform(matrix), matrix.shape[1]

    @inline
    def read_tile(maps: Buffer, corner: Corner, points: Pointer, stride: int) -> None:
        """Writes `matrix @ tile @ matrix.T` to `points`, which is (POINTS, channels, LANES)."""
        stage, top = _allocate_stage(), corner[0]
        fill_zeros(stage, POINTS * LANES)
        for channel in range(maps.shape[0]):
            for row in range(max(0, -top), min(size, maps.shape[1] - top)):
                source = _get_row(maps, channel, corner, row, size)
                transform(source, _get_line(stage + row * TILE * LANES, LANES))
            for column in range(TILE):
                target = _get_line(points + (column * stride + channel * LANES), TILE * stride)
                transform(_get_line(stage + column * LANES, TILE * LANES), target)

    return read_tile


def _create_tile_writer(matrix: np.ndarray) -> TileFunction:
    transform, size = simd.create_transform(matrix), len(matrix)

    @inline
    def write_tile(maps: Buffer, corner: Corner, points: Pointer, stride: int) -> None:
        """Writes `matrix @ points @ matrix.T` to the tile."""
        stage = _allocate_stage()
        for channel in range(maps.shape[0]):
            for column in range(TILE):
                source = _get_line(points + (column * stride + channel * LANES), TILE * stride)
                transform(source, _get_line(stage + column * LANES, TILE * LANES))
            for row in range(min(size, maps.shape[1] - corner[0])):
                target = _get_row(maps, channel, corner, row, size)
                transform(_get_line(stage + row * TILE * LANES, LANES), target)

    return write_tile


_read_input = _create_tile_reader(INPUT_TRANSFORM)
_read_kernel = _create_tile_reader(KERNEL_TRANSFORM)
_write_output = _create_tile_writer(OUTPUT_TRANSFORM)
_read_output_gradient = _create_tile_reader(OUTPUT_TRANSFORM.T)
_write_kernel_gradient = _create_tile_writer(KERNEL_TRANSFORM.T)


@inline
def _view_as_maps(kernel: Buffer) -> Buffer:
    """One 3x3 tile, with a channel for each vector of a tap's weights."""
    shape = kernel.strides[1] // LANES, 3, 3, LANES
    return Buffer(kernel.data, shape, (LANES, kernel.strides[0], kernel.strides[1]))


@inline
def convolve(x: Buffer, kernel: Buffer, y: Buffer, scratch: Buffer) -> None:
    """`kernel` is (3, 3, panels of outputs, inputs * PANEL), with whole vectors in a row.

    For each point, `scratch` has a matrix of weights and then a vector for each channel. A point's
    outputs replace the inputs of the point before it.
    """
    stride = scratch.strides[0]
    weights, outputs = scratch.data, scratch.data + kernel.strides[1]
    inputs = outputs + stride
    _read_kernel(_view_as_maps(kernel), (0, 0, 0), weights, stride)
    for tile in range(_count_tiles(y)):
        x_corner, y_corner = _locate_tile(x, y, tile)
        _read_input(x, x_corner, inputs, stride)
        for point in range(POINTS):
            source, target = inputs + point * stride, outputs + point * stride
            for panel in range(kernel.shape[2]):
                sums = simd.create_sums()
                factors = weights + (point * stride + panel * kernel.shape[3])
                for i in range(x.shape[0]):
                    sums = simd.add_scaled(sums, source + i * LANES, factors + i * PANEL, 1)
                simd.store_sums(sums, _get_line(target + panel * PANEL * LANES, LANES))
        _write_output(y, y_corner, outputs, stride)


@inline
def _transpose_tile(y: Buffer, corner: Corner, first_channel: int, target: Buffer) -> None:
    """Copies LANES channels of a tile to `target`, with the examples and the channels swapped."""
    top, left, lane = corner
    for row in range(STRIDE):
        for column in range(STRIDE):
            is_inside = top + row < y.shape[1] and left + column < y.shape[2]
            data = get_pointer(y, first_channel, top + row, left + column) + lane
            source = Line(data, y.strides[0], 0, y.shape[0] - first_channel if is_inside else 0)
            pixel = get_pointer(target, 0, row, column)
            simd.transpose_vectors(source, _get_line(pixel, target.strides[0]))


@inline
def correlate(x: Buffer, y: Buffer, kernel: Buffer, scratch: Buffer) -> None:
    """The gradient is a sum over examples, so here a vector holds LANES output channels instead.

    `kernel` is (3, 3, groups of output channels, inputs * LANES). For each point, `scratch` has
    that matrix, then a vector for each example of `y`, and one for each channel of `x`.
    """
    stride, strides = scratch.strides[0], (STRIDE * STRIDE * LANES, STRIDE * LANES, LANES)
    transposed = Buffer(_allocate_tile(), (LANES, STRIDE, STRIDE, LANES), strides)
    weights, outputs = scratch.data, scratch.data + kernel.strides[1]
    inputs = outputs + LANES * LANES
    fill_zeros(scratch.data, POINTS * stride)
    for tile in range(_count_tiles(y)):
        x_corner, y_corner = _locate_tile(x, y, tile)
        _read_input(x, x_corner, inputs, stride)
        for group in range(kernel.shape[2]):
            _transpose_tile(y, y_corner, group * LANES, transposed)
            _read_output_gradient(transposed, (0, 0, 0), outputs, stride)
            for point in range(POINTS):
                source, factors = outputs + point * stride, inputs + point * stride
                target = weights + (point * stride + group * kernel.shape[3])
                for i in range(0, kernel.shape[3], PANEL * LANES):
                    sums = simd.create_sums()
                    for n in range(LANES):
                        sums = simd.add_scaled(sums, source + n * LANES, factors + (i + n), LANES)
                    simd.accumulate_sums(sums, target + i)
    _write_kernel_gradient(_view_as_maps(kernel), (0, 0, 0), weights, stride)
