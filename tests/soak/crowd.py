"""Runs each client in a process of its own for one round, and adds up what they count."""

import collections
import http.client
import multiprocessing
import sys
import time

import numpy as np

from harness import WireError
from soak import polite, rude
from soak.answers import WrongReply

COUNTS = ("rows", "requests", "refused", "rude", "floods", "reloads", "wrong", "lost")
EVERY_KIND = (
    *(polite.payload, polite.json_rows, polite.regions, polite.ring, polite.kserve, polite.library),
    *(rude.rude, rude.flood, rude.administer),
)
COMPLAINTS_MAX = 20  # from one client in one round


class Client:
    """What a behaviour is given: the daemon, the answers, its own random numbers and its counters."""

    def __init__(self, crowd, index, seed, end):
        self.daemon, self.answers, self.memory_bytes = crowd.daemon, crowd.answers, crowd.memory_bytes
        self.random = np.random.default_rng(seed)
        self.held = []  # connections that stay open until the round ends
        self._counts = crowd.counts[index]
        self._end = end

    @property
    def seconds_left(self):
        return self._end - time.monotonic()

    @property
    def over(self):
        return self.seconds_left <= 0

    def rest(self, seconds):
        time.sleep(max(0, min(seconds, self.seconds_left / 2)))

    def count(self, **amounts):
        for name, amount in amounts.items():
            self._counts[COUNTS.index(name)] += amount

    def behave(self, behaviour):
        """Each behaviour runs at least once, however short the round."""
        complaints = 0
        while True:
            try:
                behaviour(self)
            except (WrongReply, WireError, OSError, EOFError, http.client.HTTPException) as error:
                if isinstance(error, WireError) and error.code == "overloaded":
                    self.count(refused=1)
                    self.rest(0.02)
                else:
                    self.count(**{"wrong" if isinstance(error, WrongReply | WireError) else "lost": 1})
                    print(f"{behaviour.__name__}: {error!r}", file=sys.stderr, flush=True)
                    complaints += 1
            if self.over or complaints == COMPLAINTS_MAX:
                return


class Crowd:
    def __init__(self, daemon, answers, memory_bytes):
        self.daemon, self.answers, self.memory_bytes = daemon, answers, memory_bytes
        self.behaviours = EVERY_KIND + (polite.ring, polite.ring, polite.regions) * (daemon.backend == "cuda")
        self._context = multiprocessing.get_context("fork")
        self.counts = [self._context.RawArray("q", len(COUNTS)) for _ in self.behaviours]
        self._processes = []

    def start(self, seed, seconds):
        end = time.monotonic() + seconds
        self._processes = [
            self._context.Process(
                target=Client(self, index, [*seed, index], end).behave,
                name=behaviour.__name__,
                args=[behaviour],
                daemon=True,
            )
            for index, behaviour in enumerate(self.behaviours)
        ]
        for process in self._processes:
            process.start()

    def busy(self):
        return any(process.is_alive() for process in self._processes)

    def crashed(self):
        return [process.name for process in self._processes if process.exitcode]

    def totals(self):
        return {name: sum(counts[at] for counts in self.counts) for at, name in enumerate(COUNTS)}

    def rows_by_client(self):
        rows = collections.Counter()
        for behaviour, counts in zip(self.behaviours, self.counts, strict=True):
            if behaviour.__module__ == polite.__name__:
                rows[behaviour.__name__] += counts[COUNTS.index("rows")]
        return dict(rows)
