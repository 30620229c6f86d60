"""The sampler's counter-based noise: a pure function of (seed, position, token id), in 32-bit arithmetic.

Every kernel set computes the same uniforms. Changing anything here changes every seeded text.
"""

import hashlib

import numpy as np

# The multipliers of MurmurHash3's 32-bit finaliser, and 2 ** 32 over the golden ratio.
MIX_FIRST, MIX_SECOND, GOLDEN = 0x85EBCA6B, 0xC2B2AE35, 0x9E3779B9
UNIFORM_BITS = 23  # with half a step added, still exact in float32 and so strictly inside (0, 1)


def seed_words(seed: int, choice: int = 0) -> tuple[int, int]:
    """Two signed 32-bit words for a request's seed and choice index; near seeds give unrelated words."""
    digest = hashlib.blake2b(f"{seed}/{choice}".encode(), digest_size=8).digest()
    return int.from_bytes(digest[:4], "little", signed=True), int.from_bytes(digest[4:], "little", signed=True)


def mix(words: np.ndarray) -> np.ndarray:
    words = (words ^ (words >> 16)) * np.uint32(MIX_FIRST)
    words = (words ^ (words >> 13)) * np.uint32(MIX_SECOND)
    return words ^ (words >> 16)


def gumbel(seed_low: int, seed_high: int, position: int, token_ids: np.ndarray) -> np.ndarray:
    """float32 noise for each candidate for the token at `position`."""
    low, high, at = np.array([[seed_low], [seed_high], [position]]).astype(np.uint32)
    first_key, second_key = mix(low + mix(at)), mix(high + mix(at ^ np.uint32(GOLDEN)))
    bits = mix(mix(token_ids.astype(np.uint32) + first_key) ^ second_key)
    uniform = ((bits >> (32 - UNIFORM_BITS)) + 0.5) / 2**UNIFORM_BITS
    return (-np.log(-np.log(uniform))).astype(np.float32)
