"""Random writes, filters, searches and restarts against a model: NumPy for scores, and SQLite for filters.

MATMULD_TABLE_STEPS makes each run longer, and MATMULD_TABLE_SEED picks other runs.
"""

import math
import os
import random
import sqlite3

import numpy as np
import pytest

from harness import DTYPES, WireError
from harness.tables import WireTable, assert_same_results, reference_search

STEPS = int(os.environ.get("MATMULD_TABLE_STEPS", "90"))
SEED = int(os.environ.get("MATMULD_TABLE_SEED", "0"))

TYPES = {"n": "int", "x": "float", "s": "str", "b": "bool"}
INTS = [-(2**63), -3, -1, 0, 1, 2, 7, 2**53, 2**53 + 1, 2**63 - 1]
FLOATS = [-math.inf, -1e300, -1.5, -0.0, 0.0, 5e-324, 0.1, 1.0, 2.0, 2.0**53, 2.0**63, math.inf]
STRINGS = ["", "a", "A", "a ", "é", "it's", 'a "b" \\', "1", "Infinity", "'); DROP TABLE rows; --", "\n🙂"]
VALUES = {"n": INTS, "x": FLOATS, "s": STRINGS, "b": [False, True]}
IDS = [*range(400), 2**31, 2**53 + 1, 2**63 - 1]


def as_json(value):
    if isinstance(value, list):
        return [as_json(member) for member in value]
    return {math.inf: "Infinity", -math.inf: "-Infinity"}.get(value, value)


class Filter:
    """A random expression, written both for the daemon and as SQL."""

    def __init__(self, rng):
        self.rng, self.params, self.bound = rng, {}, []
        self.text, self.sql = self.either(3)

    def parameter(self, value):
        self.params[name := f"p{len(self.params)}"] = as_json(value)
        return f"@{name}"

    def literal(self, value):
        if self.rng.random() < 0.4:
            return self.parameter(value)
        if isinstance(value, str):
            quote = self.rng.choice("'\"")
            return quote + value.replace("\\", "\\\\").replace(quote, "\\" + quote) + quote
        return repr(value).replace("inf", "1e999")

    def value_for(self, name):
        choices = {"s": [*STRINGS, "absent"], "b": VALUES["b"], "id": [-1, 2.5, *IDS[::50], *IDS[-3:]]}
        self.bound.append(value := self.rng.choice(choices.get(name, INTS + FLOATS)))
        return value

    def comparison(self):
        name, kind = self.rng.choice([*TYPES, "id"]), self.rng.random()
        negation = self.rng.choice(["", "not "])
        if kind < 0.1:
            return (f"{name} is {negation}null",) * 2
        if kind < 0.4:
            values = [self.value_for(name) for _ in range(self.rng.randrange(5))]
            listed = self.rng.choice(["[{}]", "({})"]).format(", ".join(map(self.literal, values)))
            listed = self.rng.choice([listed, self.parameter(values)])
            return f"{name} {negation}in {listed}", f"{name} {negation}in ({','.join('?' * len(values))})"
        if name == "b" and kind < 0.6:
            return "b", "b"
        symbol = self.rng.choice(["==", "!="] + ([] if name in "sb" else ["<", "<=", ">", ">="]))
        value = self.literal(self.value_for(name))
        if kind < 0.8:
            return f"{name} {symbol} {value}", f"{name} {symbol} ?"
        return f"{value}{symbol}{name}", f"? {symbol} {name}"

    def term(self, depth):
        if self.rng.random() < 0.25:
            text, sql = self.term(depth)
            return self.rng.choice(["not ", "!", "NOT "]) + text, f"not {sql}"
        if depth and self.rng.random() < 0.3:
            return tuple(f"({part})" for part in self.either(depth - 1))
        return self.comparison()

    def either(self, depth):
        text, sql = self.term(depth)
        while self.rng.random() < 0.5:
            word, symbol = self.rng.choice([("and", "&&"), ("or", "||")])
            more_text, more_sql = self.term(depth)
            text, sql = f"{text} {self.rng.choice([word, symbol])} {more_text}", f"{sql} {word} {more_sql}"
        return text, sql


class Model:
    def __init__(self, daemon, seed, metric, dtype, dim):
        self.daemon, self.metric, self.dtype, self.dim = daemon, metric, DTYPES[dtype], dim
        self.rng, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.table = WireTable(daemon.connect()).create(dim, metric=metric, dtype=dtype, attributes=TYPES)
        self.rows = {}
        self.repeated = self.numbers.standard_normal((3, dim)).astype("f4") * [[0], [1], [1]]

    def vectors(self, count):
        """A fifth are alike, so that scores tie."""
        vectors = self.numbers.standard_normal((count, self.dim)).astype("f4") + self.rng.choice([0, 3])
        alike = self.numbers.random(count) < 0.2
        vectors[alike] = self.repeated[self.numbers.integers(0, 3, alike.sum())]
        return vectors.astype(self.rng.choice([np.dtype("f4"), self.dtype]))

    def some_ids(self, among=IDS):
        return self.rng.sample(among, min(len(among), self.rng.choice([0, 1, 1, 3, 40, 200])))

    def send_rows(self, ids, rows, with_vectors=True, **fields):
        vectors = self.vectors(len(ids)) if with_vectors else None
        names = self.rng.sample(list(TYPES), self.rng.randint(0, 4))
        columns = {name: self.rng.choices([*VALUES[name], None, {}], k=len(ids)) for name in names}
        payloads = self.rng.choice(
            [None, self.rng.choices([None, b"", b"\0\xff", b"text" * 5000], k=len(ids))]
        )
        attributes = {
            name: [v if v == {} else as_json(v) for v in values] for name, values in columns.items()
        }
        self.table.upsert(ids, vectors, payloads, attributes=attributes, **fields)
        for i, row_id in enumerate(ids):
            row = rows[row_id] = dict(rows.get(row_id) or dict.fromkeys([*TYPES, "payload"]))
            row.update({name: values[i] for name, values in columns.items() if values[i] != {}})
            if vectors is not None:
                row["vector"] = vectors[i].astype(self.dtype)
            if payloads is not None:
                row["payload"] = payloads[i]

    def upsert(self):
        self.send_rows(self.some_ids(), self.rows)

    def update(self):
        self.send_rows(self.some_ids(list(self.rows)), self.rows, with_vectors=False)

    def failing_upsert(self):
        with pytest.raises(WireError, match="needs a vector"):
            self.send_rows([*self.some_ids(list(self.rows)), 1000], self.rows, with_vectors=False)

    def import_rows(self):
        step, replace = self.rng.choice([("commit", False), ("commit", True), ("abort", False)])
        rows, ids = {} if replace else dict(self.rows), self.rng.sample(IDS, 150)
        number = {"import": self.table.call("import", step="begin")["import"]}
        for start in range(0, len(ids), 60):
            self.send_rows(ids[start : start + 60], rows, **number)
        self.search()
        self.table.call("import", step=step, replace=replace, **number)
        self.rows = rows if step == "commit" else self.rows

    def delete(self):
        ids = self.some_ids()
        assert self.table.delete(ids + ids[:1]) == sum(self.rows.pop(i, None) is not None for i in ids)

    def restart(self):
        self.table.wire.close()
        self.rng.choice([self.daemon.stop, self.daemon.kill])()
        self.daemon.start()
        self.table = WireTable(self.daemon.connect())

    def read_back(self):
        assert self.table.ids() == sorted(self.rows)
        assert self.table.describe()["rows"] == len(self.rows)
        wanted = {
            row_id: (row["vector"].tobytes(), {name: as_json(row[name]) for name in TYPES}, row["payload"])
            for row_id, row in sorted(self.rows.items())
        }
        assert repr(self.table.get(IDS)) == repr(wanted)  # which tells -0.0 from 0, and True from 1

    def passing(self, where):
        oracle = sqlite3.connect(":memory:")
        oracle.execute("CREATE TABLE t (id, n, x, s, b)")
        rows = [(row_id, *(row[name] for name in TYPES)) for row_id, row in self.rows.items()]
        oracle.executemany("INSERT INTO t VALUES (?, ?, ?, ?, ?)", rows)
        ids = {row_id for (row_id,) in oracle.execute(f"SELECT id FROM t WHERE {where.sql}", where.bound)}
        oracle.close()
        return ids

    def filter(self):
        for where in (Filter(self.rng) for _ in range(5)):
            got = self.table.passing(where=where.text, params=where.params)
            assert got == sorted(self.passing(where)), (where.text, where.params)

    def search(self):
        fields, ids = {}, set(self.rows)
        if self.rng.random() < 0.5:
            where = Filter(self.rng)
            fields, ids = {"where": where.text, "params": where.params}, self.passing(where)
        if self.rng.random() < 0.25:
            fields["only"] = self.some_ids()
            ids &= set(fields["only"])
        if self.rng.random() < 0.25:
            fields["exclude"] = self.some_ids()
            ids -= set(fields["exclude"])
        queries, k = self.vectors(self.rng.choice([1, 2, 9])), self.rng.choice([1, 3, 10, 500])
        rows = np.array([self.rows[i]["vector"] for i in ids], self.dtype).reshape(-1, self.dim)
        wanted = reference_search(self.metric, queries, list(ids), rows, k)
        if self.rng.random() < 0.3:
            threshold = float(self.rng.choice(wanted[0][0, :20]))
            fields["threshold"] = as_json(threshold)
            wanted = reference_search(self.metric, queries, list(ids), rows, k, threshold)
        assert_same_results(self.table.search(queries, k, **fields), wanted, fields)


@pytest.mark.parametrize(
    ("metric", "dtype", "dim"),
    [
        pytest.param("dot", "f16", 70, marks=pytest.mark.plain_build),
        pytest.param("cosine", "f32", 33, marks=pytest.mark.plain_build),
        ("l2", "bf16", 5),
    ],
)
def test_the_daemon_agrees_with_the_model(start_daemon, backend, metric, dtype, dim):
    model = Model(start_daemon(options={"spin_us": 0}), SEED * 1000 + dim, metric, dtype, dim)
    weights = {
        model.upsert: 20,
        model.update: 8,
        model.failing_upsert: 2,
        model.import_rows: 3,
        model.delete: 8,
    }
    weights |= {model.read_back: 3, model.filter: 15, model.search: 30}
    weights[model.restart] = 1 if backend == "cpu" else 0.1
    for step in model.rng.choices(list(weights), list(weights.values()), k=STEPS):
        step()
    for step in (model.upsert, model.restart, model.read_back, model.filter, model.search):
        step()
