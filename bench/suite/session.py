"""What the sections share: one daemon, the baselines that several need, and the means to measure."""

import contextlib
import json
import signal
import time
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from suite.daemon import Daemon, Matrices
from suite.figures import Figure
from suite.programs import BenchError, built, output_of, run_json, started
from suite.scale import Scale, Shape, shape_text

Run = dict[str, Any]

REFERENCE = "reference"
HEIGHT_S = 0.06
SETTLE_S = 0.02  # ten times the default spin_us: the daemon's threads sleep, and its kernel has left the GPU


class Session:
    def __init__(self, scale: Scale, out: Path) -> None:
        self.scale = scale
        self.on_gpu = scale.backend == "cuda"
        self.log = out / "matmuld.log"
        self.reference: Matrices = {REFERENCE: {"random": shape_text(scale.reference)}}
        self.info: dict[str, Any] = {}
        self.series: dict[str, list[Figure]] = {}  # figures too many for the summary
        self.raw: list[dict[str, Any]] = []  # all that the programs printed
        self._daemon: Daemon | None = None

    def seconds(self, on_gpu: float) -> float:
        return max(0.001, round(on_gpu * self.scale.time_factor, 3))

    def new_daemon(self, matrices: Matrices, **options: Any) -> Daemon:
        return Daemon(matrices, {"backend": self.scale.backend, **options}, self.log)

    def restart(self) -> float:
        """Starts the shared daemon with the reference matrix alone; returns the seconds to readiness."""
        self.stop()
        self._daemon = self.new_daemon(self.reference)
        ready_s = self._daemon.wait_ready()
        self.info = self._daemon.call("info")
        return ready_s

    def stop(self) -> None:
        if self._daemon is not None:
            self._daemon.stop()
            self._daemon = None

    @property
    def daemon(self) -> Daemon:
        if self._daemon is None:
            self.restart()
        assert self._daemon is not None
        return self._daemon

    def serve(self, matrices: Matrices) -> float:
        """Has the shared daemon serve these beside the reference matrix; returns the seconds that it took."""
        return self.daemon.reload(self.reference | matrices)

    def ctl(self, *arguments: object, daemon: Daemon | None = None) -> list[object]:
        return [built("matmulctl"), *arguments, "--json", "--socket", (daemon or self.daemon).socket]

    def bench_command(self, seconds: float, daemon: Daemon | None = None, **flags: object) -> list[object]:
        """Each keyword is an option of `matmulctl bench`: True for a switch, and a list to repeat it."""
        arguments: list[object] = []
        for name, value in {
            "matrix": REFERENCE,
            "seconds": seconds,
            "warm_up": self.seconds(0.02),
            **flags,
        }.items():
            for item in value if isinstance(value, list) else [value]:
                arguments += [f"--{name.replace('_', '-')}", *([] if item is True else [item])]
        return self.ctl("bench", *arguments, daemon=daemon)

    def record(self, command: list[object], result: Any) -> Any:
        self.raw.append({"command": [str(part) for part in command], "result": result})
        return result

    def run(self, command: list[object], env: dict[str, str] | None = None) -> Any:
        time.sleep(SETTLE_S)
        return self.record(command, run_json(*command, env=env))

    def bench(self, on_gpu_s: float, daemon: Daemon | None = None, **flags: Any) -> list[Run]:
        runs: list[Run] = self.run(self.bench_command(self.seconds(on_gpu_s), daemon, **flags))["runs"]
        return runs

    @contextlib.contextmanager
    def traffic(self, **flags: Any) -> Iterator[Run]:
        """Runs a bench for as long as the block does. Afterwards the dictionary holds its figures."""
        run: Run = {}
        command = self.bench_command(3600, warm_up=0, **flags)
        preparing = 32 + 8 * flags.get("clients", 1)  # more requests than the bench sends before it times any
        enough = self.daemon.call("stats")["requests"] + preparing
        with started(*command) as process:
            while process.poll() is None and self.daemon.call("stats")["requests"] < enough:
                time.sleep(0.01)
            yield run
            process.send_signal(signal.SIGINT)
            runs = self.record(command, json.loads(output_of(process)))["runs"]
        if not runs:
            raise BenchError("the background traffic never began")
        run.update(runs[0])

    def best_trips(self, shape: Shape, dtype: str, jobs: list[str]) -> list[float | None]:
        """The median time of each of cublas_peer's jobs; None without a GPU."""
        if not self.on_gpu:
            return [None] * len(jobs)
        return [run["p50_us"] for run in self.run([built("cublas_peer"), shape_text(shape), dtype, *jobs])]

    @cached_property
    def _cublas(self) -> dict[int | str, float | None]:
        heights = self.scale.heights
        jobs: dict[int | str, str] = {m: f"trip:{m}:{self.seconds(HEIGHT_S / 4)}" for m in heights}
        jobs |= {1: f"trip:1:{self.seconds(0.1)}", "link": f"link:{heights[-1]}:{self.seconds(0.1)}"}
        return dict(zip(jobs, self.best_trips(self.scale.reference, "f16", list(jobs.values())), strict=True))

    def cublas_us(self, m: int) -> float | None:
        """The best in-process trip on the reference matrix, in a closed loop."""
        return self._cublas.get(m)

    def link_rows_per_s(self) -> float | None:
        us = self._cublas["link"]
        return us and self.scale.heights[-1] * 1e6 / us
