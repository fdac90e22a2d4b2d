"""What the Faiss classes and Ray's shards add to a table's own search, in the same run.

usage: PYTHONPATH=build/lib/python:tests PATH=build/bin:$PATH python bench/integrations.py PART [SECONDS]

PART is faiss, merge or ray. Each comparison takes SECONDS, by default 2.
"""

import importlib
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import matmuld
from matmuld import faiss

DIM = 384
SECONDS = float(sys.argv[2]) if len(sys.argv) > 2 else 2
RANDOM = np.random.default_rng(0)


def medians_us(*jobs: Callable[[], object]) -> list[float]:
    """The jobs take turns, so that noise falls on all alike."""
    times: list[list[float]] = [[] for _ in jobs]
    end = time.perf_counter() + SECONDS
    while time.perf_counter() < end or len(times[0]) < 9:
        for index in RANDOM.permutation(len(jobs)):
            began = time.perf_counter()
            jobs[index]()
            times[index].append(time.perf_counter() - began)
    return [statistics.median(each) * 1e6 for each in times]


def rows(count: int) -> Any:
    return RANDOM.standard_normal((count, DIM), np.float32)


def faiss_classes() -> None:
    print("rows queries k: table us, then as multiples: flat, IDMap; after removing a tenth: flat, IDMap")
    for count in (1000, 10_000, 100_000):
        index = faiss.IndexIDMap(faiss.IndexFlatIP(DIM))
        index.add_with_ids(rows(count), np.arange(count) * 7)
        ratios: dict[tuple[int, int], list[float]] = {(1, 10): [], (64, 100): []}
        for _ in ("whole", "after a removal"):
            for (m, k), found in ratios.items():
                searched, queries = (index.index._table, index.index, index), rows(m)
                own, *others = medians_us(*(partial(each.search, queries, k) for each in searched))
                found += [*([] if found else [own]), *(other / own for other in others)]
            index.remove_ids(np.arange(0, count, 10) * 7)
        for (m, k), (own, *found) in ratios.items():
            print(f"{count} {m} {k}: {own:.0f}", *(f"{ratio:.3f}" for ratio in found))


def merges() -> None:
    from matmuld.ray import merge

    print("queries k: us for 2, 4, 8, 16 and 64 shards")
    for m, k in [(1, 10), (64, 100)]:
        answers = [
            (np.sort(RANDOM.random((m, k), np.float32)), RANDOM.integers(0, 2**40, (m, k))) for _ in range(64)
        ]
        times = medians_us(*(partial(merge, answers[:shards], "l2") for shards in (2, 4, 8, 16, 64)))
        print(f"{m} {k}:", *(f"{us:.0f}" for us in times))


def shards_on_ray() -> None:
    """The table is small, so that the times are Ray's and the merge's."""
    print("shards: one table us, sharded us, for one query and k=10")
    ids, vectors, query, options = np.arange(1000), rows(1000), rows(1), {"spin_us": 0}
    whole = matmuld.start(backend="cpu", options=options).create_table("whole", dim=DIM)
    whole.upsert(ids, vectors)
    with importlib.import_module("harness.ray_cluster").local_ray(cpus=2):
        from matmuld.ray import ShardedTable

        for shards in (1, 2, 4, 8):
            with (
                tempfile.TemporaryDirectory() as folder,
                ShardedTable(folder, shards, dim=DIM, backend="cpu", options=options) as sharded,
            ):
                sharded.upsert(ids, vectors)
                assert all(
                    map(np.array_equal, whole.search(vectors[:9], 50), sharded.search(vectors[:9], 50))
                )
                times = medians_us(partial(whole.search, query, 10), partial(sharded.search, query, 10))
                print(f"{shards}:", *(f"{us:.0f}" for us in times))


if __name__ == "__main__":
    {"faiss": faiss_classes, "merge": merges, "ray": shards_on_ray}[sys.argv[1]]()
