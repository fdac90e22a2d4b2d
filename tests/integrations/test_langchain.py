"""matmuld.langchain: LangChain's own suite for vector stores, and filters."""

import asyncio
import importlib

import numpy as np
import pytest

from harness.docs import doc_block
from harness.package import import_package

matmuld = import_package()
suite = pytest.importorskip("langchain_tests.integration_tests.vectorstores")
module = importlib.import_module("matmuld.langchain")

pytestmark = pytest.mark.plain_build

EMBEDDING = suite.VectorStoreIntegrationTests.get_embeddings()
METADATA = [
    {"n": n, "half": n / 2, "odd": n % 2 == 1, "tags": [n], **({"shop": f"s'{n % 3}"} if n % 5 else {})}
    for n in range(200)
]


@pytest.fixture(scope="module")
def client(start_shared_daemon):
    with matmuld.connect(start_shared_daemon().socket) as client:
        yield client


@pytest.fixture
def vectorstore(client):
    yield module.MatmuldVectorStore(EMBEDDING, client)
    if "documents" in client.tables():
        client.drop_table("documents")


class TestLangChainsSuite(suite.VectorStoreIntegrationTests):
    @pytest.fixture
    def vectorstore(self, vectorstore):
        return vectorstore


@pytest.fixture(scope="module", params=[{}, {"n": int, "half": float, "odd": bool, "shop": str}], ids=len)
def filled(client, request):
    options = {"client": client, "name": f"filled-{len(request.param)}", "attributes": request.param}
    return module.MatmuldVectorStore.from_texts([f"é{n}" for n in range(200)], EMBEDDING, METADATA, **options)


@pytest.mark.parametrize(
    ("given", "meaning"),
    [
        ({"n": 150}, lambda m: m["n"] == 150),
        ({"shop": "s'1", "odd": True}, lambda m: m.get("shop") == "s'1" and m["odd"]),
        ({"shop": None}, lambda m: "shop" not in m),
        ({"shop": {"$ne": "s'1"}}, lambda m: m.get("shop") != "s'1"),
        ({"shop": {"$gt": "s'1"}}, lambda m: m.get("shop") == "s'2"),
        ({"shop": {"$nin": ["s'0", "s'1"]}}, lambda m: m.get("shop", "s'2") == "s'2"),
        ({"n": [3, 4, 900]}, lambda m: m["n"] in (3, 4)),
        ({"n": (3, 4)}, lambda m: m["n"] in (3, 4)),
        ({"n": {"$in": []}}, lambda m: False),
        ({"n": {}}, lambda m: False),
        ({"n": "3"}, lambda m: False),
        ({"half": {"$gte": 7, "$lt": 9.5}}, lambda m: 14 <= m["n"] < 19),
        ({"n": {"$lte": 2.5}}, lambda m: m["n"] < 3),
        ({"$or": [{"n": 1}, {"half": 4.0, "odd": False}]}, lambda m: m["n"] in (1, 8)),
        ({"$or": [{"n": 1}, {"tags": {"$eq": [9]}}], "odd": True}, lambda m: m["n"] in (1, 9)),
        ({"$and": [{"n": {"$gt": 190}}, {"$not": {"odd": True}}]}, lambda m: m["n"] in (192, 194, 196, 198)),
        (lambda document: document.page_content.endswith("77"), lambda m: m["n"] % 100 == 77),
    ],
)
def test_a_filter_gives_the_best_that_pass(filled, given, meaning):
    ranked = filled.similarity_search_with_score("q", 200)
    assert len(ranked) == 200
    wanted = [pair for pair in ranked if meaning(pair[0].metadata)][:6]
    assert filled.similarity_search_with_score("q", 6, filter=given) == wanted


def test_the_daemon_applies_a_filter_on_attributes(filled, client):
    before = client.stats()["rows"]
    assert filled.similarity_search("q", 1, filter={"$or": [{"n": -1}, {"shop": ["t"]}]}) == []
    assert (client.stats()["rows"] - before == 1) == bool(filled._table.attributes)


def test_scores_are_cosines_and_retrievers_work(filled):
    (first, one), (second, score) = filled.similarity_search_with_relevance_scores("é7", 2)
    a, b = (np.array(EMBEDDING.embed_query(document.page_content)) for document in (first, second))
    assert (first.metadata, one) == (METADATA[7], pytest.approx(1))
    assert score == pytest.approx(a @ b / np.linalg.norm(a) / np.linalg.norm(b))
    pairs = asyncio.run(filled.asimilarity_search_with_relevance_scores("é7", 2, filter={"n": {"$ne": 7}}))
    assert pairs[0] == (second, score)
    retriever = filled.as_retriever(search_type="mmr", search_kwargs={"k": 2, "lambda_mult": 0.1})
    diverse = retriever.invoke("é7")
    assert diverse[0] == first and diverse[1] != second


def test_texts_may_come_from_a_generator_and_hold_half_a_character(vectorstore):
    texts = ["plain", "as from a PDF: \ud83d"]
    vectorstore._embedding = importlib.import_module("langchain_core.embeddings").FakeEmbeddings(size=4)
    for ids in vectorstore.add_texts(iter(texts)), asyncio.run(vectorstore.aadd_texts(iter(texts))):
        assert [document.page_content for document in vectorstore.get_by_ids(ids)] == texts


def test_mistakes_are_named_and_lose_nothing(vectorstore, client, monkeypatch):
    client.create_table("other", dim=EMBEDDING.size).upsert([1], [np.ones(EMBEDDING.size)], payloads=["text"])
    vectorstore.add_texts(["first", "kept"], [{}, {"n": np.int64(3)}], ids=["a", "a"])
    assert module._row_id("a") == 0x17A1332D9CCF7C20  # which stored tables rely on
    monkeypatch.setattr(module, "_row_id", lambda _: 0x17A1332D9CCF7C20)
    for call, words in [
        (lambda: vectorstore.add_texts(["other"], ids=["b"]), "same hash"),
        (lambda: vectorstore.add_texts(["other"], [{"when": object()}], ids=["a"]), "must be JSON"),
        (lambda: vectorstore.similarity_search("q", filter={"n": {"$like": 1}}), "operators are"),
        (lambda: vectorstore.similarity_search("q", where="n > 1"), "where"),
        (lambda: vectorstore.add_texts(["one", "two"], ids=["a"]), "an id for each of 2"),
        (lambda: vectorstore.add_texts(["one", "two"], [{}]), "metadata for each of 2"),
        (lambda: vectorstore.add_texts("one"), "list of texts"),
        (lambda: module.MatmuldVectorStore(EMBEDDING, client, "other").similarity_search("q"), "not a doc"),
        (lambda: vectorstore.delete(), "list of ids"),
        (lambda: vectorstore.delete("a"), "list of ids"),
    ]:
        with pytest.raises((ValueError, TypeError), match=words):
            call()
    assert [(d.page_content, d.metadata) for d in vectorstore.get_by_ids(["a"])] == [("kept", {"n": 3})]


@pytest.mark.parametrize("change", [{"metric": "l2"}, {"attributes": {"year": int}}], ids=str)
def test_a_store_whose_table_got_another_definition_says_so(vectorstore, client, change):
    vectorstore.add_texts(["old"])
    client.drop_table("documents")
    module.MatmuldVectorStore(EMBEDDING, client, **change).add_texts(["new"])
    for call in (
        lambda: vectorstore.similarity_search_with_relevance_scores("new"),
        lambda: asyncio.run(vectorstore.asimilarity_search_with_relevance_scores("new")),
        lambda: vectorstore.add_texts(["which no filter on the year would find"], [{"year": 2024}]),
    ):
        with pytest.raises(matmuld.Error, match="another definition; open it again"):
            call()


def test_the_manuals_example_and_its_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(doc_block("integrations.md", "python", "MatmuldVectorStore"), names)
    assert capsys.readouterr().out == "b\n"
    with matmuld.start("tables") as client:
        again = module.MatmuldVectorStore(names["store"].embeddings, client)
        again.add_texts(["comets"], [{"by": "kim"}], ids=["b"])
        assert again.similarity_search("comets", filter={"year": {"$gt": 0}})[0].id == "a"
        with pytest.raises(matmuld.Error, match="another definition"):
            module.MatmuldVectorStore(EMBEDDING, client, metric="l2").similarity_search("q")
