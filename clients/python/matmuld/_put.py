"""The arguments of a put, as they travel."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias

import numpy as np

from matmuld._arrays import BF16, F32, F64, Array, is_tensor, to_rows
from matmuld._errors import error_for
from matmuld._native import vector_fault
from matmuld._wide import rounded, scaled

WeightsLayout: TypeAlias = Literal["nk", "kn"]

_LAYOUTS = {None: 0, "nk": 1, "kn": 2}


def host_rows(values: Any) -> tuple[Array, int]:
    return to_rows(values.cpu() if is_tensor(values) else values)


def widened(values: Array, code: int) -> Array:
    """The same numbers in a dtype that NumPy has."""
    return (values.astype(np.uint32) << 16).view(np.float32) if code == BF16 else values


def pack_weights(
    weights: Any, layout: WeightsLayout | None, is_normalized: Callable[[], bool]
) -> tuple[Array, int, int, int, int]:
    """The values, N, K, and the numbers of their dtype and layout."""
    if layout not in _LAYOUTS:
        raise ValueError(f'the layout must be "nk" or "kn", got {layout!r}')
    values, code = host_rows(weights)
    if values.ndim != 2:
        wanted = "(K, N)" if layout == "kn" else "(N, K)"
        raise error_for("shape_mismatch", f"weights must have shape {wanted}, got {values.shape}")
    rows = values.T if layout == "kn" else values
    n, k = rows.shape
    if code != F64:
        return values, n, k, code, _LAYOUTS[layout]
    rows = np.ascontiguousarray(rows)
    narrow, exponents = scaled(rows)
    if exponents.any() and not is_normalized():
        narrow = rounded(rows, "scale the weights")
    return narrow, n, k, F32, _LAYOUTS[layout and "nk"]


def pack_vectors(vectors: Mapping[str, Any], n: int) -> tuple[tuple[str, bytes], ...]:
    return tuple((name, _pack_vector(name, vector, n)) for name, vector in vectors.items())


def _pack_vector(name: str, vector: Any, n: int) -> bytes:
    values = widened(*host_rows(vector))
    if values.size != n or max(values.shape, default=1) != n:
        raise error_for("shape_mismatch", f'vector "{name}" must have N={n} values, got shape {values.shape}')
    values = values.astype(np.float64).ravel()
    if fault := vector_fault(values):
        index, why = fault
        raise error_for(
            "bad_request", f'vector "{name}": the value at {index} is {values[index]:.12g}, which {why}'
        )
    return values.astype(np.float32).tobytes()
