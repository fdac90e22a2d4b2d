"""The package's exceptions."""


class Error(Exception):
    """`code` is the protocol's name for the failure, and `retry` says whether a later try may succeed."""

    def __init__(self, message: str, code: str = "invalid", retry: bool = False) -> None:
        super().__init__(message)
        self.code = code
        self.retry = retry


class ShapeError(Error, ValueError):
    """An array's shape does not fit the matrix."""


class DtypeError(Error, TypeError):
    """An array's dtype does not fit the matrix."""


class DeviceError(Error, ValueError):
    """A tensor is on a device that the daemon cannot reach."""


class UnknownMatrixError(Error, LookupError):
    """The daemon has no such matrix or table."""


class VersionError(Error):
    """The matrix does not have the required version or label."""


class RequestTimeoutError(Error, TimeoutError):
    """The answer did not come in time."""


class ConnectionLostError(Error, ConnectionError):
    """No daemon could be reached, or it went away and did not come back in time."""


class StartError(Error):
    """`start` or `serve` could not start its daemon."""


_CLASSES: dict[str, type[Error]] = {
    "shape_mismatch": ShapeError,
    "dtype_mismatch": DtypeError,
    "unknown_matrix": UnknownMatrixError,
    "version_mismatch": VersionError,
    "timeout": RequestTimeoutError,
    "pending": RequestTimeoutError,
    "no_daemon": ConnectionLostError,
    "disconnected": ConnectionLostError,
    "forked": ConnectionLostError,
}


def error_for(code: str, message: str, retry: int = 0) -> Error:
    return _CLASSES.get(code, Error)(message, code, bool(retry))
