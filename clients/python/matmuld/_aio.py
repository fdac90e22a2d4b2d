"""The asyncio client. Concurrent products share one connection, and the daemon batches them."""

from __future__ import annotations

import asyncio
import os
from collections import deque
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

from matmuld import _pool
from matmuld._arrays import F64, Array, dtype_code, like, to_rows
from matmuld._client import Client, connect
from matmuld._errors import Error, error_for
from matmuld._pool import Backoff, PooledConnection, Settings, Transport, needs_new_connection
from matmuld._product import (
    TRIES_MAX,
    Layout,
    Matrix,
    Reduction,
    TopK,
    checked_top_k,
    had_another_n,
    make_options,
    may_be_stale,
    top_k_result,
)
from matmuld._put import WeightsLayout
from matmuld._table import Metric, Rows, Search, SearchResult, Table, TableDefinition
from matmuld._table_values import filter_json
from matmuld._wide import WideProduct
from matmuld._writes import ThreadedWrites

if TYPE_CHECKING:
    from matmuld._native import Options, Outcome

_DEPTH = 256  # libmatmuld's default

# Submitting waits only while the daemon sets up shared memory. That goes on after the wait is cut short.
_BLOCK_US = 100
_SET_UP_PAUSE_S = 0.001


class _Pipeline:
    """One connection's outstanding products, oldest first, each holding its arrays until it is collected."""

    def __init__(self, pooled: PooledConnection) -> None:
        self.pooled = pooled
        self.end: Error | None = None
        self._loop = asyncio.get_running_loop()
        self._room = asyncio.Semaphore(_DEPTH)
        self._waiting: deque[tuple[asyncio.Future[Outcome], Array, Array]] = deque()
        self._fd = pooled.connection.poll_fd()
        pooled.connection.set_timeout(_BLOCK_US)
        self._watching = False
        self._will_collect = False
        self._trimming: asyncio.TimerHandle | None = None
        self._pid = os.getpid()

    def is_usable(self) -> bool:
        return self.end is None and self._loop is asyncio.get_running_loop() and self._pid == os.getpid()

    async def multiply(
        self, rows: Array, code: int, layout: Layout, options: Options
    ) -> tuple[Array, Outcome]:
        await self._room.acquire()
        try:
            result = layout.new_result(self.pooled.connection, shared=False)
            while not self._submit(rows, result, code, layout, options):
                await asyncio.sleep(_SET_UP_PAUSE_S)
        except BaseException:
            self._room.release()
            raise
        future: asyncio.Future[Outcome] = self._loop.create_future()
        self._waiting.append((future, rows, result))
        outcome = await future
        layout.check_outcome(outcome)
        return result, outcome

    def _submit(self, rows: Array, result: Array, code: int, layout: Layout, options: Options) -> bool:
        if self.end is not None:
            raise self._own_end()
        try:
            self.pooled.connection.submit(
                rows, result, layout.m, rows.shape[-1], code, layout.out_code, options
            )
        except Error as error:
            if error.code != "pending":
                raise
            return False
        finally:
            self._collect_soon()
        return True

    def _collect_soon(self) -> None:
        """Any call on the connection may read an answer, or use up the wakeup that was asked for."""
        if not self._will_collect:
            self._will_collect = True
            self._loop.call_soon(self._collect)

    def _own_end(self) -> Error:
        """A copy for each task, since an exception carries its traceback."""
        assert self.end is not None
        return error_for(self.end.code, str(self.end), self.end.retry)

    def _finish_oldest(self, answer: Outcome | Error) -> None:
        future = self._waiting.popleft()[0]
        self._room.release()
        if future.done() or self._loop.is_closed():
            return
        if isinstance(answer, Error):
            future.set_exception(answer)
        else:
            future.set_result(answer)

    def _collect(self) -> None:
        self._will_collect = False
        while self._waiting:
            try:
                outcome = self.pooled.connection.collect()
            except Error as error:
                self._finish_oldest(error)
                continue
            if outcome is None:
                break
            self._finish_oldest(outcome)
        self._watch(bool(self._waiting))
        if not self._waiting and self.pooled.has_much_memory():
            if self._trimming is not None:
                self._trimming.cancel()
            self._trimming = self._loop.call_later(_pool.IDLE_S, self._trim)

    def _trim(self) -> None:
        if not self._waiting:
            self.pooled.trim()

    def _watch(self, wanted: bool) -> None:
        if wanted and not self._watching:
            self._loop.add_reader(self._fd, self._collect)
        elif self._watching and not wanted:
            self._loop.remove_reader(self._fd)
        self._watching = wanted

    def close(self, reason: Error) -> None:
        if self.end is not None:
            return
        self.end = reason
        if self._pid == os.getpid():  # a child shares its parent's epoll set
            self._watch(False)
            while self._waiting:
                self._finish_oldest(self._own_end())
        self.pooled.close()


class AsyncClient:
    """Made by `connect_async`, for one event loop at a time. Its calls are `Client`'s, for host memory."""

    def __init__(self, client: Client) -> None:
        self._client = client  # for calls that may take long, which run in a thread
        self._settings: Settings = client._pool.settings
        self._pipeline: _Pipeline | None = None
        self._matrices: dict[str | None, Matrix] = {}
        self._lookups: dict[str | None, asyncio.Task[Matrix]] = {}
        self._writes = ThreadedWrites()

    async def gemm(
        self,
        a: Any,
        matrix: str | None = None,
        *,
        out_dtype: Any = None,
        version: str | None = None,
        label: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        options = make_options(matrix, 0, None, version, label, self._timeout(timeout))
        return like((await self._multiply(a, out_dtype, options))[0], a)

    async def top_k(
        self,
        a: Any,
        k: int,
        matrix: str | None = None,
        *,
        version: str | None = None,
        label: str | None = None,
        timeout: float | None = None,
    ) -> TopK[Any]:
        options = make_options(matrix, checked_top_k(k), None, version, label, self._timeout(timeout))
        return top_k_result(*await self._multiply(a, None, options), a)

    async def reduce(
        self,
        a: Any,
        how: Reduction,
        matrix: str | None = None,
        *,
        version: str | None = None,
        label: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        options = make_options(matrix, 0, how or "", version, label, self._timeout(timeout))
        return like((await self._multiply(a, None, options))[0], a)

    async def put(
        self,
        matrix: str,
        weights: Any,
        *,
        vectors: Mapping[str, Any] | None = None,
        layout: WeightsLayout | None = None,
        label: str | None = None,
        durable: bool = True,
    ) -> str:
        """A cancelled put may still take effect, but before this client's next write."""
        return await self._writes.run(
            self._client.put, matrix, weights, vectors=vectors, layout=layout, label=label, durable=durable
        )

    async def revert(self, matrix: str) -> str:
        return await self._writes.run(self._client.revert, matrix)

    async def describe(self, matrix: str | None = None) -> Matrix:
        self._matrices[matrix] = description = await asyncio.to_thread(self._client.describe, matrix)
        return description

    async def create_table(
        self,
        name: str,
        *,
        dim: int,
        metric: Metric = "dot",
        dtype: Any = "f32",
        attributes: Mapping[str, Any] | None = None,
        exist_ok: bool = False,
    ) -> AsyncTable:
        table = await self._writes.run(
            self._client.create_table,
            name,
            dim=dim,
            metric=metric,
            dtype=dtype,
            attributes=attributes,
            exist_ok=exist_ok,
        )
        return AsyncTable(self, table)

    async def table(self, name: str) -> AsyncTable:
        return AsyncTable(self, await asyncio.to_thread(self._client.table, name))

    async def tables(self) -> list[str]:
        return await asyncio.to_thread(self._client.tables)

    async def drop_table(self, name: str) -> None:
        await self._writes.run(self._client.drop_table, name)

    async def reload(self) -> dict[str, Any]:
        return await asyncio.to_thread(self._client.reload)

    async def info(self) -> dict[str, Any]:
        return await asyncio.to_thread(self._client.info)

    async def stats(self) -> dict[str, Any]:
        return await asyncio.to_thread(self._client.stats)

    async def health(self) -> str:
        return await asyncio.to_thread(self._client.health)

    async def close(self) -> None:
        """Products in progress raise Error."""
        self._client.close()
        if self._pipeline is not None:
            self._pipeline.close(Error("the client is closed"))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _timeout(self, timeout: float | None) -> float | None:
        return self._settings.timeout if timeout is None else timeout

    async def _look_up(self, name: str | None) -> Matrix:
        """`describe`, asked once for all the tasks that need it at the same time."""
        task = self._lookups.get(name)
        if task is None or task.done() or task.get_loop() is not asyncio.get_running_loop():
            self._lookups = {key: other for key, other in self._lookups.items() if not other.done()}
            task = self._lookups[name] = asyncio.create_task(self.describe(name))
        return await asyncio.shield(task)

    def _usable_pipeline(self) -> _Pipeline:
        if self._pipeline is None or not self._pipeline.is_usable():
            if self._pipeline is not None:
                self._pipeline.close(Error("the client moved to another event loop"))
            self._pipeline = _Pipeline(self._client._pool.take())
        return self._pipeline

    async def _multiply(self, a: Any, out_dtype: Any, options: Options) -> tuple[Any, Outcome]:
        rows, code = to_rows(a)
        out_code = 0 if out_dtype is None else dtype_code(out_dtype)
        multiply = self._multiply_wide if F64 in (code, out_code) else self._send
        if not options[5]:
            return await multiply(rows, code, out_code, options)
        try:
            async with asyncio.timeout(options[5] / 1e6):
                return await multiply(rows, code, out_code, options)
        except TimeoutError:
            raise error_for("timeout", "the daemon did not answer within the timeout", retry=True) from None

    async def _multiply_wide(
        self, rows: Array, code: int, out_code: int, options: Options
    ) -> tuple[Any, Outcome]:
        product = WideProduct(rows, code, out_code, options)
        if product.is_scaled:
            product.adapt(await self.info())
        while True:
            result, outcome = await self._send(product.rows, product.code, product.out_code, options)
            if not (product.is_scaled and product.adapt(await self.info())):  # after a reload
                return product.finish(result), outcome

    async def _send(self, rows: Array, code: int, out_code: int, options: Options) -> tuple[Any, Outcome]:
        """Tries again if the daemon goes away, or the matrix has changed its form."""
        name = options[0]
        matrix = self._matrices.get(name) or await self._look_up(name)
        backoff = None
        tries = 0
        while True:
            pipeline = None
            try:
                layout = Layout(matrix, rows.shape, code, out_code, options)
                pipeline = self._usable_pipeline()
                return await pipeline.multiply(rows, code, layout, options)
            except Error as error:
                if needs_new_connection(error):
                    if pipeline is not None:
                        pipeline.close(error)
                    backoff = backoff or Backoff(self._settings, 0)
                    await asyncio.sleep(backoff.next_pause(error))
                    continue
                tries += 1
                if not may_be_stale(error) or tries == TRIES_MAX:
                    raise
                if (
                    name in self._lookups and not self._lookups[name].done()
                ):  # its answer may be older than the failure
                    await self._look_up(name)
                if matrix == (matrix := await self._look_up(name)) and not had_another_n(error, options):
                    raise

    async def _search(self, search: Search) -> Array:
        """Tries again if the daemon goes away."""
        backoff = None
        while True:
            pipeline = None
            try:
                pipeline = self._usable_pipeline()
                return (await pipeline.multiply(search.rows, search.code, search, search.options))[0]
            except Error as error:
                if not needs_new_connection(error):
                    raise
                if pipeline is not None:
                    pipeline.close(error)
                backoff = backoff or Backoff(self._settings, 0)
                await asyncio.sleep(backoff.next_pause(error))


class AsyncTable(TableDefinition):
    """Its calls are `Table`'s, with `count` for `len`. A write that is cancelled may still take effect."""

    def __init__(self, client: AsyncClient, table: Table) -> None:
        super().__init__(table._entry)
        self._client, self._table = client, table

    async def search(
        self,
        queries: Any,
        k: int,
        *,
        where: str | None = None,
        params: Mapping[str, Any] | None = None,
        only: Any = None,
        exclude: Any = None,
        threshold: float | None = None,
        timeout: float | None = None,
    ) -> SearchResult:
        timeout = self._client._timeout(timeout)
        fields = filter_json(where, params, only, exclude, threshold)
        try:
            async with asyncio.timeout(timeout):
                try:
                    search = Search(self, queries, k, fields, timeout)
                except BlockingIOError:
                    search = await asyncio.to_thread(Search, self._table, queries, k, fields, timeout)
                return search.finish(await self._client._search(search))
        except TimeoutError:
            raise error_for("timeout", "the daemon did not answer within the timeout", retry=True) from None

    async def upsert(
        self, ids: Any, vectors: Any, *, attributes: Mapping[str, Any] | None = None, payloads: Any = None
    ) -> None:
        await self._client._writes.run(
            self._table.upsert, ids, vectors, attributes=attributes, payloads=payloads
        )

    async def delete(self, ids: Any) -> int:
        return await self._client._writes.run(self._table.delete, ids)

    async def get(self, ids: Any) -> Rows:
        return await asyncio.to_thread(self._table.get, ids)

    async def ids(self) -> Array:
        return await asyncio.to_thread(self._table.ids)

    async def count(self) -> int:
        return await asyncio.to_thread(len, self._table)

    def _check_definition(self) -> None:
        raise BlockingIOError  # asking the daemon would hold up the event loop


async def connect_async(
    socket: str | os.PathLike[str] | None = None,
    *,
    timeout: float | None = None,
    reconnect: float = 10.0,
    transport: Transport = "auto",
) -> AsyncClient:
    """As `connect`. Waits never spin."""
    client = await asyncio.to_thread(
        connect, socket, timeout=timeout, reconnect=reconnect, transport=transport, spin_us=0
    )
    return AsyncClient(client)
