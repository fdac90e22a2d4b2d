"""Faiss's exact indexes, over a table. `from matmuld import faiss` takes the place of `import faiss`.

An index is a table of its own, which ends with it. Its rows get the keys 0, 1, 2, ... and keep them, and this
module looks up Faiss's ids by key: positions, which close up after a removal, or the caller's own. As in
Faiss, several threads may search an index while none changes it.
"""

import contextlib
import functools
import mmap
import operator
import os
import uuid
import weakref
from typing import Any, NoReturn

import numpy as np

from matmuld._arrays import Array
from matmuld._client import Client
from matmuld._errors import Error
from matmuld._serve import temporary_client
from matmuld._table import Metric

METRIC_INNER_PRODUCT, METRIC_L2 = 0, 1

_K_MAX = 65_536
_FIRST_RANGE_K = 256
_F32_MAX = np.finfo(np.float32).max


class NotSupportedError(NotImplementedError, AttributeError):
    """Faiss has this, or may have, and this module does not."""


def _refuse(what: str) -> NoReturn:
    raise NotSupportedError(
        f"matmuld.faiss does not support {what}; it has the exact indexes IndexFlatIP, IndexFlatL2 and "
        "IndexIDMap, and a table has filters and lasts on disk"
    )


def __getattr__(name: str) -> NoReturn:
    _refuse(name)


def _refuse_options(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if value is not None:
            _refuse(f"the argument {name}")


def _ids(ids: Any) -> Array:
    array = np.asarray(ids)
    if array.dtype.kind not in "iu" and array.size:
        _refuse(f"ids of type {array.dtype if array.dtype != object else type(ids).__name__}")
    if array.ndim != 1:
        raise AssertionError(f"ids must have one dimension, got shape {array.shape}")
    return array.astype(np.int64, copy=False)


def _appended(by_key: Array, first_key: int, ids: Array) -> Array:
    """An array of ids by key has spare room, and ends in -1, which the key -1 of padding finds."""
    end = first_key + len(ids)
    if end >= len(by_key):
        by_key = np.concatenate([by_key, np.full(end, -1, np.int64)])
    by_key[first_key:end] = ids
    return by_key


def normalize_L2(x: Array) -> None:
    """Scales each row to length one, in place. A zero row stays zero."""
    lengths = np.sqrt(np.einsum("ij,ij->i", x, x, dtype=np.float64))[:, None]
    np.divide(x, lengths, out=x, where=lengths > 0)


def _drop(client: Client, name: str, owner: int) -> None:
    if os.getpid() == owner:
        with contextlib.suppress(Error):
            client.drop_table(name)


class Index:
    """What the indexes share. Each maps between the table's keys and the ids that its user sees."""

    d: int
    metric_type: int
    is_trained = True

    def train(self, x: Any) -> None:
        """An exact index has nothing to learn."""

    def __reduce__(self) -> NoReturn:
        _refuse("copying or pickling an index")


def _refuse_attribute(name: str, index: Index) -> NoReturn:
    _refuse(f"{type(index).__name__}.{name}")


# The rest of Faiss's interface. A __getattr__ would need no list, but it slows every attribute of a search.
_OTHER_ATTRIBUTES = """
    add_dataset add_sa_codes assign check_compatible_for_merge check_consistency code_size codes
    compute_distance_subset compute_residual compute_residual_n construct_rev_map get_distance_computer
    get_xb id_map merge_from permute_entries reconstruct_batch reconstruct_n rev_map sa_code_size sa_decode
    sa_encode search1 search_and_reconstruct search_subset sync_l2norms
"""
for _name in _OTHER_ATTRIBUTES.split():
    setattr(Index, _name, property(functools.partial(_refuse_attribute, _name)))


class IndexFlat(Index):
    """`client` is of the daemon to use; by default, a temporary one that this process starts."""

    def __init__(self, d: int, metric: int = METRIC_L2, *, client: Client | None = None) -> None:
        if metric not in (METRIC_INNER_PRODUCT, METRIC_L2):
            _refuse(f"the metric {metric}")
        self.d, self.metric_type = operator.index(d), metric
        self.ntotal = 0
        self._client = client or temporary_client()
        self._owner = os.getpid()
        # A forked child has the keys as they were at the fork, and sees in this memory that they are stale.
        self._shared_changes = memoryview(mmap.mmap(-1, 8)).cast("Q")
        self._changes = 0
        self._create()

    def _create(self) -> None:
        name = f"faiss-{uuid.uuid4().hex}"
        metric: Metric = "l2" if self.metric_type == METRIC_L2 else "dot"
        self._table = self._client.create_table(name, dim=self.d, metric=metric)
        self._drop = weakref.finalize(self, _drop, self._client, name, self._owner)
        self._removed: Array = np.empty(0, np.int64)  # keys, ascending
        self._positions: Array = np.full(1, -1, np.int64)  # by key
        self.ntotal = self._key_count = 0

    def _begin_change(self) -> None:
        if os.getpid() != self._owner:
            raise RuntimeError(
                "only the process that made an index may change it; processes can share a table"
            )
        self._changes += 1
        self._shared_changes[0] = self._changes

    def _check_unchanged(self) -> None:
        if self._shared_changes[0] != self._changes:
            raise RuntimeError(
                "the parent process changed this index after the fork; processes can share a table"
            )

    def _rows(self, x: Any) -> Array:
        rows = np.ascontiguousarray(x, np.float32)
        if rows.ndim != 2 or rows.shape[1] != self.d:
            kind = AssertionError if rows.ndim == 2 else ValueError  # as Faiss raises
            raise kind(f"wanted an array of shape (n, {self.d}), got {rows.shape}")
        return rows

    def _keys(self, positions: Array) -> Array:
        kept_before = self._removed - np.arange(len(self._removed))
        keys: Array = positions + kept_before.searchsorted(positions, "right")
        return keys

    def add(self, x: Any) -> None:
        rows = self._rows(x)
        self._begin_change()
        keys = np.arange(len(rows)) + self._key_count
        try:
            self._table.upsert(keys, rows)
        except BaseException:
            self._table.delete(keys)  # an interrupted write may still have taken effect
            raise
        self._positions = _appended(self._positions, self._key_count, keys - len(self._removed))
        self._key_count += len(rows)
        self.ntotal += len(rows)

    def add_with_ids(self, x: Any, ids: Any) -> NoReturn:
        _refuse("add_with_ids on a flat index, as Faiss does not: wrap it in IndexIDMap")

    def search(self, x: Any, k: int, **options: Any) -> tuple[Array, Array]:
        """Distances and ids, each (n, k). Past the last row they are ±FLT_MAX and -1."""
        distances, keys = self._search(x, k, options)
        return distances, keys if self._key_count == self.ntotal else self._positions[keys]

    def _search(self, x: Any, k: int, options: dict[str, Any]) -> tuple[Array, Array]:
        if options:
            _refuse_options(options)
        if k <= 0:
            raise AssertionError(f"k must be positive, got {k}")
        found = k if k <= self.ntotal else self.ntotal
        result = self._table.search(self._rows(x), found or 1)
        self._check_unchanged()
        if found == k:
            return result
        shape = len(result.ids), k
        distances = np.full(shape, _F32_MAX if self.metric_type == METRIC_L2 else -_F32_MAX)
        keys = np.full(shape, -1, np.int64)
        distances[:, :found], keys[:, :found] = result.scores[:, :found], result.ids[:, :found]
        return distances, keys

    def _all_within(self, query: Array, bound: float) -> tuple[Array, Array]:
        pages = [self._table.search(query, min(self.ntotal, _K_MAX), threshold=bound)]
        if self.ntotal > _K_MAX and pages[0].ids[-1] >= 0:
            where = "id >= @first and id < @end"
            spans = [{"first": key, "end": key + _K_MAX} for key in range(0, self._key_count, _K_MAX)]
            pages = [
                self._table.search(query, _K_MAX, threshold=bound, where=where, params=span) for span in spans
            ]
        return np.concatenate([page.scores for page in pages]), np.concatenate([page.ids for page in pages])

    def range_search(self, x: Any, thresh: float, **options: Any) -> tuple[Array, Array, Array]:
        """Query i has the rows strictly better than `thresh` at lims[i]:lims[i + 1], in the index's order."""
        limits, distances, keys = self._range_search(x, thresh, options)
        return limits, distances, self._positions[keys]

    def _range_search(self, x: Any, thresh: float, options: dict[str, Any]) -> tuple[Array, Array, Array]:
        _refuse_options(options)
        queries, bound = self._rows(x), float(np.float32(np.clip(thresh, -_F32_MAX, _F32_MAX)))
        distances, ids = [np.empty(0, np.float32)], [np.empty(0, np.int64)]
        first_pages = self._table.search(queries, _FIRST_RANGE_K, threshold=bound)
        for query, scores, keys in zip(queries, *first_pages, strict=True):
            if keys[-1] >= 0:
                scores, keys = self._all_within(query, bound)
            within = np.flatnonzero((keys >= 0) & (scores != bound))
            within = within[keys[within].argsort()]
            distances.append(scores[within])
            ids.append(keys[within])
        self._check_unchanged()
        limits = np.cumsum([len(part) for part in ids], dtype=np.uint64)
        return limits, np.concatenate(distances), np.concatenate(ids)

    def remove_ids(self, ids: Any) -> int:
        """Gives the number removed. Later rows move down, so that the ids stay 0 to ntotal - 1."""
        positions = np.unique(_ids(ids))
        keys = self._keys(positions[(positions >= 0) & (positions < self.ntotal)])
        self._begin_change()
        self._table.delete(keys)
        self._removed = np.insert(self._removed, self._removed.searchsorted(keys), keys)
        is_removed = np.zeros(self._key_count, bool)
        is_removed[keys] = True
        self._positions[: self._key_count] -= is_removed.cumsum()
        self.ntotal -= len(keys)
        return len(keys)

    def reconstruct(self, key: int) -> Array:
        vector: Array = self.reconstruct_batch([key])[0]
        return vector

    def reconstruct_n(self, n0: int = 0, ni: int = -1) -> Array:
        return self.reconstruct_batch(np.arange(n0, self.ntotal if ni == -1 else n0 + ni))

    def reconstruct_batch(self, key: Any) -> Array:
        positions = _ids(key)
        if len(wrong := positions[(positions < 0) | (positions >= self.ntotal)]):
            raise RuntimeError(f"there is no row {wrong[0]} in an index of {self.ntotal}")
        vectors: Array = self._table.get(self._keys(positions)).vectors
        self._check_unchanged()
        return vectors

    def reset(self) -> None:
        self._begin_change()
        drop_old = self._drop
        self._create()
        drop_old()


class IndexFlatIP(IndexFlat):
    def __init__(self, d: int, *, client: Client | None = None) -> None:
        super().__init__(d, METRIC_INNER_PRODUCT, client=client)


class IndexFlatL2(IndexFlat):
    def __init__(self, d: int, *, client: Client | None = None) -> None:
        super().__init__(d, METRIC_L2, client=client)


class IndexIDMap(Index):
    """Gives the rows of an empty flat index ids of the caller's, which may repeat and may be negative."""

    def __init__(self, index: IndexFlat) -> None:
        if not isinstance(index, IndexFlat):
            _refuse(f"IndexIDMap over {type(index).__name__}")
        if index.ntotal:
            raise RuntimeError("the index must be empty")
        self.index, self.d, self.metric_type = index, index.d, index.metric_type
        self.ntotal = 0
        self._ids: Array = np.full(index._key_count + 1, -1, np.int64)  # by key

    def add(self, x: Any) -> NoReturn:
        _refuse("add on IndexIDMap, as Faiss does not: use add_with_ids")

    def add_with_ids(self, x: Any, ids: Any) -> None:
        rows, ids = self.index._rows(x), _ids(ids)
        if len(ids) != len(rows):
            raise AssertionError(f"wanted an id for each of {len(rows)} vectors, got {len(ids)}")
        first_key = self._flat()._key_count
        self.index.add(rows)
        self._ids = _appended(self._ids, first_key, ids)
        self.ntotal += len(ids)

    def _flat(self) -> IndexFlat:
        if self.index.ntotal != self.ntotal:
            raise RuntimeError("the inner index was changed by itself; change it through its IndexIDMap")
        return self.index

    def _ids_by_position(self) -> Array:
        return np.delete(self._ids[: self._flat()._key_count], self.index._removed)

    def search(self, x: Any, k: int, **options: Any) -> tuple[Array, Array]:
        distances, keys = self._flat()._search(x, k, options)
        return distances, self._ids[keys]

    def range_search(self, x: Any, thresh: float, **options: Any) -> tuple[Array, Array, Array]:
        limits, distances, keys = self._flat()._range_search(x, thresh, options)
        return limits, distances, self._ids[keys]

    def remove_ids(self, ids: Any) -> int:
        count = self.index.remove_ids(np.flatnonzero(np.isin(self._ids_by_position(), _ids(ids))))
        self.ntotal -= count
        return count

    def reconstruct(self, key: int) -> Array:
        """As Faiss's IndexIDMap2: of the last row that has this id."""
        positions = np.flatnonzero(self._ids_by_position() == operator.index(key))
        if not len(positions):
            raise RuntimeError(f"no row has the id {key}")
        return self.index.reconstruct(positions[-1])

    def reset(self) -> None:
        self.index.reset()
        self.ntotal = 0


IndexIDMap2 = IndexIDMap
