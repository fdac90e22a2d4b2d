"""Tables: rows with ids that change while they are searched."""

from __future__ import annotations

import contextlib
import json
import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import numpy as np

from matmuld._arrays import BF16, F32, NAMES, STORAGE, Array, dtype_code, like
from matmuld._errors import Error, error_for
from matmuld._pool import PooledConnection
from matmuld._product import Layout, microseconds
from matmuld._table_values import Upsert, as_dict, filter_json, json_value, to_ids, to_json, to_vectors

if TYPE_CHECKING:
    from matmuld._client import Client
    from matmuld._native import Options

Metric: TypeAlias = Literal["dot", "cosine", "l2"]

_K_MAX = 65536
_TYPES: dict[str, type] = {"int": int, "float": float, "str": str, "bool": bool}
_GET_BYTES = 16 << 20  # of the vectors in one request


class SearchResult(NamedTuple):
    """Each of shape (..., k), best first. Where fewer than k rows pass, the rest have id -1."""

    scores: Any
    ids: Any


@dataclass(frozen=True, slots=True)
class Rows:
    """What `get` gives, in the order asked. A row that is not `found` has zeros and None."""

    found: Array
    vectors: Array
    attributes: dict[str, list[Any]]
    payloads: list[bytes | None]


def ask(
    pooled: PooledConnection, op: str, table: str | None, fields: bytes = b"{}", payload: Any = None
) -> tuple[dict[str, Any], bytes]:
    reply, result = pooled.connection.table_call(op, table, fields, payload)
    return json.loads(reply), result


def definition_json(
    dim: int, metric: Metric, dtype: Any, attributes: Mapping[str, Any] | None, exist_ok: bool
) -> bytes:
    types = {
        name: getattr(kind, "__name__", str(kind)) for name, kind in as_dict(attributes, "attributes").items()
    }
    fields = {"dim": operator.index(dim), "metric": json_value(metric, "metric"), "attributes": types}
    return to_json({**fields, "dtype": NAMES[dtype_code(dtype)], "exist_ok": bool(exist_ok)})


class Search(Layout):
    """One search's request. Its result is one array, which holds the ids and then the scores."""

    __slots__ = ("_leading", "_queries", "code", "options", "rows")

    def __init__(
        self, table: TableDefinition, queries: Any, k: int, fields: bytes, timeout: float | None
    ) -> None:
        k = operator.index(k)
        if not 1 <= k <= _K_MAX:
            raise ValueError(f"k must be from 1 to {_K_MAX}, got {k}")
        self.rows, self.code = to_vectors(queries, table)
        if not self.rows.ndim:
            raise error_for("shape_mismatch", f"queries must have shape (..., {table.dim}), got a number")
        self._queries, self._leading = queries, self.rows.shape[:-1]
        self.m, self.columns, self.out_code = math.prod(self._leading), k, F32
        self.shape = (3 * self.m * k,)
        self.options: Options = (
            table.name,
            k,
            0,
            None,
            None,
            0 if timeout is None else microseconds(timeout),
            fields,
        )

    def finish(self, result: Array) -> SearchResult:
        shape, split = (*self._leading, self.columns), 2 * self.m * self.columns
        scores, ids = result[split:].reshape(shape), result[:split].view(np.int64).reshape(shape)
        return SearchResult(like(scores, self._queries), like(ids, self._queries))


class TableDefinition:
    """What a table was created with. `dtype` is "f32", "f16" or "bf16"."""

    def __init__(self, entry: Mapping[str, Any]) -> None:
        self._entry = entry
        self.name: str = entry["name"]
        self.dim: int = entry["dim"]
        self.metric: Metric = entry["metric"]
        self.dtype: str = entry["dtype"]
        self.attributes = {name: _TYPES[kind] for name, kind in entry["attributes"].items()}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} dim={self.dim} metric={self.metric} dtype={self.dtype}>"

    def _check_definition(self) -> None:
        """Called by work that relies on the definition in a way that the daemon cannot check."""


class Table(TableDefinition):
    """From `Client.create_table` or `Client.table`. It may be shared and pickled, as its client may."""

    def __init__(self, client: Client, entry: Mapping[str, Any]) -> None:
        super().__init__(entry)
        self._client = client

    def search(
        self,
        queries: Any,
        k: int,
        *,
        where: str | None = None,
        params: Mapping[str, Any] | None = None,
        only: Any = None,
        exclude: Any = None,
        threshold: float | None = None,
        timeout: float | None = None,
    ) -> SearchResult:
        """The `k` best rows for each query, of those that pass `where`, `only` and `exclude`.

        `params` gives the values of `where`'s @names. `threshold` drops what scores worse than it.
        """
        client = self._client
        fields = filter_json(where, params, only, exclude, threshold)
        search = Search(self, queries, k, fields, client._timeout if timeout is None else timeout)

        def job(pooled: PooledConnection) -> Array:
            result = search.new_result(pooled.connection, client._shares_results)
            rows = search.rows
            pooled.connection.gemm(rows, result, search.m, rows.shape[-1], search.code, F32, search.options)
            return result

        return search.finish(client._call(job, search.rows, search.options[5]))

    def upsert(
        self, ids: Any, vectors: Any, *, attributes: Mapping[str, Any] | None = None, payloads: Any = None
    ) -> None:
        """Adds rows, or changes what is given and keeps the rest: wholly or not at all, and on disk.

        `vectors` may be None for rows that exist. `attributes` has a list for each name. In those lists
        and in `payloads`, None removes the value.
        """
        self._write(Upsert(ids, vectors, attributes, payloads, self))

    def _write(self, rows: Upsert) -> None:
        self._client._change(lambda pooled: self._send(pooled, rows))

    def delete(self, ids: Any) -> int:
        """Gives the number of rows removed. An absent id is no error."""
        payload = to_ids(ids)
        return int(
            self._client._change(lambda pooled: ask(pooled, "delete", self.name, payload=payload))[0][
                "removed"
            ]
        )

    def get(self, ids: Any) -> Rows:
        """The rows as stored. The id -1, with which searches pad, is not found."""
        wanted = to_ids(ids)
        if (wanted < -1).any():
            row = np.argmax(wanted < -1)
            raise error_for("bad_request", f"row {row}: an id must be 0 or more, got {wanted[row]}")
        parts: list[Rows] = []
        step, start = max(1, min(1 << 15, _GET_BYTES // (4 * self.dim))), 0
        while start < len(wanted) or not parts:
            try:
                parts.append(self._get(wanted[start : start + step]))
                start += step
            except Error as error:
                step = min(step, len(wanted) - start) // 2
                if error.code != "too_large" or not step:
                    raise
        return Rows(
            np.concatenate([part.found for part in parts]),
            np.concatenate([part.vectors for part in parts]),
            {
                name: [value for part in parts for value in part.attributes[name]]
                for name in parts[0].attributes
            },
            [payload for part in parts for payload in part.payloads],
        )

    def ids(self) -> Array:
        """Of the live rows, in ascending order."""
        parts, start = [], 0
        while start is not None:
            reply, result = self._read("ids", to_json({"binary": True, "from": start}))
            parts.append(np.frombuffer(result, np.int64))
            start = reply["next"]
        return np.concatenate(parts)

    def __len__(self) -> int:
        return int(self._read("tables")[0]["tables"][0]["rows"])

    def __bool__(self) -> bool:
        return True

    def _check_definition(self) -> None:
        now = self._client.table(self.name)
        if any(now._entry[key] != self._entry[key] for key in ("dim", "metric", "dtype", "attributes")):
            message = f'table "{self.name}" was dropped and now has another definition; open it again'
            raise error_for("bad_request", message)

    def _read(self, op: str, fields: bytes = b"{}", payload: Any = None) -> tuple[dict[str, Any], bytes]:
        return self._client._call(lambda pooled: ask(pooled, op, self.name, fields, payload))

    def _get(self, ids: Array) -> Rows:
        reply, result = self._read("get", b'{"binary":true}', ids)
        code = dtype_code(reply["dtype"])
        vectors = np.frombuffer(result, STORAGE[code], len(ids) * reply["dim"]).reshape(
            len(ids), reply["dim"]
        )
        payloads, offset = [], vectors.nbytes
        for size in reply["payload_sizes"]:
            payloads.append(None if size is None else result[offset : offset + size])
            offset += size or 0
        if code == BF16:  # NumPy has no such type, and float32 holds its values exactly
            vectors = (vectors.astype(np.uint32) << 16).view(np.float32)
        attributes = reply["attributes"]
        for name, kind in reply["types"].items():
            if kind == "float":
                attributes[name] = [None if value is None else float(value) for value in attributes[name]]
        return Rows(np.array(reply["found"], bool), vectors, attributes, payloads)

    def _send(self, pooled: PooledConnection, rows: Upsert) -> None:
        """Rows that take several requests go as an import, which is still one write."""
        number = 0
        try:
            for fields, payload, is_last in rows.parts():
                if is_last and not number:
                    ask(pooled, "upsert", self.name, fields, payload)
                    return
                number = number or ask(pooled, "import", self.name, b'{"step":"begin"}')[0]["import"]
                ask(pooled, "upsert", self.name, b'{"import":%d,%b' % (number, fields[1:]), payload)
        except BaseException:
            if number:
                with contextlib.suppress(Error):
                    ask(pooled, "import", self.name, to_json({"step": "abort", "import": number}))
            raise
        ask(pooled, "import", self.name, to_json({"step": "commit", "import": number}))
