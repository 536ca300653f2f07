"""Random values and permutations in NumPy. The compiled kernel makes the same permutations.

Reference:
    Steele, Lea and Flood (2014), "Fast splittable pseudorandom number generators", OOPSLA, 453-472.
"""

from typing import Any

import numpy as np

from betahat.kernels.arrays import Floats, Ints

SPLITMIX_INCREMENT = np.uint64(0x9E3779B97F4A7C15)


def mix_bits(state: Any) -> Any:
    """Map a SplitMix64 `state`, which is a uint64 scalar or array, to pseudorandom bits."""
    bits = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    return (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)


def draw_index(bits: Any, count: Any) -> Any:
    """Map the result of `mix_bits` to an index below `count`, which is at most 2³²."""
    return ((bits >> np.uint64(32)) * count) >> np.uint64(32)


def draw_probe_values(count: int) -> Floats:
    """Return uniform values of mean 0 and variance 1, from a fixed seed and without the import of `numpy.random`."""
    indices = draw_index(mix_bits(np.arange(1, count + 1, dtype=np.uint64) * SPLITMIX_INCREMENT), np.uint64(2**32))
    return np.asarray((indices + (0.5 - 2**31)) * (12**0.5 / 2**32))


def shuffle_values(values: Floats, first_indices: Ints, seeds: Ints) -> Floats:
    """See `KernelBackend.shuffle_values`."""
    steps = np.arange(1, len(values) + 1, dtype=np.uint64)
    first = first_indices.view(np.uint64)
    targets = first + draw_index(mix_bits(seeds.view(np.uint64)[:, None] + steps * SPLITMIX_INCREMENT), steps - first)
    draws = np.arange(len(seeds))
    shuffled = np.empty(targets.shape)
    for index, value in enumerate(values):
        shuffled[:, index] = shuffled[draws, targets[:, index]]
        shuffled[draws, targets[:, index]] = value
    return shuffled
