"""From a caller's ids, vectors, attributes and filters to what a table's operations send."""

from __future__ import annotations

import copy
import json
import math
import operator
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from matmuld._arrays import F32, F64, NAMES, Array, is_tensor, to_rows
from matmuld._errors import Error, error_for
from matmuld._wide import rounded, scaled

if TYPE_CHECKING:
    from matmuld._table import TableDefinition

# An upsert that is larger goes in parts.
_PART_ROWS = 1 << 15
_PART_BYTES = 16 << 20
_PART_JSON_BYTES = 1 << 20

_INT64_MAX = 2**63 - 1
_OBJECT = np.dtype(object)
_INFINITIES = ("Infinity", "-Infinity")  # as JSON carries them


def to_json(fields: Mapping[str, Any]) -> bytes:
    return json.dumps(fields, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()


def _as_list(values: Any, name: str) -> list[Any]:
    if hasattr(values, "tolist"):
        values = values.tolist()
    elif hasattr(values, "to_pylist"):  # Arrow's
        values = values.to_pylist()
    if isinstance(values, str | bytes | Mapping) or not hasattr(values, "__iter__"):
        raise error_for("shape_mismatch", f"{name} must be a list of values, got {type(values).__name__}")
    return values if type(values) is list else list(values)


def as_dict(values: Any, name: str) -> dict[str, Any]:
    if values is not None and not hasattr(values, "items"):
        raise error_for("bad_request", f"{name} must be a dict by name, got {type(values).__name__}")
    return {} if values is None else dict(values.items())


def _is_single(ids: Any) -> bool:
    return getattr(ids, "ndim", None) == 0 or not hasattr(ids, "__iter__")


def _checked_id(row: int, value: Any) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool) or abs(number) > _INT64_MAX:
        message = f"row {row}: an id must be an integer from 0 to 2^63 - 1, got {value!r:.100}"
        raise error_for("bad_request", message)
    return number


def to_ids(ids: Any, name: str = "ids") -> Array:
    """The daemon refuses those that are negative."""
    if getattr(ids, "ndim", 1) > 1:
        message = f"{name} must have one dimension, got shape {tuple(ids.shape)}; flatten them"
        raise error_for("shape_mismatch", message)
    if type(ids) is np.ndarray and ids.dtype.kind == "i":
        return np.ascontiguousarray(ids, np.int64)
    values = [ids] if _is_single(ids) else _as_list(ids, name)
    return np.array([_checked_id(row, value) for row, value in enumerate(values)], np.int64)


def _name_a_bad_row(vectors: Any, dim: int) -> None:
    for row, vector in enumerate(vectors if isinstance(vectors, list | tuple) else ()):
        values = np.asarray(vector)
        if values.shape[-1:] != (dim,) or values.dtype == object:
            raise error_for("shape_mismatch", f"row {row} must be {dim} numbers, got {vector!r:.100}")


def to_vectors(vectors: Any, table: TableDefinition) -> tuple[Array, int]:
    """As `to_rows`, with float64 narrowed. A cosine's vector is scaled if float32 could not hold it."""
    if not isinstance(vectors, np.ndarray) and hasattr(vectors, "to_numpy"):  # pandas's or Arrow's
        vectors = np.asarray(vectors)
    if getattr(vectors, "dtype", None) is _OBJECT:  # a column of vectors
        vectors = vectors.tolist()
    try:
        rows, code = to_rows(vectors.cpu() if is_tensor(vectors) else vectors)
    except (Error, ValueError):
        _name_a_bad_row(vectors, table.dim)
        raise
    if code != F64:
        return rows, code
    narrow, exponents = scaled(rows)
    if exponents.any():
        if table.metric != "cosine":
            return rounded(rows, "scale the vectors"), F32
        fits = np.abs(exponents) <= 100
        narrow[fits] = rows[fits]
        if not fits.all():
            table._check_definition()
    return narrow, F32


def json_value(value: Any, name: str) -> Any:
    """An attribute's value or a parameter, as JSON carries it."""
    if type(value) not in (int, float, str) and getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, float):
        if math.isnan(value):
            message = f"{name} is NaN; a missing attribute is None, or the NA of pandas's convert_dtypes()"
            raise error_for("bad_request", message)
        return value if math.isfinite(value) else "Infinity" if value > 0 else "-Infinity"
    if isinstance(value, str):
        if "\0" in value or not (value.isascii() or _is_unicode(value)):
            raise error_for("bad_request", f"{name} holds a NUL or a lone surrogate, which text cannot")
        return value
    if value is None or (isinstance(value, int) and -_INT64_MAX - 1 <= value <= _INT64_MAX):
        return value
    raise error_for("bad_request", f"{name} must be a str, float, bool or int of 64 bits, got {value!r:.100}")


def _attribute(kind: type | None, value: Any, name: str) -> Any:
    """The daemon checks types, but cannot tell an infinite float from its text."""
    sent = json_value(value, name)
    if sent in _INFINITIES and kind is (float if isinstance(value, str) else str):
        wanted = "a string" if kind is str else "a number"
        raise error_for("bad_request", f"{name} must be {wanted}, got {value!r}")
    return sent


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _payload(value: Any, name: str) -> bytes | None:
    if value is None or type(value) is bytes:
        return value
    if isinstance(value, str) and _is_unicode(value):
        return value.encode()
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    raise error_for("bad_request", f"{name} must be bytes, text or None, got {value!r:.100}")


def _column(values: Any, name: str, ids: Array, convert: Any) -> list[Any]:
    values = _as_list(values, name)
    if len(values) != len(ids):
        raise error_for("shape_mismatch", f"there are {len(ids)} ids, but {name} has {len(values)} values")
    column: list[Any] = []
    missing = getattr(sys.modules.get("pandas"), "NA", None)
    try:
        for value in values:
            column.append(None if value is missing else convert(value, name))
    except Error as error:
        raise error_for(error.code, f"row {len(column)} (id {ids[len(column)]}): {error}") from None
    return column


class Upsert:
    """The rows of one call. With a single id, the rest are single values too."""

    def __init__(
        self,
        ids: Any,
        vectors: Any,
        attributes: Mapping[str, Any] | None,
        payloads: Any,
        table: TableDefinition,
    ) -> None:
        attributes = as_dict(attributes, "attributes")
        if any(isinstance(values, set | frozenset) for values in (ids, payloads, *attributes.values())):
            raise error_for("bad_request", "a set has no order to match the rows by; give a list")
        self.ids = to_ids(ids)
        if _is_single(ids):
            attributes = {name: [value] for name, value in attributes.items()}
            payloads = None if payloads is None else [payloads]
        self._vectors, self._code = None, F32
        if vectors is not None:
            rows, self._code = to_vectors(vectors, table)
            if rows.ndim == 1 and len(self.ids) == 1:
                rows = rows[None]
            if (rows.ndim != 2 or len(rows) != len(self.ids)) and (rows.size or self.ids.size):
                message = f"there are {len(self.ids)} ids, so vectors must have shape ({len(self.ids)}, dim)"
                raise error_for("shape_mismatch", f"{message}, got {rows.shape}")
            self._vectors = rows if self.ids.size else None
        self._attributes = {
            name: _column(values, name, self.ids, partial(_attribute, table.attributes.get(name)))
            for name, values in attributes.items()
        }
        if any(text in column for column in self._attributes.values() for text in _INFINITIES):
            table._check_definition()
        self._payloads = None if payloads is None else _column(payloads, "payloads", self.ids, _payload)

    def take(self, rows: Array) -> Upsert:
        """Only the rows at these places."""
        some, places = copy.copy(self), rows.tolist()
        some.ids = self.ids[rows]
        some._vectors = None if self._vectors is None else self._vectors[rows]
        some._attributes = {name: [values[i] for i in places] for name, values in self._attributes.items()}
        some._payloads = None if self._payloads is None else [self._payloads[i] for i in places]
        return some

    def parts(self) -> Iterator[tuple[bytes, bytes, bool]]:
        """For each request: its JSON fields, its payload, and whether it is the last."""
        row_bytes = 8 + (0 if self._vectors is None else self._vectors[0].nbytes)
        most = step = max(1, min(_PART_ROWS, _PART_BYTES // row_bytes))
        start = 0
        while True:
            rows = slice(start, start + step)
            fields, pieces = self._part(rows)
            if step > 1 and (len(fields) > _PART_JSON_BYTES or sum(map(len, pieces)) > 2 * _PART_BYTES):
                step //= 2
                continue
            start += step
            yield fields, b"".join(pieces), start >= len(self.ids)
            if start >= len(self.ids):
                return
            step = min(most, step + step // 8 + 1)

    def _part(self, rows: slice) -> tuple[bytes, list[Any]]:
        ids = self.ids[rows]
        fields: dict[str, Any] = {"rows": len(ids)}
        pieces: list[Any] = [ids.view(np.uint8).data]
        if self._vectors is not None:
            fields.update(dim=self._vectors.shape[1], dtype=NAMES[self._code])
            pieces.append(self._vectors[rows].reshape(-1).view(np.uint8).data)
        if self._attributes:
            fields["attributes"] = {name: values[rows] for name, values in self._attributes.items()}
        if self._payloads is not None:
            payloads = self._payloads[rows]
            fields["payload_sizes"] = [None if payload is None else len(payload) for payload in payloads]
            pieces += filter(None, payloads)
        return to_json(fields), pieces


def _parameter(value: Any, name: str) -> Any:
    if isinstance(value, str | bytes) or _is_single(value):
        return json_value(value, name)
    return [json_value(member, name) for member in _as_list(value, name)]


def filter_json(
    where: str | None, params: Mapping[str, Any] | None, only: Any, exclude: Any, threshold: float | None
) -> bytes:
    fields: dict[str, Any] = {}
    if where is not None:
        if not isinstance(where, str):
            raise error_for("bad_request", f'where must be text, such as "price < 5"; got {where!r:.100}')
        fields["where"] = json_value(where, "where")
    if params is not None:
        fields["params"] = {
            name: _parameter(value, f"@{name}") for name, value in as_dict(params, "params").items()
        }
    if only is not None:
        fields["only"] = to_ids(only, "only").tolist()
    if exclude is not None:
        fields["exclude"] = to_ids(exclude, "exclude").tolist()
    if threshold is not None:
        fields["threshold"] = json_value(threshold, "threshold")
    return to_json(fields) if fields else b"{}"
