"""A table sharded by id over several daemons, which Ray places and restarts. It needs `matmuld[ray]`.

Shard i is an actor with a private daemon on FOLDER/shard-i of its node's disk. That daemon's one table is
named "I-of-N", so that a missing shard, or another number of shards, is noticed.
"""

import math
import os
import pickle
import re
import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from matmuld._arrays import Array
from matmuld._errors import ConnectionLostError, Error, error_for
from matmuld._serve import Backend, locked, start
from matmuld._table import Rows, SearchResult, Table, TableDefinition
from matmuld._table_values import Upsert, to_ids

_CALLS_AT_ONCE = 32  # of one shard, whose daemon batches them
_RETRIES = 3
# A placement group must reserve something. Reserving cores would leave Ray Data waiting for one for ever.
_CPU_SHARD_RESOURCES = {"memory": 64 << 20}


class ShardError(Error):
    """A shard cannot be reached, or has lost its rows."""

    def __init__(self, message: str, code: str = "shard_lost", retry: bool = False) -> None:
        super().__init__(message, code, retry)


def shard_of(ids: Array, shards: int) -> Array:
    """Part of the stored format. Fibonacci hashing spreads ids that share a stride."""
    mixed = ids.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)
    return (mixed * np.uint64(shards) >> np.uint64(32)).astype(np.intp)


def merge(answers: Sequence[tuple[Array, Array]], metric: str) -> SearchResult:
    """The best k of several answers of k each. Padding has the worst infinity, and so stays last."""
    scores, ids = (np.concatenate(part, -1) for part in zip(*answers, strict=True))
    k, keys = answers[0][1].shape[-1], scores if metric == "l2" else -scores
    # Only what is as good as the k-th needs sorting, and ties may make that more than k.
    count = int((keys <= np.partition(keys, k - 1)[..., k - 1 : k]).sum(-1).max(initial=k))
    best = keys.argpartition(count - 1)[..., :count]
    order = np.lexsort((np.take_along_axis(ids, best, -1), np.take_along_axis(keys, best, -1)))
    order = np.take_along_axis(best, order[..., :k], -1)
    return SearchResult(np.take_along_axis(scores, order, -1), np.take_along_axis(ids, order, -1))


class _Shard:
    """The actor. It starts its daemon in a call, where a failure reaches the caller with its cause."""

    def __init__(self, folder: Path, name: str, backend: Backend, options: Mapping[str, Any]) -> None:
        self._folder, self._name, self._backend, self._options = folder, name, backend, options
        self._lock = threading.Lock()
        self._table: Table | None = None

    def open(
        self, definition: Mapping[str, Any], may_create: bool, is_restart: bool = False
    ) -> Mapping[str, Any]:
        """Gives the daemon's description of the table."""
        with self._lock:
            if self._table is not None:
                return self._table._entry
            if not may_create and not self._folder.exists():
                raise ShardError(f"{self._folder} is missing on {os.uname().nodename}; restore it")
            if is_restart:
                self.stop()  # the daemon of an attempt that failed
                with locked(self._folder, math.inf):
                    pass  # the old daemon has stopped; until then, each caller's timeout bounds its wait
            self._client = start(self._folder, backend=self._backend, options=self._options)
            found = self._client.tables()
            if not may_create and found != [self._name]:
                raise ShardError(
                    f"{self._folder} should hold shard {self._name}, and holds {found or 'none'}"
                )
            self._table = self._client.create_table(self._name, exist_ok=True, **definition)
            return self._table._entry

    def call(self, definition: Mapping[str, Any], method: str, *arguments: Any, **options: Any) -> Any:
        self.open(definition, may_create=False, is_restart=True)
        try:
            return getattr(self._table, method)(*arguments, **options)
        except ConnectionLostError:
            os._exit(1)  # Ray restarts the actor, and repeats its calls

    def stop(self) -> None:
        if hasattr(self, "_client"):
            self._client.close()


def _shard_folders(folder: Path) -> list[str]:
    return [path.name for path in folder.glob("shard-*") if any(path.glob("*/*"))]


def _find_shards(folder: Path) -> dict[str, list[str]]:
    """For each shard's folder, the nodes that have it: several, if they share a disk."""
    look = ray.remote(num_cpus=0)(_shard_folders)
    nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"]]
    pinned = [look.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, False)) for node in nodes]
    found: dict[str, list[str]] = {}
    for node, names in zip(nodes, ray.get([task.remote(folder) for task in pinned]), strict=True):
        for name in names:
            found.setdefault(name, []).append(node)
    return found


def _renumbered(error: Any, places: Array) -> Any:
    """A shard counts the rows that it was sent, and the caller all of the call's."""
    if (
        isinstance(error, Error)
        and (row := re.search(r"\brow (\d+)", str(error)))
        and int(row[1]) < len(places)
    ):
        error.args = (str(error).replace(row[0], f"row {places[int(row[1])]}", 1),)
    return error


class ShardedTable:
    """Opens the table in `folder`, or creates it if no node has any of it. Its calls are a table's.

    Each shard takes `resources` of Ray's, by default one GPU unless `backend` is "cpu". `options` are the
    daemons'. `timeout` is the seconds to wait for a shard. Ray's tasks and actors may be given it.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        shards: int,
        *,
        dim: int,
        metric: str = "dot",
        dtype: str = "f32",
        attributes: Mapping[str, type] | None = None,
        backend: Backend = "cuda",
        resources: Mapping[str, float] | None = None,
        options: Mapping[str, Any] | None = None,
        timeout: float = 600,
    ) -> None:
        if not 1 <= shards <= 1024:
            raise ValueError(f"a table has from 1 to 1024 shards, got {shards}")
        path = Path(folder).expanduser().absolute()
        self.shards, self.dim, self.metric, self._timeout = shards, dim, metric, timeout
        self._definition: dict[str, Any] = {
            "dim": dim,
            "metric": metric,
            "dtype": dtype,
            "attributes": dict(attributes or {}),
        }
        names, found = [f"shard-{index}" for index in range(shards)], _find_shards(path)
        if found and set(found) != set(names):
            raise ShardError(
                f"wanted {shards} shards in {path}, and the nodes have {', '.join(sorted(found))}; "
                "start the missing nodes, or give the number that the table was made with"
            )
        wanted = dict(resources or (_CPU_SHARD_RESOURCES if backend == "cpu" else {"GPU": 1}))
        nodes = [{"ray.io/node-id": f"in({','.join(found[name])})"} for name in names] if found else []
        self._group = placement_group([wanted] * shards, "SPREAD", bundle_label_selector=nodes or None)
        actor = ray.remote(max_restarts=-1, max_task_retries=_RETRIES, max_concurrency=_CALLS_AT_ONCE)(_Shard)
        self._actors = [
            actor.options(
                num_cpus=wanted.get("CPU", 0),
                num_gpus=wanted.get("GPU", 0),
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, index),
            ).remote(path / name, f"{index}-of-{shards}", backend, options or {})
            for index, name in enumerate(names)
        ]
        try:
            entries = self._collect(
                {
                    index: actor.open.remote(self._definition, not found)
                    for index, actor in enumerate(self._actors)
                }
            )
        except BaseException:
            remove_placement_group(self._group)
            raise
        self._opened = TableDefinition(entries[0])

    def _send(self, shard: int, method: str, *arguments: Any, **options: Any) -> Any:
        return self._actors[shard].call.remote(self._definition, method, *arguments, **options)

    def _collect(self, calls: Mapping[int, Any], places: Mapping[int, Array] | None = None) -> list[Any]:
        """Waits for every shard, so that none is still writing when another's failure is raised."""
        ray.wait(list(calls.values()), num_returns=len(calls), timeout=self._timeout)
        results = []
        for shard, call in calls.items():
            try:
                results.append(ray.get(call, timeout=0))
            except ray.exceptions.RayTaskError as error:
                raise (_renumbered(error.cause, places[shard]) if places else error.cause) from None
            except ray.exceptions.GetTimeoutError:
                message = (
                    f"shard {shard} did not answer in {self._timeout} s; `ray status` shows what it waits for"
                )
                raise ShardError(message, retry=True) from None
            except ray.exceptions.RayError as error:
                raise ShardError(f"shard {shard} is lost: {error}", retry=True) from error
        return results

    def _everywhere(self, method: str, *arguments: Any, **options: Any) -> list[Any]:
        return self._collect(
            {shard: self._send(shard, method, *arguments, **options) for shard in range(self.shards)}
        )

    def _split(self, ids: Array) -> dict[int, Array]:
        """For each shard that has any of the ids, their places."""
        owners = shard_of(ids, self.shards)
        return {int(shard): np.flatnonzero(owners == shard) for shard in np.unique(owners)} or {0: owners}

    def upsert(
        self, ids: Any, vectors: Any, *, attributes: Mapping[str, Any] | None = None, payloads: Any = None
    ) -> None:
        """Whole or not at all in each shard, but not across them. After a failure, call it again."""
        whole = Upsert(ids, vectors, attributes, payloads, self._opened)
        places = self._split(whole.ids)
        calls = {shard: self._send(shard, "_write", whole.take(rows)) for shard, rows in places.items()}
        try:
            self._collect(calls, places)
        except Error as error:
            error.add_note("Other shards may have taken their rows.")
            raise

    def delete(self, ids: Any) -> int:
        ids = to_ids(ids)
        places = self._split(ids)
        calls = {shard: self._send(shard, "delete", ids[rows]) for shard, rows in places.items()}
        return sum(self._collect(calls, places))

    def get(self, ids: Any) -> Rows:
        ids = to_ids(ids)
        places = self._split(ids)
        calls = {shard: self._send(shard, "get", ids[rows]) for shard, rows in places.items()}
        parts = self._collect(calls, places)
        order = np.concatenate(list(places.values())).argsort()

        def joined(lists: Iterable[list[Any]]) -> list[Any]:
            flat = [value for values in lists for value in values]
            return [flat[place] for place in order]

        return Rows(
            found=np.concatenate([part.found for part in parts])[order],
            vectors=np.concatenate([part.vectors for part in parts])[order],
            attributes={
                name: joined(part.attributes[name] for part in parts) for name in parts[0].attributes
            },
            payloads=joined(part.payloads for part in parts),
        )

    def __len__(self) -> int:
        return sum(self._everywhere("__len__"))

    def ids(self) -> Array:
        return np.sort(np.concatenate(self._everywhere("ids")))

    def search(self, queries: Any, k: int, **options: Any) -> SearchResult:
        """NumPy arrays with the ids and bits that one table would give. Every shard must answer."""
        return merge(self._everywhere("search", queries, k, **options), self.metric)

    def load(
        self, dataset: Any, *, id: str = "id", vector: str = "vector", payload: str | None = None
    ) -> int:
        """Upserts a Ray Dataset from Ray's workers, and gives its number of rows.

        The arguments name its columns. Each attribute comes from the column of its own name, if there is one.
        """

        def write(batch: Any) -> None:
            for name in (id, vector, payload):
                if name is not None and name not in batch.column_names:
                    message = f'the dataset has no column "{name}"; it has {", ".join(batch.column_names)}'
                    raise error_for("bad_request", message)
            present = [name for name in self._definition["attributes"] if name in batch.column_names]
            self.upsert(
                batch[id].to_numpy(),
                np.stack(batch[vector].to_numpy()),
                attributes={name: batch[name].to_pylist() for name in present},
                payloads=None if payload is None else batch[payload].to_pylist(),
            )

        def outcome(batch: Any) -> dict[str, list[Any]]:
            """An error goes back as a value, as Ray Data would raise one of its own in its place."""
            try:
                if len(batch):
                    write(batch)
            except (Error, ValueError) as error:
                return {"rows": [0], "error": [pickle.dumps(error)]}
            return {"rows": [len(batch)], "error": [b""]}

        count, rows_at_once = 0, max(1, (16 << 20) // self.dim)
        for part in dataset.map_batches(outcome, batch_format="pyarrow", batch_size=rows_at_once).iter_rows():
            if part["error"]:
                raise pickle.loads(part["error"])
            count += int(part["rows"])
        return count

    def close(self) -> None:
        """Stops the daemons and frees their resources. The rows stay on disk."""
        ray.wait(
            [actor.stop.remote() for actor in self._actors], num_returns=self.shards, timeout=self._timeout
        )
        for actor in self._actors:
            ray.kill(actor)
        remove_placement_group(self._group)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
