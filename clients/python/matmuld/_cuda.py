"""Products of CUDA tensors, which pass through two regions of the daemon's GPU memory."""

from __future__ import annotations

import json
from ctypes import c_void_p
from typing import TYPE_CHECKING, Any

import torch

from matmuld import _driver
from matmuld._arrays import dtype_code, torch_dtype
from matmuld._errors import DeviceError
from matmuld._product import Layout, Matrix, check_out

if TYPE_CHECKING:
    from matmuld._native import Connection, Options, Outcome
    from matmuld._pool import PooledConnection

_REGION_BYTES_MIN = 2 << 20


class _Region:
    def __init__(self, connection: Connection, gpu: _driver.Device, nbytes: int) -> None:
        self.buffer = connection.alloc_device(nbytes)
        self.mapping = _driver.Mapping(gpu, self.buffer.fd, self.buffer.nbytes)


class _Staging:
    """One connection's regions, which grow to the largest product so far."""

    def __init__(self, connection: Connection) -> None:
        info = json.loads(connection.ask("info"))
        self._uuid: str = info.get("device_uuid") or ""
        self._regions: dict[str, _Region] = {}

    def gpu_of(self, tensor: Any) -> _driver.Device:
        if not self._uuid:
            raise DeviceError(
                f"the tensor is on {tensor.device}, but the daemon has no GPU; move it with .cpu()"
            )
        gpu = _driver.device(tensor.get_device())
        if not self._uuid.endswith(gpu.uuid):
            raise DeviceError(
                f"the tensor is on {tensor.device}, which is GPU-{gpu.uuid}, but the daemon is on "
                f"{self._uuid}; move it there or to the CPU"
            )
        return gpu

    def region(self, role: str, connection: Connection, gpu: _driver.Device, nbytes: int) -> _Region:
        if role not in self._regions or self._regions[role].buffer.nbytes < nbytes:
            self._regions.pop(role, None)
            self._regions[role] = _Region(connection, gpu, max(nbytes + nbytes // 4, _REGION_BYTES_MIN))
        return self._regions[role]


def multiply_on_device(
    pooled: PooledConnection, matrix: Matrix, a: Any, code: int, out: Any, out_code: int, options: Options
) -> tuple[Any, Outcome]:
    """Runs after the work already on the current stream. The result is complete when this returns."""
    rows = a.resolve_neg().contiguous()
    layout = Layout(matrix, tuple(rows.shape), code, out_code, options)
    if out is not None:
        if not isinstance(out, torch.Tensor) or out.device != a.device:
            raise DeviceError(f"out must be a tensor on {a.device}, as a is")
        check_out(tuple(out.shape), dtype_code(out.dtype), layout.shape, layout.out_code)

    connection = pooled.connection
    staging = pooled.staging = pooled.staging or _Staging(connection)
    gpu = staging.gpu_of(rows)
    source = staging.region("a", connection, gpu, rows.nbytes)
    target = staging.region("c", connection, gpu, result_bytes := layout.nbytes)
    stream = c_void_p(torch._C._cuda_getCurrentRawStream(gpu.ordinal))  # a Stream object takes microseconds
    in_place = out is not None and out.is_contiguous()

    try:
        with gpu:
            _driver.start_copy(source.mapping.address, rows.data_ptr(), rows.nbytes, stream)
        result = out if in_place else rows.new_empty(layout.shape, dtype=torch_dtype(layout.out_code))
        with gpu:
            _driver.synchronize(stream)
            outcome = connection.gemm(
                source.buffer, target.buffer, layout.m, matrix.k, code, layout.out_code, options
            )
            layout.check_outcome(outcome)
            _driver.start_copy(result.data_ptr(), target.mapping.address, result_bytes, stream)
            _driver.synchronize(stream)
    except BaseException:
        pooled.staging = None  # the daemon or the stream may still be using the regions
        raise
    if out is not None and not in_place:
        out.detach().copy_(result)
    return (result if out is None else out), outcome
