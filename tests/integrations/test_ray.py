"""matmuld.ray on a real cluster, against one table."""

import importlib
import importlib.util
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import pytest

from harness import assert_same_bits
from harness.docs import doc_block
from harness.package import import_package
from harness.ray_cluster import local_ray

matmuld = import_package()
if importlib.util.find_spec("ray") is None:
    pytest.skip("ray is not installed", allow_module_level=True)

pytestmark = [pytest.mark.plain_build, pytest.mark.cpu_only]

RANDOM = np.random.default_rng(0)
IDS = RANDOM.permutation(600) * 3 * 2**40
VECTORS = np.tile(RANDOM.standard_normal((200, 12), np.float32), (3, 1))  # ties, across shards
QUERIES = RANDOM.standard_normal((2, 3, 12), np.float32)
DEFINITION = {"dim": 12, "metric": "l2", "attributes": {"n": int}}
ON_CPU = {"backend": "cpu", "options": {"spin_us": 0}, "timeout": 60}


@pytest.fixture(scope="module")
def module():
    with local_ray(cpus=1):  # fewer than the shards, which must leave it to Ray Data
        yield importlib.import_module("matmuld.ray")


def daemon_of(folder):
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if (process / "comm").read_text() == "matmuld\n" and folder in (
                descriptor.readlink() for descriptor in (process / "fd").iterdir()
            ):
                return int(process.name)
        except OSError:
            continue
    raise AssertionError(f"no daemon has {folder}")


def assert_same_answers(sharded, whole):
    for k, options in [(1, {}), (700, {}), (9, {"where": "n < @n", "params": {"n": 50}, "exclude": IDS[:9]})]:
        got, wanted = sharded.search(QUERIES, k, **options), whole.search(QUERIES, k, **options)
        assert_same_bits(got.scores, wanted.scores)
        np.testing.assert_array_equal(got.ids, wanted.ids)


@pytest.mark.parametrize("metric", ["dot", "l2"])
def test_the_merge_sorts_ties_by_id_and_keeps_padding_last(module, metric):
    sign, ids = (1 if metric == "l2" else -1), RANDOM.permutation(4 * 9 * 5).reshape(9, 4, 5)
    keys = RANDOM.choice(np.array([-1, -0.0, 0, 2, *[np.inf] * 20], "f4"), ids.shape)
    ids[np.isinf(keys)] = -1
    merged = module.merge(list(zip(sign * keys, ids, strict=True)), metric)
    for query in range(4):
        wanted = sorted(zip(keys[:, query].flat, ids[:, query].flat, strict=True))[:5]
        assert list(zip(sign * merged.scores[query], merged.ids[query], strict=True)) == wanted


def test_the_manuals_example(module, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(doc_block("integrations.md", "python", "ShardedTable"), {})
    assert "[4 3 2]\n" in capsys.readouterr().out


def test_shards_take_and_refuse_what_a_table_does(module, tmp_path):
    arrow, pandas = importlib.import_module("pyarrow"), importlib.import_module("pandas")
    ids, vectors = [1, 2, 3, 4], VECTORS[:4]
    with module.ShardedTable(tmp_path, 2, **DEFINITION, **ON_CPU) as sharded:
        frame = pandas.DataFrame({"n": [1, None, 3, 4]}).convert_dtypes()
        sharded.upsert(ids, arrow.array(list(vectors)), attributes=frame, payloads=map(str, ids))
        sharded.upsert(ids[2:], None, attributes={"n": arrow.array([2**62 + 1, None])})
        for call in (
            lambda: sharded.upsert(ids, -vectors, attributes={"n": [0, 0, 0, {}]}),
            lambda: sharded.get([5, 6, 7, -4]),
            lambda: sharded.delete([5, 6, 7, -4]),
        ):
            with pytest.raises(matmuld.Error, match=r"row 3\b"):
                call()
        rows = sharded.get(ids)
    assert (rows.attributes, rows.payloads) == ({"n": [1, None, 2**62 + 1, None]}, [b"1", b"2", b"3", b"4"])
    assert_same_bits(rows.vectors, vectors)


def test_a_restarted_shard_waits_for_as_long_as_its_old_daemon_takes_to_stop(module, tmp_path, monkeypatch):
    monkeypatch.setattr(matmuld._serve, "_LOCK_WAIT_S", 0)
    old, new = (module._Shard(tmp_path, "0-of-1", "cpu", {}) for _ in range(2))
    old.open(DEFINITION, may_create=True)
    monkeypatch.setattr(old._client, "_folder", None)  # as in another process
    with ThreadPoolExecutor() as pool:
        count = pool.submit(new.call, DEFINITION, "__len__")
        wait([count], 0.2)
        old.stop()
        assert count.result() == 0
    new.stop()


def test_a_shard_that_failed_to_open_tries_again(module, tmp_path):
    shard = module._Shard(tmp_path, "0-of-1", "cpu", {})
    for _ in range(2):
        with pytest.raises(module.ShardError, match="should hold shard 0-of-1"):
            shard.call(DEFINITION, "__len__")
    shard.stop()


def test_shards_answer_as_one_table_through_kills_and_never_without_one(module, start_daemon, tmp_path):
    whole = matmuld.connect(start_daemon().socket).create_table("whole", **DEFINITION)
    with module.ShardedTable(tmp_path, 2, **DEFINITION, **ON_CPU) as sharded:
        for table in (sharded, whole):
            table.upsert(IDS, VECTORS, attributes={"n": np.arange(600)}, payloads=list(map(str, IDS)))
            table.upsert(5, VECTORS[0], attributes={"n": 1}, payloads="one row")
            assert table.delete([*IDS[20:60], 1]) == 40
        assert min(np.bincount(module.shard_of(IDS, 3))) > 150
        assert_same_answers(sharded, whole)
        got, wanted = sharded.get(IDS[10:30]), whole.get(IDS[10:30])
        assert (got.payloads, got.attributes) == (wanted.payloads, wanted.attributes)
        assert_same_bits(got.vectors, wanted.vectors)
        with pytest.raises(matmuld.Error, match=r"row 17\b"):
            sharded.upsert(IDS[:18], np.where(np.arange(18)[:, None] == 17, np.nan, VECTORS[:18]))
        for columns, words in [({"v": VECTORS[0]}, 'no column "vector"'), ({"vector": [1.0]}, "dim=12")]:
            with pytest.raises(matmuld.Error, match=words):
                sharded.load(importlib.import_module("ray.data").from_items([{"id": 1, **columns}]))

        killer = threading.Timer(0.02, os.kill, [daemon_of(tmp_path / "shard-1"), signal.SIGKILL])
        killer.start()
        for row in range(60, 100, 4):
            for table in (sharded, whole):
                table.upsert(IDS[row : row + 4], -VECTORS[row : row + 4])
            assert_same_answers(sharded, whole)
        killer.join()
        assert len(sharded) == len(whole)

    with pytest.raises(module.ShardError, match="wanted 3 shards"):
        module.ShardedTable(tmp_path, 3, **DEFINITION, **ON_CPU)
    with module.ShardedTable(tmp_path, 2, **DEFINITION, **ON_CPU) as sharded:
        np.testing.assert_array_equal(sharded.ids(), whole.ids())
        os.kill(daemon_of(tmp_path / "shard-0"), signal.SIGKILL)
        shutil.rmtree(tmp_path / "shard-0")
        with pytest.raises(module.ShardError, match="shard-0 is missing"):
            sharded.search(QUERIES, 1)
    with pytest.raises(module.ShardError, match="the nodes have shard-1;"):
        module.ShardedTable(tmp_path, 2, **DEFINITION, **ON_CPU)
