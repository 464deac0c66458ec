"""Conversion of logits to class ids. On a CPU, `torch.argmax` would take as long as the whole network."""

from functools import reduce
from itertools import combinations
from operator import and_

import numpy as np
import torch
from torch import Tensor

from napari_noisyseg.arrays import Array, Labels

_BYTE_ONES = np.uint32(0x01010101)


def subtract_first_class(by_class: Tensor) -> Tensor:
    """Return the later rows of (class, ...) `by_class` minus its first row."""
    return by_class[1:] - by_class[0]


def compute_argmax(differences: Tensor) -> Labels:
    """Return uint8 class ids, from 1, given the (class - 1, ...) `differences` of `subtract_first_class`."""
    if not differences.is_cpu:
        best, index = differences.max(0)
        return torch.where(best > 0, index.byte() + 2, 1).cpu().numpy()
    # Positive floats have the order of their bit patterns, and NumPy compares integers quickly.
    planes = differences.contiguous().view(torch.int16 if differences.element_size() == 2 else torch.int32).numpy()
    labels: Labels = (planes[0] > 0).view(np.uint8) + 1
    # Starting `highest` at 0 would be shorter, but a maximum against a scalar is several times slower.
    highest = planes[0]
    for class_id, plane in enumerate(planes[1:], 3):
        np.maximum(labels, ((plane > highest) & (plane > 0)).view(np.uint8) * np.uint8(class_id), out=labels)
        if class_id <= len(planes):
            highest = np.maximum(highest, plane)
    return labels


def compute_pairwise_differences(by_class: Tensor) -> Tensor:
    """Return the later row minus the earlier, for every pair of rows of (class, ...) `by_class`."""
    return torch.stack([later - earlier for earlier, later in combinations(by_class, 2)])


def decode_pairwise_signs(signs: Array, class_count: int) -> Labels:
    """Return (batch, height, width) class ids from (batch, height / 2, width / 2, pair × 4) uint8 `signs`.

    A sign is 255 where the pair's later class has the greater logit, else 0. A 2×2 block is processed as one uint32.
    """
    words = signs.view(np.uint32)
    pair_signs = {pair: words[..., index] for index, pair in enumerate(combinations(range(class_count), 2))}
    blocks = np.full(words.shape[:3], _BYTE_ONES)
    for index in range(1, class_count):
        is_greater = (sign if index == pair[1] else ~sign for pair, sign in pair_signs.items() if index in pair)
        blocks += (reduce(and_, is_greater) & _BYTE_ONES) * np.uint32(index)
    rows = np.ascontiguousarray(blocks[..., None].view(np.uint16).swapaxes(2, 3))
    return rows.view(np.uint8).reshape(len(rows), 2 * rows.shape[1], -1)
