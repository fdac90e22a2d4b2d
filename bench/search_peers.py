"""Another library's exact search of Gaussian rows, from queries in host memory to answers there.

None of them skips rows, so the data does not change their time. Prints a line of JSON for each case.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

Search = Callable[[], object]
Peer = Callable[[int, int], Search]  # for a number of queries and a k

BLOCK_ROWS = 50_000
CALLS_MIN = 3
PATIENCE_S = 0.15


def gaussian(rows: int, dim: int) -> Any:
    return np.random.default_rng(rows).standard_normal((rows, dim), np.float32)


def blocks(rows: int, dim: int) -> Iterator[Any]:
    """One block, turned by a column each time, which is much quicker than drawing every row."""
    block = gaussian(BLOCK_ROWS, dim)
    for first in range(0, rows, BLOCK_ROWS):
        yield np.roll(block[: rows - first], first // BLOCK_ROWS, axis=1)


def faiss_peer(index: Any, dim: int) -> Peer:
    def prepare(queries: int, k: int) -> Search:
        values = gaussian(queries, dim)
        return lambda: index.search(values, k)

    return prepare


def faiss_cpu(rows: int, dim: int) -> Peer:
    import faiss

    # Its default leaves BLAS to far larger batches, and takes several times as long over 64 queries.
    faiss.cvar.distance_compute_blas_threshold = 16 * dim
    index = faiss.IndexFlatIP(dim)
    for block in blocks(rows, dim):
        index.add(block)
    return faiss_peer(index, dim)


def faiss_gpu(rows: int, dim: int) -> Peer:
    import faiss

    config = faiss.GpuIndexFlatConfig()
    config.useFloat16 = True
    index = faiss.GpuIndexFlatIP(faiss.StandardGpuResources(), dim, config)
    for block in blocks(rows, dim):
        index.add(block)
    return faiss_peer(index, dim)


def cuvs(rows: int, dim: int) -> Peer:
    import cupy
    import cupyx
    import rmm
    from cuvs.common import Resources
    from cuvs.neighbors import brute_force

    # Without a pool, each search would allocate and free its scratch.
    rmm.reinitialize(pool_allocator=True, initial_pool_size=8 << 30)
    table = cupy.random.standard_normal((rows, dim), np.float32).astype(np.float16)
    stream = cupy.cuda.get_current_stream()
    stream.synchronize()
    resources = Resources()  # giving it a stream crashes cuVS 26.10; its own is ordered with the default one
    index = brute_force.build(table, metric="inner_product", resources=resources)

    def prepare(queries: int, k: int) -> Search:
        shapes = [((queries, dim), np.float16), ((queries, k), np.float32), ((queries, k), np.int64)]
        host = [cupyx.empty_pinned(*shape) for shape in shapes]
        values, scores, ids = (cupy.empty(*shape) for shape in shapes)
        host[0][:] = gaussian(queries, dim)

        def search() -> object:
            values.set(host[0], stream)
            brute_force.search(index, values, k, neighbors=ids, distances=scores, resources=resources)
            scores.get(out=host[1], blocking=False)
            ids.get(out=host[2])
            return table  # which the index only points to

        return search

    return prepare


def flashlib(rows: int, dim: int) -> Peer:
    """It ranks by L2 alone."""
    import torch
    from flashlib import flash_knn

    table = torch.randn(rows, dim, device="cuda", dtype=torch.half)

    def prepare(queries: int, k: int) -> Search:
        values = torch.randn(queries, dim).half().pin_memory()
        return lambda: [part.cpu() for part in flash_knn(values.cuda(non_blocking=True), table, k)]

    return prepare


PEERS = {"cuvs": cuvs, "faiss-gpu": faiss_gpu, "flashlib": flashlib, "faiss-cpu": faiss_cpu}


def median_us(search: Search) -> float:
    search()
    times: list[float] = []
    while len(times) < CALLS_MIN or sum(times) < PATIENCE_S:
        start = time.perf_counter()
        search()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("rows", type=int)
    parser.add_argument("dim", type=int)
    parser.add_argument("cases", nargs="+", metavar="QUERIES,K")
    args = parser.parse_args()
    prepare = PEERS[args.peer](args.rows, args.dim)
    for case in args.cases:
        queries, k = map(int, case.split(","))
        print(json.dumps({"case": case, "us": round(median_us(prepare(queries, k)), 1)}), flush=True)


if __name__ == "__main__":
    main()
