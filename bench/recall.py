"""Recall at 10 of a cosine search in all-MiniLM-L6-v2's word embeddings, against float64. Prints JSON.

Needs matmuld on PATH, and the Python package.
"""

import argparse
import json
from typing import Any

import numpy as np
from safetensors import safe_open

import matmuld

TENSOR = "embeddings.word_embeddings.weight"
K = 10


def recall(path: str, backend: Any, dtype: str, queries: int) -> float:
    with safe_open(path, "numpy") as model:  # type: ignore[no-untyped-call, unused-ignore]
        table = model.get_tensor(TENSOR)
    chosen = np.random.default_rng(0).choice(len(table), queries, replace=False)
    entry = {"file": path, "tensor": TENSOR, "dtype": dtype, "normalize": True}
    with matmuld.serve({"words": entry}, backend=backend) as client:
        found = client.top_k(table[chosen], K).indices

    unit = table.astype(np.float64)
    unit /= np.linalg.norm(unit, axis=1, keepdims=True)
    exact = np.argpartition(-(unit[chosen] @ unit.T), K)[:, :K]
    return float((found[:, :, None] == exact[:, None, :]).sum() / exact.size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the model's model.safetensors")
    parser.add_argument("--backend", default="cuda")
    parser.add_argument("--dtype", default="f16")
    parser.add_argument("--queries", type=int, default=2000)
    args = parser.parse_args()
    found = recall(args.model, args.backend, args.dtype, args.queries)
    print(
        json.dumps({"backend": args.backend, "dtype": args.dtype, "queries": args.queries, "recall": found})
    )


if __name__ == "__main__":
    main()
