"""PyTorch's matmul and topk in process, from pinned rows to values and indices in pinned host memory.

Prints a JSON list with the median time of each job.
"""

import argparse
import json
import statistics
import time

import torch

WARM_UP_CALLS = 5
CALLS_MIN = 20


def median_us(weights: torch.Tensor, m: int, top_k: int, seconds: float) -> float:
    on_gpu = weights.is_cuda
    rows = torch.empty(m, weights.shape[1], dtype=torch.half, pin_memory=on_gpu).normal_()
    values = torch.empty(m, top_k, dtype=torch.half, pin_memory=on_gpu)
    indices = torch.empty(m, top_k, dtype=torch.long, pin_memory=on_gpu)
    transposed, device = weights.T, weights.device
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or len(times) < WARM_UP_CALLS + CALLS_MIN:
        best = torch.topk(rows.to(device, non_blocking=True) @ transposed, top_k)
        values.copy_(best.values, non_blocking=True)
        indices.copy_(best.indices)  # waits for the stream, and so for the values too
        times.append(time.perf_counter() - start)
    return statistics.median(times[WARM_UP_CALLS:]) * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", metavar="NxKxM")
    parser.add_argument("--top-k", type=int, default=10)
    parser.add_argument("--seconds", type=float, default=0.2)
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()

    results = []
    with torch.inference_mode():
        weights = torch.empty(0)
        for job in args.jobs:
            n, k, m = map(int, job.split("x"))
            if weights.shape != (n, k):
                weights = torch.randn(n, k, device=args.device, dtype=torch.half)
            results.append(
                {"n": n, "k": k, "m": m, "p50_us": median_us(weights, m, args.top_k, args.seconds)}
            )
    print(json.dumps(results))


if __name__ == "__main__":
    main()
