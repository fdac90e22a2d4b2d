"""The Python package against PyTorch in process, on a running daemon's matrix. Prints medians as JSON."""

import argparse
import functools
import json
import multiprocessing
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import matmuld

PROCESSES = 12
DEVICE_HEIGHTS = (1, 64, 1024, 8828)
CALLS_MIN = 3

Job = Callable[[], object]


def median_us(job: Job, seconds: float) -> float:
    job()
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or len(times) < CALLS_MIN:
        job()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def random_rows(m: int, k: int) -> Any:
    block = np.random.default_rng(0).standard_normal((min(m, 256), k), np.float32).astype(np.float16)
    return np.resize(block, (m, k))


def torch_weights(weights: Any) -> Any:
    import torch

    return torch.from_numpy(weights).cuda().T


def torch_trip(rows: Any, weights: Any) -> Job:
    import torch

    tensor = torch.from_numpy(rows)
    return lambda: (tensor.cuda() @ weights).cpu()


def count_calls(make_job: Callable[[], Job], seconds: float, barrier: Any, rates: Any) -> None:
    job = make_job()
    job()
    barrier.wait()
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        job()
        calls += 1
    rates.put(calls / elapsed)
    barrier.wait()


def requests_per_s(make_job: Callable[[], Job], seconds: float) -> float:
    """Forks, so it must run before this process first uses CUDA."""
    forking = multiprocessing.get_context("fork")
    barrier, rates = forking.Barrier(PROCESSES), forking.Queue()
    arguments = make_job, seconds, barrier, rates
    workers = [forking.Process(target=count_calls, args=arguments, daemon=True) for _ in range(PROCESSES)]
    for worker in workers:
        worker.start()
    total = sum(float(rates.get(timeout=60)) for _ in workers)
    for worker in workers:
        worker.join()
    return total


def measure_processes(client: matmuld.Client, matrix: matmuld.Matrix, seconds: float, peer: bool) -> Any:
    row = random_rows(1, matrix.k)
    ours = requests_per_s(lambda: functools.partial(client.gemm, row, matrix.name), seconds)
    result = {"clients": PROCESSES, "requests_per_s": ours}
    if peer:
        import torch

        torch.set_num_threads(1)
        host_weights = random_rows(matrix.n, matrix.k)
        result["torch_requests_per_s"] = requests_per_s(
            lambda: torch_trip(row, torch_weights(host_weights)), seconds
        )
    return result


def measure_heights(
    client: matmuld.Client, matrix: matmuld.Matrix, rows: Any, heights: list[int], seconds: float
) -> list[dict[str, float]]:
    a, c = client.empty(rows.shape, rows.dtype), client.empty((len(rows), matrix.n), rows.dtype)
    a[...] = rows
    gemm = functools.partial(client.gemm, matrix=matrix.name)
    return [
        {
            "m": m,
            "numpy_us": median_us(functools.partial(gemm, rows[:m]), seconds),
            "in_place_us": median_us(functools.partial(gemm, a[:m], out=c[:m]), seconds),
        }
        for m in heights
    ]


def measure_device(client: matmuld.Client, name: str, rows: Any, weights: Any, seconds: float) -> Any:
    import torch

    a = torch.from_numpy(rows).cuda()

    def in_process() -> None:
        torch.matmul(a, weights)
        torch.cuda.synchronize()

    ours_us = median_us(lambda: client.gemm(a, name), seconds)
    time.sleep(0.01)  # for the daemon to stop spinning
    return {"m": len(rows), "ours_us": ours_us, "torch_us": median_us(in_process, seconds)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--socket")
    parser.add_argument("--matrix", help="an f16 matrix")
    parser.add_argument("--heights", type=lambda text: [int(m) for m in text.split(",")], default=[1, 128])
    parser.add_argument("--seconds", type=float, default=0.05, help="for each measurement")
    parser.add_argument("--no-torch", dest="torch", action="store_false")
    args = parser.parse_args()

    with matmuld.connect(args.socket) as client:
        matrix = client.describe(args.matrix)
        result = {"processes": measure_processes(client, matrix, 10 * args.seconds, args.torch)}
        rows = random_rows(max(*args.heights, *DEVICE_HEIGHTS), matrix.k)
        result["heights"] = measure_heights(client, matrix, rows, args.heights, args.seconds)
        if args.torch:
            # After all of ours: two processes that take turns on a GPU slow each other.
            weights = torch_weights(random_rows(matrix.n, matrix.k))
            for entry in result["heights"]:
                entry["torch_us"] = median_us(torch_trip(rows[: entry["m"]], weights), args.seconds)
            result["device"] = [
                measure_device(client, matrix.name, rows[:m], weights, args.seconds) for m in DEVICE_HEIGHTS
            ]
    print(json.dumps(result))


if __name__ == "__main__":
    main()
