"""A LangChain vector store over a table. It needs `pip install matmuld[langchain]`.

A document is a row whose id is a hash of the document's, and whose payload is JSON: id, text and metadata.
"""

import asyncio
import hashlib
import json
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, TypeAlias

import numpy as np
from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings
from langchain_core.vectorstores import VectorStore
from langchain_core.vectorstores.utils import maximal_marginal_relevance

from matmuld._arrays import Array
from matmuld._client import Client
from matmuld._filter import make_test, make_where
from matmuld._table import Table
from matmuld._writes import ThreadedWrites

Filter: TypeAlias = Mapping[str, Any] | Callable[[Document], bool] | None

_PAGE_MAX = 16_384
_READ_MAX = 250_000  # documents, for one search; their ids fit the daemon's longest line


def _row_id(document_id: str) -> int:
    """Part of the stored format."""
    return int.from_bytes(hashlib.blake2b(document_id.encode(), digest_size=8).digest(), "little") >> 1


def _row_ids(document_ids: Iterable[str]) -> Array:
    if isinstance(document_ids, str):
        raise TypeError(f"wanted a list of ids, got the one text {document_ids!r}")
    return np.array([_row_id(str(document_id)) for document_id in document_ids], np.int64)


def _document(payload: bytes) -> Document:
    try:
        stored = json.loads(payload)
        return Document(stored["text"], id=stored["id"], metadata=stored["metadata"])
    except (ValueError, LookupError, TypeError):
        raise ValueError(
            f"the table holds {payload[:60]!r}, which is not a document; give the store a table of its own"
        ) from None


def _documents(texts: Iterable[str], metadatas: list[dict[str, Any]] | None) -> list[Document]:
    """The base class's way drops the texts of a generator, and those beyond a short list of ids."""
    if isinstance(texts, str):
        raise TypeError("wanted a list of texts, got one text")
    texts = list(texts)
    if metadatas and len(metadatas) != len(texts):
        raise ValueError(f"wanted metadata for each of {len(texts)} texts, got {len(metadatas)}")
    return [Document(text, metadata=metadatas[i] if metadatas else {}) for i, text in enumerate(texts)]


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray) and value.dtype.kind in "biufU":
        return value.tolist()
    raise TypeError(f"metadata must be JSON, got a {type(value).__name__}; convert it to text or a number")


class MatmuldVectorStore(VectorStore):
    """Exact search of the documents in the table `name`, which the first addition creates.

    `metric`, `dtype` and `attributes` default to the table's, and for a new one to cosine, f32 and none.
    A filter works on any metadata. The daemon applies it to the keys in `attributes`, such as {"year": int},
    during the search; for other keys this process reads the best documents in turn until enough pass.
    """

    def __init__(
        self,
        embedding: Embeddings,
        client: Client,
        name: str = "documents",
        *,
        metric: str | None = None,
        dtype: str | None = None,
        attributes: Mapping[str, type] | None = None,
    ) -> None:
        self._embedding, self._client, self._name = embedding, client, name
        given = {"metric": metric, "dtype": dtype, "attributes": attributes}
        self._given: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
        self._table: Table | None = None
        self._writes = ThreadedWrites()

    @property
    def embeddings(self) -> Embeddings:
        return self._embedding

    @classmethod
    def from_texts(
        cls,
        texts: list[str],
        embedding: Embeddings,
        metadatas: list[dict[str, Any]] | None = None,
        *,
        ids: list[str] | None = None,
        **options: Any,
    ) -> Self:
        store = cls(embedding, **options)
        store.add_texts(texts, metadatas, ids=ids)
        return store

    def _open(self, **defaults: Any) -> Table:
        self._table = self._client.create_table(self._name, exist_ok=True, **{**defaults, **self._given})
        return self._table

    def _existing(self) -> Table | None:
        """A table that differs from what the caller gave is an error."""
        if self._table is None and self._name in self._client.tables():
            found = self._client.table(self._name)
            if not self._given:
                self._table = found
            else:
                self._open(dim=found.dim, metric=found.metric, dtype=found.dtype, attributes=found.attributes)
        return self._table

    def _add(self, documents: list[Document], vectors: Any, ids: Sequence[str | None] | None) -> list[str]:
        if ids is not None and len(ids) != len(documents):
            raise ValueError(f"wanted an id for each of {len(documents)} documents, got {len(ids)}")
        if len(vectors) != len(documents):
            raise ValueError(f"the embedding gave {len(vectors)} vectors for {len(documents)} documents")
        given = [document.id for document in documents] if ids is None else ids
        names = [str(uuid.uuid4() if name is None else name) for name in given]
        if not names:
            return []
        last = {name: index for index, name in enumerate(names)}
        kept = [documents[index] for index in last.values()]
        rows = np.asarray(vectors)[list(last.values())]
        table, row_ids = self._existing() or self._open(dim=rows.shape[1], metric="cosine"), _row_ids(last)
        table._check_definition()
        for name, payload in zip(last, table.get(row_ids).payloads, strict=True):
            if payload is not None and (other := _document(payload).id) != name:
                raise ValueError(f"the ids {name!r} and {other!r} have the same hash; choose another")
        payloads = [
            json.dumps(
                {"id": name, "text": document.page_content, "metadata": document.metadata},
                default=_plain,
                ensure_ascii=False,
            ).encode(errors="backslashreplace")  # which is JSON's escape for a lone surrogate
            for name, document in zip(last, kept, strict=True)
        ]
        attributes = {key: [document.metadata.get(key) for document in kept] for key in table.attributes}
        table.upsert(row_ids, rows, attributes=attributes, payloads=payloads)
        return names

    def add_texts(
        self, texts: Iterable[str], metadatas: list[dict[str, Any]] | None = None, **options: Any
    ) -> list[str]:
        return self.add_documents(_documents(texts, metadatas), **options)

    async def aadd_texts(
        self, texts: Iterable[str], metadatas: list[dict[str, Any]] | None = None, **options: Any
    ) -> list[str]:
        return await self.aadd_documents(_documents(texts, metadatas), **options)

    def add_documents(
        self, documents: list[Document], ids: Sequence[str | None] | None = None, **_: Any
    ) -> list[str]:
        """Adds all of them or none. A document replaces any other with its id."""
        texts = [document.page_content for document in documents]
        return self._add(documents, self._embedding.embed_documents(texts) if texts else [], ids)

    async def aadd_documents(
        self, documents: list[Document], ids: Sequence[str | None] | None = None, **_: Any
    ) -> list[str]:
        texts = [document.page_content for document in documents]
        vectors = await self._embedding.aembed_documents(texts) if texts else []
        return await self._writes.run(self._add, documents, vectors, ids)

    def delete(self, ids: list[str] | None = None, **options: Any) -> bool:
        if ids is None or options:
            raise ValueError("delete takes a list of ids; to start anew, drop the table and make a new store")
        if (table := self._existing()) is not None:
            table.delete(np.unique(_row_ids(ids)))
        return True

    async def adelete(self, ids: list[str] | None = None, **options: Any) -> bool:
        return await self._writes.run(self.delete, ids, **options)

    def get_by_ids(self, ids: Sequence[str], /) -> list[Document]:
        table = self._existing()
        payloads = [] if table is None else table.get(_row_ids(ids)).payloads
        return [_document(payload) for payload in payloads if payload is not None]

    def _search(self, vector: Any, k: int, filter: Filter) -> list[tuple[Document, float, Array]]:
        """The best `k` that pass, each with its score and its vector."""
        test = None if filter is None or callable(filter) else make_test(filter)
        if (table := self._existing()) is None:
            return []
        params: dict[str, Any] = {}
        where = make_where(filter, table.attributes, params) if isinstance(filter, Mapping) else ""
        best: list[tuple[Document, float, Array]] = []
        seen, page = np.empty(0, np.int64), min(k, _PAGE_MAX)
        while len(best) < k:
            if len(seen) > _READ_MAX:
                raise ValueError(
                    f"only {len(best)} of the best {len(seen)} documents pass the filter; "
                    "make a store that has its keys in `attributes`"
                )
            scores, ids = table.search(
                vector, page, where=where or None, params=params or None, exclude=seen if len(seen) else None
            )
            rows = table.get(ids[ids >= 0])
            for score, stored, payload in zip(scores, rows.vectors, rows.payloads, strict=False):
                if payload is None:  # deleted since the search
                    continue
                document = _document(payload)
                if filter(document) if callable(filter) else test is None or test(document.metadata):
                    best.append((document, float(score), stored))
            if ids[-1] < 0:
                break
            seen, page = np.concatenate([seen, ids]), min(8 * page, _PAGE_MAX)
        return best[:k]

    def similarity_search_with_score_by_vector(
        self, embedding: list[float], k: int = 4, filter: Filter = None
    ) -> list[tuple[Document, float]]:
        """A score is the table's: the cosine, the dot product, or for "l2" the squared distance."""
        return [(document, score) for document, score, _ in self._search(embedding, k, filter)]

    def similarity_search_with_score(
        self, query: str, k: int = 4, filter: Filter = None
    ) -> list[tuple[Document, float]]:
        return self.similarity_search_with_score_by_vector(self._embedding.embed_query(query), k, filter)

    async def asimilarity_search_with_score(
        self, query: str, k: int = 4, filter: Filter = None
    ) -> list[tuple[Document, float]]:
        vector = await self._embedding.aembed_query(query)
        return await asyncio.to_thread(self.similarity_search_with_score_by_vector, vector, k, filter)

    def similarity_search_by_vector(
        self, embedding: list[float], k: int = 4, **options: Any
    ) -> list[Document]:
        return [
            document for document, _ in self.similarity_search_with_score_by_vector(embedding, k, **options)
        ]

    def similarity_search(self, query: str, k: int = 4, **options: Any) -> list[Document]:
        return [document for document, _ in self.similarity_search_with_score(query, k, **options)]

    async def asimilarity_search(self, query: str, k: int = 4, **options: Any) -> list[Document]:
        return [document for document, _ in await self.asimilarity_search_with_score(query, k, **options)]

    def max_marginal_relevance_search_by_vector(
        self, embedding: list[float], k: int = 4, fetch_k: int = 20, lambda_mult: float = 0.5, **options: Any
    ) -> list[Document]:
        best = self._search(embedding, max(k, fetch_k), **{"filter": None, **options})
        vectors = [vector.astype(np.float32) for _, _, vector in best]
        return [
            best[i][0] for i in maximal_marginal_relevance(np.asarray(embedding), vectors, lambda_mult, k)
        ]

    def max_marginal_relevance_search(
        self, query: str, k: int = 4, fetch_k: int = 20, lambda_mult: float = 0.5, **options: Any
    ) -> list[Document]:
        vector = self._embedding.embed_query(query)
        return self.max_marginal_relevance_search_by_vector(vector, k, fetch_k, lambda_mult, **options)

    async def _asimilarity_search_with_relevance_scores(
        self, query: str, k: int = 4, **options: Any
    ) -> list[tuple[Document, float]]:
        """The base class's way would ask the daemon from the event loop."""
        relevance = await asyncio.to_thread(self._select_relevance_score_fn)
        pairs = await self.asimilarity_search_with_score(query, k, **options)
        return [(document, relevance(score)) for document, score in pairs]

    def _select_relevance_score_fn(self) -> Callable[[float], float]:
        """The cosine of unit vectors, whichever the metric, with what is negative as 0."""
        if (table := self._existing()) is not None:
            table._check_definition()
        is_distance = table is not None and table.metric == "l2"
        return lambda score: min(1.0, max(0.0, 1 - score / 2 if is_distance else score))
