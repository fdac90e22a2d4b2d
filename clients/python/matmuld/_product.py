"""What a product asks for and what it gives, whichever client carries it."""

from __future__ import annotations

import math
import mmap
import operator
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypeAlias, TypeVar

import numpy as np

from matmuld._arrays import F32, LONG_NAMES, NAMES, STORAGE, Array, array_over, dtype_code, like
from matmuld._errors import Error, error_for

if TYPE_CHECKING:
    from matmuld._native import Connection, Options, Outcome

Reduction: TypeAlias = Literal["sum", "min", "max", "nanmin", "nanmax", "logsumexp"]
ArrayT = TypeVar("ArrayT")

REDUCTIONS = {None: 0, "sum": 1, "min": 2, "max": 3, "nanmin": 4, "nanmax": 5, "logsumexp": 6}
_TOP_K_MAX = 65536
_TIMEOUT_S_MAX = 1e9

# Of one product, while puts keep changing the matrix's form under it.
TRIES_MAX = 64

# From here up, a result left in shared memory is cheaper than a copy out of it. From four pages up,
# it has its pages to itself, which a fork needs.
_SHARED_RESULT_BYTES = max(64 << 10, 4 * mmap.PAGESIZE)


class TopK(tuple[ArrayT, ArrayT], Generic[ArrayT]):
    """Unpacks as `values, indices`: each row's largest values, descending, and their columns.

    `version` and `label` are those of the matrix that they came from.
    """

    version: str
    label: str | None

    def __new__(cls, values: ArrayT, indices: ArrayT, version: str, label: str | None) -> Self:
        self = super().__new__(cls, (values, indices))
        self.version, self.label = version, label
        return self

    @property
    def values(self) -> ArrayT:
        return self[0]

    @property
    def indices(self) -> ArrayT:
        return self[1]

    def __getnewargs__(self) -> tuple[Any, ...]:
        return *self, self.version, self.label

    def __repr__(self) -> str:
        return (
            f"TopK(values={self[0]!r}, indices={self[1]!r}, version={self.version!r}, label={self.label!r})"
        )


@dataclass(frozen=True, slots=True)
class Matrix:
    """A matrix as it was when the daemon was asked. `dtype` is "f16", "bf16" or "f32"."""

    name: str
    n: int
    k: int
    dtype: str
    version: str
    label: str | None

    @property
    def shape(self) -> tuple[int, int]:
        return self.n, self.k


def describe(connection: Connection, matrix: str | None) -> Matrix:
    name, n, k, dtype, version, label = connection.describe(matrix)
    return Matrix(name, n, k, NAMES[dtype], version_text(version), label or None)


def version_text(version: int) -> str:
    return f"{version:016x}"


def _version_number(version: str) -> int:
    if not re.fullmatch("[0-9a-f]{16}", version):
        raise error_for("version_mismatch", f"a version is 16 hexadecimal digits, got {version!r}")
    return int(version, 16)


def microseconds(timeout: float) -> int:
    if not timeout > 0:
        raise ValueError(f"a timeout is a positive number of seconds, or None, got {timeout}")
    return math.ceil(min(timeout, _TIMEOUT_S_MAX) * 1e6)


def checked_top_k(k: int) -> int:
    if not 1 <= operator.index(k) <= _TOP_K_MAX:
        raise ValueError(f"k must be from 1 to {_TOP_K_MAX}, got {k}")
    return int(k)


def make_options(
    matrix: str | None,
    top_k: int,
    reduce: str | None,
    version: str | None,
    label: str | None,
    timeout: float | None,
) -> Options:
    if reduce not in REDUCTIONS:
        raise ValueError(
            f"the reduction must be one of {', '.join(filter(None, REDUCTIONS))}, got {reduce!r}"
        )
    number = None if version is None else _version_number(version)
    return matrix, top_k, REDUCTIONS[reduce], number, label, 0 if timeout is None else microseconds(timeout)


class Layout:
    """The sizes of one product. A top-k result has shape (2, ..., k): the values, then the indices' bits."""

    __slots__ = ("columns", "m", "out_code", "shape")

    def __init__(
        self, matrix: Matrix, shape: tuple[int, ...], code: int, out_code: int, options: Options
    ) -> None:
        if not shape or shape[-1] != matrix.k:
            message = (
                f'matrix "{matrix.name}" needs a last dimension of K={matrix.k}, got shape {tuple(shape)}'
            )
            raise error_for("shape_mismatch", message)
        top_k, reduce = options[1:3]
        leading = shape[:-1]
        self.m = math.prod(leading)
        self.columns = top_k or (1 if reduce else matrix.n)
        self.shape = (2, *leading, top_k) if top_k else leading if reduce else (*leading, matrix.n)
        self.out_code = F32 if top_k or reduce else out_code or code
        if matrix.dtype == "f32":
            return
        if code != F32 and NAMES[code] != matrix.dtype:
            raise _wrong_dtype(matrix, "takes", code)
        if self.out_code != F32 and NAMES[self.out_code] != matrix.dtype:
            raise _wrong_dtype(matrix, "gives", self.out_code)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * STORAGE[self.out_code].itemsize

    def new_result(self, connection: Connection, shared: bool) -> Array:
        dtype = STORAGE[self.out_code]
        if shared and self.m * self.columns * dtype.itemsize >= _SHARED_RESULT_BYTES:
            try:
                if (buffer := connection.alloc_if_room(self.nbytes)) is not None:
                    return array_over(buffer, self.shape, dtype)
            except Error as error:
                if error.code not in ("overloaded", "too_large", "no_resources"):
                    raise
        return np.empty(self.shape, dtype)

    def check_outcome(self, outcome: Outcome) -> None:
        if outcome[0] != self.columns:
            message = f"the matrix had N={self.columns} and was replaced by one with N={outcome[0]}"
            raise error_for("shape_mismatch", message, retry=True)


def check_out(shape: tuple[int, ...], code: int, wanted_shape: tuple[int, ...], wanted_code: int) -> None:
    if shape != wanted_shape:
        raise error_for("shape_mismatch", f"out must have shape {wanted_shape}, got {shape}")
    if code != wanted_code:
        message = f"out must be {LONG_NAMES[wanted_code]}, as out_dtype says, got {LONG_NAMES[code]}"
        raise error_for("dtype_mismatch", message)


def _wrong_dtype(matrix: Matrix, verb: str, code: int) -> Error:
    wanted = LONG_NAMES[dtype_code(matrix.dtype)]
    message = f'matrix "{matrix.name}" {verb} {wanted}, float32 or float64, not {LONG_NAMES[code]}'
    return error_for("dtype_mismatch", message)


def may_be_stale(error: Error) -> bool:
    """Whether a remembered description of a matrix that has since been replaced could be the cause."""
    return error.code in ("shape_mismatch", "dtype_mismatch", "bad_request")


def had_another_n(error: Error, options: Options) -> bool:
    """Whether the result did not fit its array. A put can cause that and be undone before the next
    `describe`, so the product is worth repeating even if the matrix looks unchanged."""
    is_dense = not options[1] and not options[2]
    return is_dense and (error.code == "bad_request" or (error.code == "shape_mismatch" and error.retry))


def top_k_result(both: Any, outcome: Outcome, original: object) -> TopK[Any]:
    if isinstance(both[0], np.ndarray):
        values, indices = like(both[0], original), like(both[1].view(np.int32), original)
    else:
        import torch

        values, indices = both[0], both[1].view(torch.int32)
    if not isinstance(indices, np.ndarray):
        indices = indices.long()  # as torch.topk gives, and torch.gather needs
    return TopK(values, indices, version_text(outcome[1]), outcome[2] or None)
