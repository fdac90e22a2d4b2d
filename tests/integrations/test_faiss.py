"""matmuld.faiss against Faiss. Small whole numbers make every score exact in both."""

import importlib
import multiprocessing
import pickle

import numpy as np
import pytest

from harness.docs import doc_block
from harness.package import import_package, run_python

matmuld = import_package()
real = pytest.importorskip("faiss")
ours = importlib.import_module("matmuld.faiss")

pytestmark = [pytest.mark.plain_build, pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")]

D = 5


@pytest.fixture(scope="module")
def client(start_shared_daemon):
    real.omp_set_num_threads(1)
    with matmuld.connect(start_shared_daemon().socket) as client:
        yield client


def assert_same(got, wanted):
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    np.testing.assert_array_equal(got, wanted)


def compare_search(index, peer, queries, k):
    """Faiss leaves the order of ties open, so each id is checked against its list of all rows."""
    (distances, ids), (wanted_distances, wanted_ids) = index.search(queries, k), peer.search(queries, k)
    assert_same(distances, wanted_distances)
    assert (ids.dtype, ids.shape) == (wanted_ids.dtype, wanted_ids.shape)
    for row, whole in enumerate(zip(*peer.search(queries, peer.ntotal + k), strict=True)):
        left = list(zip(*whole, strict=True))
        for pair in zip(distances[row], ids[row], strict=True):
            left.remove(pair)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("kind", ["IndexFlatIP", "IndexFlatL2"])
def test_random_calls_give_what_faiss_gives(client, kind, mapped, seed):
    random = np.random.default_rng(seed)
    index, peer = getattr(ours, kind)(D, client=client), getattr(real, kind)(D)
    if mapped:
        index, peer = ours.IndexIDMap(index), real.IndexIDMap2(peer)
    labels = []

    def rows(count):
        return random.integers(-9, 10, (count, D)).astype(random.choice(["f4", "f8", "i8"]))

    steps = ["add", "remove", "search", "range", "reconstruct", "reset"]
    for step in random.choice(steps, 80, p=[0.25, 0.2, 0.2, 0.15, 0.15, 0.05]):
        if step == "add":
            x = rows(random.choice([0, 1, 7, 300]))
            ids = random.integers(-5, 400, len(x)) * 2**33
            labels += list(ids)
            for each in (index, peer):
                each.add_with_ids(x, ids) if mapped else each.add(x)
        elif step == "remove":
            ids = random.integers(-2, 400, random.choice([0, 3, 100])) * (2**33 if mapped else 1)
            labels = [label for label in labels if label not in ids]
            assert index.remove_ids(ids) == peer.remove_ids(ids)
        elif step == "search":
            compare_search(index, peer, rows(random.choice([0, 1, 3])), int(random.choice([1, 10, 40])))
        elif step == "range":
            arguments = rows(random.choice([1, 3])), float(random.choice([-50, 0, 60, 300, np.inf]))
            for got, wanted in zip(
                index.range_search(*arguments), peer.range_search(*arguments), strict=True
            ):
                assert_same(got, wanted)
        elif step == "reconstruct" and peer.ntotal:
            key = int(random.choice(labels) if mapped else random.integers(peer.ntotal))
            assert_same(index.reconstruct(key), peer.reconstruct(key))
        elif step == "reset":
            index.reset(), peer.reset(), labels.clear()
            if mapped:
                peer.construct_rev_map()
        assert (index.ntotal, index.d, index.metric_type) == (peer.ntotal, peer.d, peer.metric_type)


def test_a_range_may_hold_more_than_one_search_gives(client):
    index, peer = ours.IndexFlatIP(1, client=client), real.IndexFlatIP(1)
    for each in (index, peer):
        each.add(np.arange(70_000)[:, None])
        each.remove_ids(np.array([5, 40_000]))
    for got, wanted in zip(*(each.range_search(np.ones((1, 1)), 2) for each in (index, peer)), strict=True):
        assert_same(got, wanted)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda faiss, index: index.add(np.ones((1, D + 1))),
        lambda faiss, index: index.search(np.ones(D), 1),
        lambda faiss, index: index.search(np.ones((1, D)), 0),
        lambda faiss, index: index.add_with_ids(np.ones((1, D)), np.array([3])),
        lambda faiss, index: faiss.IndexIDMap(index).add(np.ones((1, D))),
        lambda faiss, index: faiss.IndexIDMap(index).add_with_ids(np.ones((1, D)), np.array([3, 4])),
        lambda faiss, index: index.add(np.ones((1, D))) or faiss.IndexIDMap(index),
        lambda faiss, index: faiss.IndexIDMap2(index).reconstruct(0),
    ],
)
def test_a_mistake_raises_what_faiss_raises(client, mistake):
    with pytest.raises(Exception) as wanted:
        mistake(real, real.IndexFlatL2(D))
    with pytest.raises(wanted.type):
        mistake(ours, ours.IndexFlatL2(D, client=client))


def test_what_is_not_supported_says_so_and_loses_nothing(client):
    before = client.tables()
    index = ours.IndexFlatL2(D, client=client)
    index.add(np.eye(D))
    for call, word in [
        (lambda: ours.IndexIVFFlat, "IndexIVFFlat"),
        (lambda: index.sa_encode, "IndexFlatL2.sa_encode"),
        (lambda: index.search(np.eye(D), 1, params=real.SearchParameters()), "params"),
        (lambda: index.remove_ids(real.IDSelectorRange(0, 1)), "IDSelectorRange"),
        (lambda: pickle.dumps(index), "pickling"),
    ]:
        with pytest.raises(NotImplementedError, match=f"does not support .*{word}"):
            call()
    with pytest.raises(matmuld.Error, match="row 1"):
        index.add([[0] * D, [np.nan] * D])
    assert_same(index.reconstruct_n(), np.eye(D, dtype="f4"))
    index = None
    assert set(client.tables()) <= set(before)


def test_a_forked_worker_searches_until_the_parent_changes_the_index(client):
    forking = multiprocessing.get_context("fork")
    index, turn = ours.IndexFlatIP(D, client=client), forking.Barrier(2, timeout=30)
    index.add(np.eye(D))

    def child():
        assert index.search(np.eye(D), 1)[1].ravel().tolist() == [0, 1, 2, 3, 4]
        with pytest.raises(RuntimeError, match="only the process that made"):
            index.reset()
        turn.wait(), turn.wait()
        with pytest.raises(RuntimeError, match="changed this index"):
            index.search(np.eye(D), 1)

    process = forking.Process(target=child)
    process.start()
    turn.wait(), index.remove_ids([0]), turn.wait()
    process.join()
    assert process.exitcode == 0


def test_the_manuals_example():
    assert run_python("-c", doc_block("integrations.md", "python", "import faiss")) == "[0 1 2]\n"
