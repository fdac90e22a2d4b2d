"""Between the caller's arrays, tensors and lists, and the contiguous rows that travel.

PyTorch is never imported here: whoever passes a tensor has imported it already.
"""

import sys
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from matmuld._errors import DeviceError, Error, error_for

Array: TypeAlias = NDArray[Any]

F16, BF16, F32, F64 = 1, 2, 3, 4  # F64 is the package's own, and never travels
NAMES = {F16: "f16", BF16: "bf16", F32: "f32", F64: "f64"}
LONG_NAMES = {F16: "float16", BF16: "bfloat16", F32: "float32", F64: "float64"}

# NumPy has no bfloat16 of its own, so inside the package those values are plain bits.
STORAGE: dict[int, np.dtype[Any]] = {
    F16: np.dtype("f2"),
    BF16: np.dtype("u2"),
    F32: np.dtype("f4"),
    F64: np.dtype("f8"),
}

_BY_NAME = {name: code for names in (NAMES, LONG_NAMES) for code, name in names.items()}
_NATIVE = {STORAGE[code]: code for code in (F16, F32, F64)}


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def dtype_code(dtype: Any) -> int:
    """The number of a dtype of NumPy's or PyTorch's, or of its name."""
    if isinstance(dtype, np.dtype) and (code := _NATIVE.get(dtype)):
        return code
    name = np.dtype(dtype).name if isinstance(dtype, type | np.dtype) else str(dtype).removeprefix("torch.")
    if name not in _BY_NAME:
        raise error_for(
            "dtype_mismatch", f"the dtype must be float16, bfloat16, float32 or float64, got {name}"
        )
    return _BY_NAME[name]


def numpy_dtype(code: int) -> np.dtype[Any]:
    if code != BF16:
        return STORAGE[code]
    try:
        import ml_dtypes
    except ImportError:
        message = "NumPy needs the ml_dtypes package for bfloat16; install it, or use float32"
        raise error_for("dtype_mismatch", message) from None
    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def array_over(buffer: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    return np.ndarray(shape, dtype, buffer)


def torch_dtype(code: int) -> Any:
    return getattr(sys.modules["torch"], LONG_NAMES[code])


def _not_floating(dtype: object) -> Error:
    message = f"the values must be float16, bfloat16, float32 or float64, got {dtype}; convert them first"
    return error_for("dtype_mismatch", message)


def _from_numpy(array: Array) -> tuple[Array, int]:
    if array.dtype.name not in _BY_NAME:
        raise _not_floating(array.dtype)
    code = _BY_NAME[array.dtype.name]
    if code == BF16:
        array = array.view(STORAGE[BF16].newbyteorder(array.dtype.byteorder))
    return np.asarray(array, STORAGE[code], order="C"), code


def _from_tensor(tensor: Any) -> tuple[Array, int]:
    torch = sys.modules["torch"]
    if tensor.device.type != "cpu":
        raise DeviceError(
            f"this call takes a tensor on the CPU, got one on {tensor.device}; move it with .cpu()"
        )
    tensor = tensor.detach().resolve_neg()
    if tensor.dtype is torch.bfloat16:
        return np.asarray(tensor.view(torch.int16).numpy(), order="C").view(STORAGE[BF16]), BF16
    if tensor.dtype not in (torch.float16, torch.float32, torch.float64):
        raise _not_floating(tensor.dtype)
    return to_rows(tensor.numpy())


def to_rows(value: Any) -> tuple[Array, int]:
    """`value` as a contiguous array of a STORAGE dtype, copied only if it must be, and its dtype's number."""
    if type(value) is np.ndarray:
        code = _NATIVE.get(value.dtype)
        return (value, code) if code and value.flags.c_contiguous else _from_numpy(value)
    if is_tensor(value):
        return _from_tensor(value)
    if hasattr(value, "mask") and np.ma.is_masked(value):
        raise error_for("bad_request", "the array has masked values; give them one with .filled()")
    array = np.asarray(value)
    if isinstance(value, list | tuple) and array.dtype.kind in "iuf":
        array = array.astype(np.float64, copy=False)
    return _from_numpy(array)


def like(array: Array, original: Any) -> Any:
    """`array`, of a STORAGE dtype or int32, as the same kind of thing as `original`, on its device."""
    is_bf16 = array.dtype is STORAGE[BF16]
    if type(original) is np.ndarray or not is_tensor(original):
        return array.view(numpy_dtype(BF16)) if is_bf16 else array
    torch = sys.modules["torch"]
    tensor = (
        torch.from_numpy(array.view(np.int16)).view(torch.bfloat16) if is_bf16 else torch.from_numpy(array)
    )
    return tensor.to(original.device) if original.is_cuda else tensor


def writable_view(out: Any) -> tuple[Array, int]:
    """The memory of `out`, which need not be contiguous, as a STORAGE dtype, and its dtype's number."""
    if type(out) is np.ndarray and (code := _NATIVE.get(out.dtype)):
        return out, code
    if not isinstance(out, np.ndarray) and not is_tensor(out):
        raise TypeError(f"out must be an array or a tensor, got {type(out).__name__}")
    code = dtype_code(out.dtype)
    if is_tensor(out):
        if out.device.type != "cpu":
            raise DeviceError(f"out must be on the CPU, as a is, but is on {out.device}")
        out = out.detach()
        out = (out.view(sys.modules["torch"].int16) if code == BF16 else out).numpy()
    return np.asarray(out).view(STORAGE[code].newbyteorder(out.dtype.byteorder)), code
