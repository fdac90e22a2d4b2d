"""The matrices of a soak, and the bits that each row of a small stock must get from each of them."""

from dataclasses import dataclass

import numpy as np

from harness import DTYPES, assert_right, dtype_name, random_rows, reference

STOCK_ROWS = 48
VARIANTS = 3
OPTIONS = ({}, {"out_dtype": "f32"}, {"top_k": 5}, {"reduce": "logsumexp"})


class WrongReply(Exception):
    """A reply is not what its request must get."""


@dataclass
class Question:
    matrix: str
    option: int  # into OPTIONS
    picks: np.ndarray  # for each row, which of the stock it is
    stock: np.ndarray

    @property
    def shape(self):
        return [len(self.picks), self.stock.shape[1]]

    @property
    def dtype(self):
        return dtype_name(self.stock)

    @property
    def fields(self):
        return {"matrix": self.matrix, **OPTIONS[self.option]}

    def rows(self, memory=None):
        """A, written into `memory` if that is given."""
        if memory is None:
            return self.stock[self.picks]
        out = np.frombuffer(memory, self.stock.dtype, self.shape[0] * self.shape[1]).reshape(self.shape)
        return np.take(self.stock, self.picks, axis=0, out=out, mode="clip")


class Answers:
    """`main` and `odd` never change, `layer` has an epilogue, and `swapped` keeps changing its variant."""

    def __init__(self, backend, folder):
        on_gpu = backend == "cuda"
        self.max_rows = 2048 if on_gpu else 512
        self.weights = {
            "main": random_rows(*((2048, 4096) if on_gpu else (256, 512))),
            "odd": random_rows(33, 17, "bf16"),
            "layer": random_rows(100, 72),
        }
        self.variants = [random_rows(200, 96, seed=seed) for seed in range(VARIANTS)]
        self.bias = random_rows(1, 100, "f32")[0]
        served = {**self.weights, "swapped": self.variants[0]}
        self.stocks = {
            name: random_rows(STOCK_ROWS, b.shape[1], dtype_name(b), 9) for name, b in served.items()
        }
        self.wide_stocks = {name: stock.astype(DTYPES["f32"]) for name, stock in self.stocks.items()}
        n, k = self.weights["main"].shape
        self.in_bytes, self.out_bytes = self.max_rows * k * 4, self.max_rows * n * 4
        self._tables = {}
        arrays = {**self.weights, **dict(enumerate(self.variants)), "bias": self.bias}
        self._files = {key: folder / f"{key}.npy" for key in arrays}
        for key, array in arrays.items():
            np.save(self._files[key], array)

    def config(self, variant):
        """The matrices' entries, with `swapped` in this variant."""
        entries = {
            name: {"file": self._files[name], "dtype": dtype_name(b)} for name, b in self.weights.items()
        }
        entries["layer"] |= {"vectors": {"bias": {"file": self._files["bias"]}}, "epilogue": "relu(x + bias)"}
        return {**entries, "swapped": {"file": self._files[variant], "writable": True}}

    def learn(self, wire, name, weights):
        """Multiplies each row of the stock alone, and holds the plain results to float64."""
        stock = self.stocks[name]
        exact = reference(stock, weights)
        for option, fields in enumerate(OPTIONS):
            replies = []
            for row in stock:
                wire.send_gemm(row[None], matrix=name, **fields)
                replies.append(wire.receive().check())
            parts = [np.concatenate([reply.array for reply in replies])]
            if "top_k" in fields:
                parts.append(np.concatenate([reply.indices for reply in replies]))
            if not fields:
                assert_right(parts[0], np.maximum(exact + self.bias, 0) if name == "layer" else exact)
            self._tables[name, replies[0]["version"], option] = [part.view(np.uint16) for part in parts]

    def question(self, random, max_rows=None, matrices=("main", "main", "main", "odd", "layer", "swapped")):
        """Heights are spread evenly on a log scale, and so are mostly small."""
        name = matrices[random.integers(len(matrices))]
        rows = int((max_rows or self.max_rows) ** random.random() + 0.5)
        stock = (self.wide_stocks if random.random() < 0.1 else self.stocks)[name]
        option = int(random.integers(len(OPTIONS))) if random.random() < 0.3 else 0
        return Question(name, option, random.integers(STOCK_ROWS, size=rows), stock)

    def check(self, question, version, result, exact_length=True):
        """`result` holds the bytes of the values and then of any indices. Raises WrongReply."""
        what = f"{question.shape} of {question.dtype} with {question.fields}"
        is_wide = question.dtype == "f32" and not OPTIONS[question.option]
        option = OPTIONS.index({"out_dtype": "f32"}) if is_wide else question.option
        tables = self._tables.get((question.matrix, version, option))
        if tables is None:
            raise WrongReply(f"{what}: the reply names version {version}, which was never served")
        got = np.frombuffer(result, np.uint16)
        for table in tables:
            wanted = table[question.picks]
            if got.size < wanted.size:
                raise WrongReply(f"{what}: the result is too short")
            part, got = got[: wanted.size].reshape(wanted.shape), got[wanted.size :]
            if not np.array_equal(part, wanted):
                rows = np.flatnonzero((part != wanted).any(axis=1))
                bits = np.unpackbits((part ^ wanted).view(np.uint8)).sum()
                raise WrongReply(
                    f"{what}: {bits} wrong bits in {len(rows)} rows, the first of them {rows[0]}"
                )
        if exact_length and got.size:
            raise WrongReply(f"{what}: the result is too long")
