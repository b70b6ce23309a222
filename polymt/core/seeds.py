"""Randomness as a function of names and numbers, so that nothing has a random state to save."""

import numpy as np
import xxhash


def derive_seed(*key: int | str) -> int:
    return xxhash.xxh3_64_intdigest("\0".join(map(str, key)).encode()) >> 1


def generator(*key: int | str) -> np.random.Generator:
    return np.random.Generator(np.random.SFC64(derive_seed(*key)))
