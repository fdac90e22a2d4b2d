"""The server that a user would write instead: asyncio in front, PyTorch behind, batching what has queued.

Prints a JSON list with the latency and throughput of single rows for each count of clients. The clients are
separate processes that do nothing but send a prepared row and read the reply.
"""

import argparse
import asyncio
import json
import multiprocessing
import socket
import statistics
import struct
import tempfile
import time
from multiprocessing.synchronize import Event
from pathlib import Path

import numpy as np

HEADER = struct.Struct("<I")
STAGED_ROWS = 4096
WARM_UP_S = 0.3


class Batcher:
    """Multiplies the rows of many requests at once, through pinned buffers."""

    def __init__(self, n: int, k: int, device: str) -> None:
        import torch

        pinned = device == "cuda"
        self.device = device
        self.weights = torch.randn(n, k, device=device, dtype=torch.half).T
        self.rows = torch.empty(STAGED_ROWS, k, dtype=torch.half, pin_memory=pinned)
        self.results = torch.empty(STAGED_ROWS, n, dtype=torch.half, pin_memory=pinned)
        self.row_bytes = memoryview(self.rows.numpy()).cast("B")
        self.result_bytes = memoryview(self.results.numpy()).cast("B")
        self.in_pitch, self.out_pitch = 2 * k, 2 * n

    def answer(self, batch: list[tuple[bytes, asyncio.StreamWriter]]) -> None:
        filled = 0
        for payload, _ in batch:
            self.row_bytes[filled : filled + len(payload)] = payload
            filled += len(payload)
        m = filled // self.in_pitch
        self.results[:m].copy_(self.rows[:m].to(self.device, non_blocking=True) @ self.weights)
        start = 0
        for payload, writer in batch:
            end = start + len(payload) // self.in_pitch * self.out_pitch
            writer.write(bytes(self.result_bytes[start:end]))
            start = end


async def serve_forever(batcher: Batcher, path: str, ready: Event) -> None:
    queue: asyncio.Queue[tuple[bytes, asyncio.StreamWriter]] = asyncio.Queue()

    async def read_requests(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            while True:
                (m,) = HEADER.unpack(await reader.readexactly(HEADER.size))
                queue.put_nowait((await reader.readexactly(m * batcher.in_pitch), writer))
        except asyncio.IncompleteReadError:
            writer.close()

    async with await asyncio.start_unix_server(read_requests, path, limit=1 << 26):
        ready.set()
        while True:
            batch = [await queue.get()]
            batch += [queue.get_nowait() for _ in range(queue.qsize())]
            batcher.answer(batch)


def serve(args: argparse.Namespace, path: str, ready: Event) -> None:
    import uvloop

    batcher = Batcher(args.n, args.k, args.device)
    for m in range(1, max(args.clients) + 1):  # cuBLAS loads a height's kernel at its first use
        batcher.results[:m].copy_(batcher.rows[:m].to(args.device) @ batcher.weights)
    uvloop.run(serve_forever(batcher, path, ready))


def send_rows(path: str, n: int, k: int, start: float, end: float) -> list[float]:
    """Sends one row at a time until `end`, and returns the latencies of those sent after `start`."""
    request = HEADER.pack(1) + np.random.default_rng().standard_normal(k).astype(np.float16).tobytes()
    reply = bytearray(2 * n)
    latencies = []
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(path)
        while (sent := time.monotonic()) < end:
            connection.sendall(request)
            if connection.recv_into(reply, len(reply), socket.MSG_WAITALL) != len(reply):
                raise ConnectionError("the PyTorch server closed the connection")
            if sent >= start:
                latencies.append(time.monotonic() - sent)
    return latencies


def measure(args: argparse.Namespace, path: str, clients: int) -> dict[str, float]:
    with multiprocessing.get_context("fork").Pool(clients) as pool:
        start = time.monotonic() + WARM_UP_S
        job = (path, args.n, args.k, start, start + args.seconds)
        latencies = [value for part in pool.starmap(send_rows, [job] * clients, 1) for value in part]
    return {
        "clients": clients,
        "p50_us": statistics.median(latencies) * 1e6,
        "requests_per_s": len(latencies) / args.seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("n", type=int)
    parser.add_argument("k", type=int)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 12])
    parser.add_argument("--seconds", type=float, default=0.5)
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()

    context = multiprocessing.get_context("fork")
    ready = context.Event()
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "peer.sock"))
        server = context.Process(target=serve, args=(args, path, ready), daemon=True)
        server.start()
        try:
            while not ready.wait(0.1):
                if not server.is_alive():
                    raise SystemExit("the PyTorch server did not start")
            print(json.dumps([measure(args, path, clients) for clients in args.clients]))
        finally:
            server.kill()
            server.join()


if __name__ == "__main__":
    main()
