"""The client of matmuld, which keeps weight matrices on a GPU and computes `a @ B.T` for every process."""

from matmuld._aio import AsyncClient, AsyncTable, connect_async
from matmuld._client import Client, connect
from matmuld._errors import (
    ConnectionLostError,
    DeviceError,
    DtypeError,
    Error,
    RequestTimeoutError,
    ShapeError,
    StartError,
    UnknownMatrixError,
    VersionError,
)
from matmuld._native import release as __version__
from matmuld._product import Matrix, TopK
from matmuld._serve import serve, start
from matmuld._table import Rows, SearchResult, Table

__all__ = [
    "AsyncClient",
    "AsyncTable",
    "Client",
    "ConnectionLostError",
    "DeviceError",
    "DtypeError",
    "Error",
    "Matrix",
    "RequestTimeoutError",
    "Rows",
    "SearchResult",
    "ShapeError",
    "StartError",
    "Table",
    "TopK",
    "UnknownMatrixError",
    "VersionError",
    "__version__",
    "connect",
    "connect_async",
    "serve",
    "start",
]
