"""The blocking client."""

from __future__ import annotations

import json
import math
import operator
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypeVar

import numpy as np

from matmuld._arrays import (
    F64,
    Array,
    array_over,
    dtype_code,
    is_tensor,
    like,
    numpy_dtype,
    to_rows,
    writable_view,
)
from matmuld._errors import ConnectionLostError, Error, error_for
from matmuld._pool import SPIN_US, Backoff, Pool, PooledConnection, Settings, Transport, needs_new_connection
from matmuld._product import (
    TRIES_MAX,
    Layout,
    Matrix,
    Reduction,
    TopK,
    check_out,
    checked_top_k,
    had_another_n,
    make_options,
    may_be_stale,
    top_k_result,
    version_text,
)
from matmuld._put import WeightsLayout, pack_vectors, pack_weights
from matmuld._table import Metric, Table, ask, definition_json
from matmuld._wide import WideProduct, entry_of

if TYPE_CHECKING:
    from matmuld._native import Options, Outcome

ResultT = TypeVar("ResultT")
_Attempt: TypeAlias = Callable[
    [PooledConnection, Matrix, Any, int, Any, int, "Options"], tuple[Any, "Outcome"]
]


class Client:
    """Made by `connect`. Any thread may use it, and so may a forked child or a process that unpickles it.

    Each product takes a NumPy array, a PyTorch tensor or lists, of shape (..., K), and returns a tensor for a
    tensor and else an array. `matrix` defaults to the daemon's default. With `version` or `label`, the call
    raises VersionError unless the matrix has that one. `timeout` is in seconds.
    """

    def __init__(self, settings: Settings) -> None:
        self._pool = Pool(settings)
        self._timeout, self._timeout_us = settings.timeout, settings.timeout_us
        self._shares_results = settings.transport != "payload"

    @property
    def socket(self) -> str | None:
        """What another process passes to `connect` to reach the same daemon."""
        return self._pool.settings.socket

    def gemm(
        self,
        a: Any,
        matrix: str | None = None,
        *,
        out: Any = None,
        out_dtype: Any = None,
        version: str | None = None,
        label: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        """`a @ B.T` after the matrix's epilogue, of shape (..., N) and by default of `a`'s dtype."""
        options = make_options(matrix, 0, None, version, label, self._timeout if timeout is None else timeout)
        result, _ = self._multiply(a, out, out_dtype, options)
        return like(result, a) if out is None and type(result) is np.ndarray else result

    def top_k(
        self,
        a: Any,
        k: int,
        matrix: str | None = None,
        *,
        version: str | None = None,
        label: str | None = None,
        timeout: float | None = None,
    ) -> TopK[Any]:
        """The `k` largest values in each row of the product, and their columns."""
        timeout = self._timeout if timeout is None else timeout
        options = make_options(matrix, checked_top_k(k), None, version, label, timeout)
        return top_k_result(*self._multiply(a, None, None, options), a)

    def reduce(
        self,
        a: Any,
        how: Reduction,
        matrix: str | None = None,
        *,
        version: str | None = None,
        label: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        """One value for each row of the product, so of shape (...)."""
        timeout = self._timeout if timeout is None else timeout
        result, _ = self._multiply(a, None, None, make_options(matrix, 0, how or "", version, label, timeout))
        return like(result, a) if type(result) is np.ndarray else result

    def empty(self, shape: int | Sequence[int], dtype: Any = None, *, matrix: str | None = None) -> Array:
        """An array that the daemon reads and writes in place, by default of the matrix's dtype."""
        sizes = tuple(map(operator.index, shape)) if isinstance(shape, Sequence) else (operator.index(shape),)
        if min(sizes, default=0) < 0:
            raise ValueError(f"a shape has no negative dimensions, got {sizes}")
        code = dtype_code(self.describe(matrix).dtype if dtype is None else dtype)
        if code == F64:
            raise error_for("dtype_mismatch", "the daemon cannot use float64 in place; use float32")
        element = numpy_dtype(code)
        nbytes = max(1, math.prod(sizes) * element.itemsize)
        return array_over(self._call(lambda pooled: pooled.allocate(nbytes)), sizes, element)

    def put(
        self,
        matrix: str,
        weights: Any,
        *,
        vectors: Mapping[str, Any] | None = None,
        layout: WeightsLayout | None = None,
        label: str | None = None,
        durable: bool = True,
    ) -> str:
        """Replaces a writable matrix in one step, and gives its version once it is on disk.

        `weights` has shape (N, K), or (K, N) with `layout="kn"`. `vectors` holds every vector that the matrix
        has. `durable=False` leaves the disk alone, so that a restart loses this put.
        """
        values, n, k, code, layout_code = pack_weights(
            weights, layout, lambda: bool(entry_of(self.info(), matrix).get("normalize"))
        )
        arguments = matrix, values, n, k, code, label, layout_code, pack_vectors(vectors or {}, n), durable
        return version_text(self._change(lambda pooled: pooled.connection.put(*arguments)))

    def revert(self, matrix: str) -> str:
        """Discards the matrix's put and serves its configured weights again. Gives their version."""
        return version_text(self._change(lambda pooled: pooled.connection.revert(matrix)))

    def describe(self, matrix: str | None = None) -> Matrix:
        """The matrix's present shape, dtype, version and label."""
        return self._call(lambda pooled: pooled.describe(matrix))

    def create_table(
        self,
        name: str,
        *,
        dim: int,
        metric: Metric = "dot",
        dtype: Any = "f32",
        attributes: Mapping[str, Any] | None = None,
        exist_ok: bool = False,
    ) -> Table:
        """`attributes` gives each name's type: int, float, str or bool. With `exist_ok`, a table that exists
        with the same definition is no error."""
        fields = definition_json(dim, metric, dtype, attributes, exist_ok)
        return Table(self, self._change(lambda pooled: ask(pooled, "create_table", name, fields))[0]["table"])

    def table(self, name: str) -> Table:
        """Raises UnknownMatrixError if there is no such table."""
        if not isinstance(name, str):
            raise TypeError(f"a table's name must be a str, got {name!r}")
        return Table(self, self._call(lambda pooled: ask(pooled, "tables", name))[0]["tables"][0])

    def tables(self) -> list[str]:
        """Their names, in order."""
        return [
            entry["name"] for entry in self._call(lambda pooled: ask(pooled, "tables", None))[0]["tables"]
        ]

    def drop_table(self, name: str) -> None:
        """Removes the table and its file."""
        self._change(lambda pooled: ask(pooled, "drop_table", name))

    def reload(self) -> dict[str, Any]:
        """Has the daemon reread its config, and returns once the new matrices serve."""
        return self._ask("reload")

    def info(self) -> dict[str, Any]:
        """The daemon's release, backend, limits and matrices."""
        return self._ask("info")

    def stats(self) -> dict[str, Any]:
        """The daemon's counters."""
        return self._ask("stats")

    def health(self) -> str:
        """One of "starting", "ready", "draining" and "failed"."""
        return str(self._ask("health")["status"])

    def close(self) -> None:
        """Calls in progress finish. Results and arrays from `empty` stay usable."""
        self._pool.closed = True
        self._pool.drop_idle()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, (self._pool.settings,)

    def _change(self, job: Callable[[PooledConnection], ResultT]) -> ResultT:
        """`_call` for a change. A try whose outcome is unknown is reported even if a later one is refused."""
        lost: list[Error] = []

        def noting_losses(pooled: PooledConnection) -> ResultT:
            try:
                return job(pooled)
            except ConnectionLostError as error:
                lost.append(error)
                raise
            except BaseException as error:
                if isinstance(error, TimeoutError) or not isinstance(error, Error):
                    pooled.close()  # or some later call would send the rest, and undo newer changes
                raise

        try:
            return self._call(noting_losses)
        except Error as error:
            if not lost or error is lost[-1]:
                raise
            raise error_for(error.code, f"{error}; before that, {lost[-1]}", error.retry) from lost[-1]

    def _ask(self, op: str, timeout_us: int = 0) -> dict[str, Any]:
        reply = json.loads(self._call(lambda pooled: pooled.connection.ask(op), None, timeout_us))
        return {key: value for key, value in reply.items() if key not in ("id", "ok")}

    def _call(
        self, job: Callable[[PooledConnection], ResultT], near: object = None, timeout_us: int = 0
    ) -> ResultT:
        """Runs `job` on a connection of its own, and again on a new one if the daemon goes away."""
        pool = self._pool
        timeout_us = timeout_us or self._timeout_us
        backoff = None
        while True:
            pooled = None
            try:
                pooled = pool.take(near)
                pooled.connection.set_timeout(timeout_us)
                return job(pooled)
            except Error as error:
                if not needs_new_connection(error):
                    if pooled is not None:
                        pooled.finish_refused_payload(error)
                    raise
                if pooled is not None:
                    pooled.close()
                    pool.drop_idle()
                backoff = backoff or Backoff(pool.settings, timeout_us)
                time.sleep(backoff.next_pause(error))
            finally:
                if pooled is not None and not pooled.closed:
                    pool.give_back(pooled)

    def _multiply(self, a: Any, out: Any, out_dtype: Any, options: Options) -> tuple[Any, Outcome]:
        """Gives `out`, a CUDA tensor, or a new array of a STORAGE dtype."""
        if out is not None and out_dtype is None:
            out_dtype = getattr(out, "dtype", None)
        out_code = 0 if out_dtype is None else dtype_code(out_dtype)
        if type(a) is not np.ndarray and is_tensor(a) and a.is_cuda:
            from matmuld._cuda import multiply_on_device

            code = dtype_code(a.dtype)
            if F64 not in (code, out_code):
                return self._send(multiply_on_device, a, code, out, out_code, options)
            a = a.cpu()
        rows, code = to_rows(a)
        if code != F64 and out_code != F64:
            return self._send(self._multiply_on_host, rows, code, out, out_code, options)
        result, outcome = self._multiply_wide(WideProduct(rows, code, out_code, options), options)
        return (result if out is None else _copy_to(out, result, out_code)), outcome

    def _multiply_wide(self, product: WideProduct, options: Options) -> tuple[Any, Outcome]:
        if product.is_scaled:
            product.adapt(self._ask("info", options[5]))
        while True:
            result, outcome = self._send(
                self._multiply_on_host, product.rows, product.code, None, product.out_code, options
            )
            if not (product.is_scaled and product.adapt(self._ask("info", options[5]))):  # after a reload
                return product.finish(result), outcome

    def _send(
        self, attempt: _Attempt, rows: Any, code: int, out: Any, out_code: int, options: Options
    ) -> tuple[Any, Outcome]:
        """Tries again if the matrix has changed its form."""

        def job(pooled: PooledConnection) -> tuple[Any, Outcome]:
            name = options[0]
            matrix = pooled.matrices.get(name) or pooled.describe(name)
            tries = 0
            while True:
                try:
                    return attempt(pooled, matrix, rows, code, out, out_code, options)
                except Error as error:
                    tries += 1
                    if not may_be_stale(error) or tries == TRIES_MAX:
                        raise
                    if matrix == (matrix := pooled.describe(name)) and not had_another_n(error, options):
                        raise

        return self._call(job, rows if out is None else out, options[5])

    def _multiply_on_host(
        self,
        pooled: PooledConnection,
        matrix: Matrix,
        rows: Array,
        code: int,
        out: Any,
        out_code: int,
        options: Options,
    ) -> tuple[Any, Outcome]:
        layout = Layout(matrix, rows.shape, code, out_code, options)
        target = None
        if out is not None:
            target, target_code = writable_view(out)
            check_out(target.shape, target_code, layout.shape, layout.out_code)
        if (
            target is not None
            and target.flags.c_contiguous
            and target.dtype.isnative
            and not np.may_share_memory(rows, target)
        ):
            result = target
        else:
            result = layout.new_result(pooled.connection, self._shares_results)
        outcome = pooled.connection.gemm(rows, result, layout.m, matrix.k, code, layout.out_code, options)
        layout.check_outcome(outcome)
        if target is None:
            return result, outcome
        if result is not target:
            target[...] = result
        return out, outcome


def _copy_to(out: Any, result: Array, code: int) -> Any:
    if is_tensor(out):
        check_out(tuple(out.shape), dtype_code(out.dtype), result.shape, code)
        out.detach().copy_(like(result, out))
    else:
        target, target_code = writable_view(out)
        check_out(target.shape, target_code, result.shape, code)
        target[...] = result
    return out


def connect(
    socket: str | os.PathLike[str] | None = None,
    *,
    timeout: float | None = None,
    reconnect: float = 10.0,
    transport: Transport = "auto",
    spin_us: int = SPIN_US,
) -> Client:
    """Connects to the daemon, or raises ConnectionLostError at once.

    `socket` defaults to $MATMULD_SOCKET, else the user's daemon, else the system's. `timeout` bounds every
    call, in seconds. A call that loses the daemon waits up to `reconnect` seconds for it, and is sent
    again. A wait spins for `spin_us` (0 never, -1 always) before it sleeps.
    """
    client = Client(
        Settings(os.path.abspath(socket) if socket else None, transport, timeout, reconnect, spin_us)
    )
    client._pool.give_back(client._pool.take())
    return client
