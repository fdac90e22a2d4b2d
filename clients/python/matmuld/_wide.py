"""float64, which the protocol does not carry. A row far from 1 travels scaled by a power of two."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from matmuld._arrays import BF16, F32, F64, STORAGE, Array
from matmuld._errors import error_for
from matmuld._native import scale_rows
from matmuld._product import REDUCTIONS

if TYPE_CHECKING:
    from matmuld._native import Options

_F32_LEAST_NORMAL = float(np.finfo(np.float32).tiny)
_NOT_SCALED: Array = np.zeros((), np.intc)


def scaled(rows: Array) -> tuple[Array, Array]:
    """float32 rows, and for each the power of two that gives the original back."""
    narrow, exponents = np.empty(rows.shape, np.float32), np.zeros(rows.shape[:-1], np.intc)
    if rows.ndim and rows.size:
        scale_rows(rows if rows.flags.aligned else rows.copy(), narrow, exponents, rows.shape[-1])
    return narrow, exponents


def rounded(rows: Array, remedy: str) -> Array:
    """float32 rows without scaling. Refuses a row that would overflow, or lose its digits."""
    with np.errstate(over="ignore", under="ignore"):
        narrow = rows.astype(np.float32)
    largest = np.abs(rows).max(-1, initial=0, where=np.isfinite(rows))
    too_large = (np.isinf(narrow) & np.isfinite(rows)).any(-1)
    too_small = (largest < _F32_LEAST_NORMAL) & (narrow != rows).any(-1, where=np.isfinite(rows))
    if (too_large | too_small).any():
        row = np.argmax(too_large | too_small)
        size = "large" if too_large.flat[row] else "small"
        message = f"row {row} has values up to {largest.flat[row]:.3g}, too {size} for float32; {remedy}"
        raise error_for("bad_request", message)
    return narrow


def entry_of(info: dict[str, Any], matrix: str | None) -> dict[str, Any]:
    """Empty for an unknown matrix, which the daemon will refuse."""
    name = info.get("default_matrix") if matrix is None else matrix
    return next((entry for entry in info["matrices"] if entry["name"] == name), {})


def _narrowed(values: Array, code: int) -> Array:
    if code != BF16:
        return values.astype(STORAGE[code], copy=False)
    bits = values.astype(np.float32).view(np.uint32)
    nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(values), 0x7FFF, nearest_even).astype(STORAGE[BF16])


class WideProduct:
    """A product whose rows or result are float64. Send `rows`, of `code`, and ask for `out_code`."""

    def __init__(self, rows: Array, code: int, out_code: int, options: Options) -> None:
        self._given, self._options, self._final_code = rows, options, out_code or code
        self.rows, self._exponents = scaled(rows) if code == F64 else (rows, _NOT_SCALED)
        self.code = F32 if code == F64 else code
        self.is_scaled = bool(self._exponents.any())
        self.out_code = F32 if self.is_scaled or self._final_code == F64 else self._final_code
        self._scaled_rows = self.rows
        self._effect = "proportional"

    def adapt(self, info: dict[str, Any]) -> bool:
        """Learns what scaling a row does to its result on this matrix. True if that is news."""
        entry = entry_of(info, self._options[0])
        if entry.get("normalize"):
            effect = "none"
        elif entry.get("epilogue") or self._options[2] == REDUCTIONS["logsumexp"]:
            effect = "unknown"
        else:
            effect = "proportional"
        if effect == self._effect:
            return False
        remedy = "a scale cannot be undone after an epilogue or logsumexp, so bring the row into range"
        self.rows = rounded(self._given, remedy) if effect == "unknown" else self._scaled_rows
        self._effect = effect
        return True

    def finish(self, result: Array) -> Any:
        """The daemon's result, in the dtype that was asked for and at the rows' own scale."""
        top_k, reduce = self._options[1:3]
        if self.out_code == self._final_code and not self.is_scaled:
            return result
        values = (result[0] if top_k else result).astype(np.float64)
        with np.errstate(over="ignore", under="ignore"):
            if self.is_scaled and self._effect == "proportional":
                np.ldexp(values, self._exponents if reduce else self._exponents[..., None], out=values)
            values = _narrowed(values, self._final_code)
        return (values, result[1].copy()) if top_k else values
