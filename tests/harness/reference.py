"""The float64 product, and the rules by which a result is right."""

import numpy as np

from harness.wire import DTYPES, dtype_name

# The batch heights of FlashInfer-Bench's gemm_n2048_k4096.
HEIGHTS = (1, 2, 4, 5, 6, 8, 15, 16, 17, 25, 32, 34, 63, 64, 93, 128, 172, 289, 492, 952, 969)
HEIGHTS += (8828, 11006, 11938, 12251, 12853, 14915, 15813, 16294)

_ELEMENT_TOLERANCE = 0.01
_NORM_TOLERANCE = {"f16": 5e-4, "bf16": 4e-3, "f32": 5e-4}


def random_rows(rows, columns, dtype="f16", seed=0):
    """Standard normal values, rounded to `dtype`. The seed is mixed with the shape."""
    generator = np.random.default_rng([seed, rows, columns])
    return generator.standard_normal((rows, columns), np.float32).astype(DTYPES[dtype])


def reference(a, b):
    """A · Bᵀ in float64, with A first rounded to B's dtype as the daemon rounds it."""
    return a.astype(b.dtype).astype(np.float64) @ b.astype(np.float64).T


def assert_right(result, expected):
    """No element is off by over 0.01 both absolutely and relatively, nor the whole by its dtype's bound."""
    assert result.shape == expected.shape, f"wanted shape {expected.shape}, got {result.shape}"
    error = np.abs(result.astype(np.float64) - expected)
    wrong = ~(error <= _ELEMENT_TOLERANCE * np.maximum(1, np.abs(expected)))  # so that NaN is wrong
    _assert_none(wrong, result, expected, "are wrong")
    error_norm, norm = np.linalg.norm(error), np.linalg.norm(expected)
    bound = _NORM_TOLERANCE[dtype_name(result)]
    assert error_norm <= bound * norm, f"the relative error is {error_norm / norm:.2e}, over {bound}"


def assert_same_bits(result, expected):
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype), (
        f"wanted {expected.shape} of {expected.dtype}, got {result.shape} of {result.dtype}"
    )
    bits = f"u{result.itemsize}"
    _assert_none(result.view(bits) != expected.view(bits), result, expected, "differ")


def _assert_none(mask, result, expected, complaint):
    if mask.any():
        first = tuple(int(index) for index in np.argwhere(mask)[0])
        raise AssertionError(
            f"{mask.sum()} of {mask.size} values {complaint}; at {first}, "
            f"wanted {expected[first]}, got {result[first]}"
        )
