"""What nvidia-smi says of the machine's GPUs. The figures cover every process, so keep others off them."""

import contextlib
import shutil
from collections.abc import Iterator

from suite.programs import output_of, started

QUERY = ["nvidia-smi", "--format=csv,noheader,nounits"]


def present() -> bool:
    if shutil.which(QUERY[0]) is None:
        return False
    with started(*QUERY, "--query-gpu=name") as process:
        process.communicate()
        return process.returncode == 0


def total(field: str) -> float:
    with started(*QUERY, f"--query-gpu={field}") as process:
        return sum(map(float, output_of(process).split()))


@contextlib.contextmanager
def memory_samples() -> Iterator[list[float]]:
    """After the block, the list holds the MiB in use on all GPUs, sampled every 20 ms meanwhile."""
    samples: list[float] = []
    with started(*QUERY, "--query-gpu=index,memory.used", "--loop-ms=20") as process:
        yield samples
        process.terminate()
        for line in process.communicate()[0].split("\n")[:-1]:
            index, used = line.split(",")
            if int(index) == 0:
                samples.append(0)
            samples[-1] += float(used)
    samples.append(total("memory.used"))
