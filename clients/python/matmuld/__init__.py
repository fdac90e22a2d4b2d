"""The client of matmuld, which keeps weight matrices on a GPU and computes `a @ B.T` for every process."""

from matmuld._aio import AsyncClient, connect_async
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

__all__ = [
    "AsyncClient",
    "Client",
    "ConnectionLostError",
    "DeviceError",
    "DtypeError",
    "Error",
    "Matrix",
    "RequestTimeoutError",
    "ShapeError",
    "StartError",
    "TopK",
    "UnknownMatrixError",
    "VersionError",
    "__version__",
    "connect",
    "connect_async",
    "serve",
    "start",
]
