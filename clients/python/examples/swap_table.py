"""Swaps a table and its list of ids while forked workers search it. No worker ever reports a wrong id.

The publisher writes the ids under a new label first, and then puts the table with that label. Each answer
names the label that it was computed with, so a worker knows which list its indices belong to.

usage: swap_table.py [cuda|cpu]
"""

import functools
import multiprocessing
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import matmuld

ITEMS, WORKERS, EDITIONS = 1000, 3, 10

# Row i is the embedding of the item whose id is i. Each has length one, so it is its own best match.
EMBEDDINGS = np.random.default_rng(0).standard_normal((ITEMS, 64), np.float32)
EMBEDDINGS /= np.linalg.norm(EMBEDDINGS, axis=1, keepdims=True)


def publish(client: matmuld.Client, folder: Path, edition: int) -> None:
    ids = np.random.default_rng(edition).permutation(ITEMS)
    np.save(folder / f"edition-{edition}.npy", ids)
    client.put("items", EMBEDDINGS[ids], label=f"edition-{edition}")


@functools.lru_cache(maxsize=2)
def ids_of(folder: Path, label: str | None) -> Any:
    return np.load(folder / f"{label}.npy")


def search(client: matmuld.Client, folder: Path, caught_up: Any) -> None:
    item, label = 0, None
    while label != f"edition-{EDITIONS}":
        best = client.top_k(EMBEDDINGS[item], 1, "items")
        found = ids_of(folder, best.label)[best.indices[0]]
        if found != item:
            sys.exit(f"searched for {item} and found {found}")
        if best.label != label:
            caught_up.release()
        item, label = (item + 1) % ITEMS, best.label


def main(backend: Any = "cuda") -> None:
    forking = multiprocessing.get_context("fork")
    with (
        matmuld.serve({"items": EMBEDDINGS}, backend=backend) as client,
        tempfile.TemporaryDirectory() as name,
    ):
        folder, caught_up = Path(name), forking.Semaphore(0)
        publish(client, folder, 0)
        workers = [forking.Process(target=search, args=(client, folder, caught_up)) for _ in range(WORKERS)]
        for worker in workers:
            worker.start()
        for edition in range(1, EDITIONS + 1):
            # Only so that every swap happens under load; a real publisher need not wait.
            if not all(caught_up.acquire(timeout=30) for _ in workers):
                sys.exit("a worker has stopped")
            publish(client, folder, edition)
        for worker in workers:
            worker.join()
    if any(worker.exitcode for worker in workers):
        sys.exit("a worker failed")
    print(f"{WORKERS} workers searched through {EDITIONS} swaps with no wrong id")


if __name__ == "__main__":
    main(*sys.argv[1:])
