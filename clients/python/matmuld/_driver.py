"""The little of CUDA's driver API that maps the daemon's GPU memory and copies to and from it."""

import contextlib
import ctypes
import functools
import os
import uuid
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p

from matmuld._errors import Error

# From cuda.h.
_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR = 1
_LOCATION_TYPE_DEVICE = 1
_ACCESS_READ_WRITE = 3


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *arguments: object) -> None:
    if result := getattr(_library(), function)(*arguments):
        name = c_char_p()
        _library().cuGetErrorName(result, byref(name))
        raise Error(f"{function} failed with {name.value.decode() if name.value else result}", "cuda")


class Device:
    """One of this process's GPUs. Within `with`, its primary context, which is PyTorch's too, is current."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self._context = c_void_p()
        handle = c_int()
        _call("cuInit", 0)
        _call("cuDeviceGet", byref(handle), ordinal)
        _call("cuDevicePrimaryCtxRetain", byref(self._context), handle)
        raw = ctypes.create_string_buffer(16)
        _call("cuDeviceGetUuid_v2", raw, handle)
        self.uuid = str(uuid.UUID(bytes=raw.raw))

    def __enter__(self) -> None:
        _call("cuCtxPushCurrent_v2", self._context)

    def __exit__(self, *_: object) -> None:
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))


def start_copy(to: int, source: int, nbytes: int, stream: c_void_p) -> None:
    if nbytes:
        _call("cuMemcpyDtoDAsync_v2", c_uint64(to), c_uint64(source), c_size_t(nbytes), stream)


def synchronize(stream: c_void_p) -> None:
    _call("cuStreamSynchronize", stream)


@functools.cache
def device(ordinal: int) -> Device:
    return Device(ordinal)


class Mapping:
    """Another process's GPU memory at `address`, for as long as this object lives."""

    def __init__(self, gpu: Device, fd: int, nbytes: int) -> None:
        self._gpu, self._pid = gpu, os.getpid()
        self._undo = contextlib.ExitStack()
        handle, address, size, zero = c_uint64(), c_uint64(), c_size_t(nbytes), c_uint64(0)
        with gpu, contextlib.ExitStack() as undo:
            kind = _HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
            _call("cuMemImportFromShareableHandle", byref(handle), c_void_p(fd), kind)
            undo.callback(_call, "cuMemRelease", handle)
            _call("cuMemAddressReserve", byref(address), size, zero, zero, zero)
            undo.callback(_call, "cuMemAddressFree", address, size)
            _call("cuMemMap", address, size, zero, handle, zero)
            undo.callback(_call, "cuMemUnmap", address, size)
            access = (c_int * 3)(_LOCATION_TYPE_DEVICE, gpu.ordinal, _ACCESS_READ_WRITE)  # a CUmemAccessDesc
            _call("cuMemSetAccess", address, size, access, c_size_t(1))
            self._undo = undo.pop_all()
        self.address = address.value

    def __del__(self) -> None:
        # A forked child has no context, and at exit the driver or this module may have gone already.
        try:
            if os.getpid() == self._pid:
                with self._gpu, self._undo:
                    _call("cuCtxSynchronize")  # a copy that Ctrl-C cut short may still be running
        except Exception:
            pass
