"""The memory-mapped image arrays of several data sets, indexed as one array."""

from collections.abc import Sequence

import numpy as np


class ImageArrays:
    def __init__(self, arrays: Sequence[np.ndarray]) -> None:
        self.arrays = [np.asarray(array) for array in arrays]  # np.memmap's indexing is slower.

    def __len__(self) -> int:
        return sum(map(len, self.arrays))

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        first_array, *other_arrays = self.arrays
        images, offset = first_array.take(indices, axis=0, mode="clip"), len(first_array)
        for array in other_arrays:
            mask = indices >= offset
            images[mask] = array.take(indices[mask] - offset, axis=0, mode="clip")
            offset += len(array)
        return images
