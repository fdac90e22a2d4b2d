"""A table client written from docs/protocol.md, and the scores of docs/search-method.md in NumPy."""

import numpy as np

from harness.wire import DTYPES, dtype_name


def upsert_request(table, ids, vectors=None, payloads=None, **fields):
    """The header and payload of an upsert in binary."""
    header = {"op": "upsert", "table": table, "rows": len(ids), **fields}
    parts = [np.asarray(ids, "<i8").tobytes()]
    if vectors is not None:
        header |= {"dim": vectors.shape[1], "dtype": dtype_name(vectors)}
        parts.append(vectors.tobytes())
    if payloads is not None:
        header["payload_sizes"] = [None if payload is None else len(payload) for payload in payloads]
        parts += filter(None, payloads)
    return header, b"".join(parts)


def search_results(data, rows, k):
    ids = np.frombuffer(data, "<i8", rows * k).reshape(rows, k)
    return np.frombuffer(data, "<f4", rows * k, ids.nbytes).reshape(rows, k), ids


class WireTable:
    """Each call raises WireError for an error."""

    def __init__(self, wire, name="t"):
        self.wire, self.name = wire, name

    def call(self, op, payload=None, **fields):
        return self.wire.call(op, payload, table=self.name, **fields)

    def create(self, dim, **fields):
        self.call("create_table", dim=dim, **fields)
        return self

    def upsert(self, ids, vectors=None, payloads=None, **fields):
        self.wire.request(*upsert_request(self.name, ids, vectors, payloads, **fields)).check()

    def delete(self, ids):
        return self.call("delete", np.asarray(ids, "<i8").tobytes())["removed"]

    def ids(self):
        return np.frombuffer(self.call("ids", binary=True).payload, "<i8").tolist()

    def describe(self):
        return self.call("tables")["tables"][0]

    def get(self, ids):
        """For each id that is found: its vector's bytes, its attributes and its payload."""
        reply = self.call("get", np.asarray(ids, "<i8").tobytes(), binary=True)
        row_bytes = reply["dim"] * DTYPES[reply["dtype"]].itemsize
        rows, at = {}, len(ids) * row_bytes
        for row, size in enumerate(reply["payload_sizes"]):
            attributes = {name: values[row] for name, values in reply["attributes"].items()}
            payload = None if size is None else reply.payload[at : at + size]
            at += size or 0
            if reply["found"][row]:
                rows[int(ids[row])] = (
                    reply.payload[row * row_bytes : (row + 1) * row_bytes],
                    attributes,
                    payload,
                )
        return rows

    def search(self, queries, k, **fields):
        """Scores and ids."""
        reply = self.call(
            "search", queries.tobytes(), shape=list(queries.shape), dtype=dtype_name(queries), k=k, **fields
        )
        return search_results(reply.payload, len(queries), k)

    def passing(self, **fields):
        """The ids of a small table that pass a filter, in ascending order."""
        ids = self.search(np.zeros((1, self.describe()["dim"]), "f4"), 1000, **fields)[1][0]
        return sorted(ids[ids >= 0].tolist())


def _fused(a, b, c):
    """a * b + c in f32 with one rounding. Rounding the f64 sum to odd makes the second harmless."""
    product, addend = a.astype("f8") * b, c.astype("f8")
    total = product + addend
    part = total - product
    lost = (product - (total - part)) + (addend - part)
    is_even = total.view("i8") & 1 == 0
    return np.where((lost != 0) & is_even, np.nextafter(total, np.copysign(np.inf, lost)), total).astype("f4")


def _in_blocks(values):
    """Pads the last axis with zeros, and moves its blocks of 32 to the front."""
    padded = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % 32)])
    return np.moveaxis(padded.reshape(*values.shape[:-1], padded.shape[-1] // 32, 32), -2, 0)


def _folded(sums):
    while (half := sums.shape[-1] // 2) > 0:
        sums = sums[..., :half] + sums[..., half:]
    return sums[..., 0]


def _inverse_lengths(vectors):
    squares = _folded(sum(block * block for block in _in_blocks(vectors.astype("f8"))))
    return np.divide(1, np.sqrt(squares), out=np.zeros_like(squares), where=squares > 0)


def reference_scores(metric, queries, rows):
    """For each query and row. A cosine's rows must be zero, or of a length from 2^-40 to 2^40."""
    queries, rows = queries.astype("f4"), rows.astype("f4")
    if metric == "cosine":
        queries = (queries * _inverse_lengths(queries)[:, None]).astype("f4")
    sums = np.zeros((len(queries), len(rows), 32), "f4")
    for query, row in zip(_in_blocks(queries[:, None]), _in_blocks(rows[None]), strict=True):
        sums = _fused(query - row, query - row, sums) if metric == "l2" else _fused(query, row, sums)
    scores = _folded(sums)
    if metric == "cosine":
        scores = np.clip(scores * _inverse_lengths(rows).astype("f4"), -1, 1)
    return scores + np.float32(0)


def reference_search(metric, queries, ids, rows, k, threshold=None):
    sign = np.float32(1 if metric == "l2" else -1)
    best_scores = np.full((len(queries), k), sign * np.inf, "f4")
    best_ids = np.full((len(queries), k), -1, "i8")
    ids = np.asarray(ids, "i8")
    for i, scores in enumerate(reference_scores(metric, queries, rows)):
        order = np.lexsort((ids, sign * scores))[:k]
        if threshold is not None:
            order = order[sign * scores[order] <= sign * np.float32(threshold)]
        best_scores[i, : len(order)], best_ids[i, : len(order)] = scores[order], ids[order]
    return best_scores, best_ids


def assert_same_results(got, wanted, context=""):
    assert got[1].tolist() == wanted[1].tolist(), context
    assert got[0].tobytes() == wanted[0].tobytes(), context
