"""PyTorch modules whose weights are in the daemon."""

from typing import TYPE_CHECKING, Any, Self

import torch

from matmuld._arrays import dtype_code, torch_dtype
from matmuld._client import Client
from matmuld._errors import DeviceError, Error, VersionError, error_for
from matmuld._product import Matrix

__all__ = ["Linear"]

_ON_HOST: dict[str, Any] = {"dtype": torch.float32, "device": "cpu"}  # whatever the program's defaults are
_COMPARED_VALUES = 1 << 22  # of the weights, at a time

if TYPE_CHECKING:  # the package's types are checked with and without PyTorch

    class _Module:
        def register_buffer(self, name: str, tensor: Any) -> None: ...
        def __getattr__(self, name: str) -> Any: ...
        def __call__(self, x: Any) -> Any: ...

    class _Function:
        @classmethod
        def apply(cls, *arguments: Any) -> Any: ...
else:
    _Module, _Function = torch.nn.Module, torch.autograd.Function


class _NoGradient(_Function):
    """Keeps the product in the graph, so that training fails instead of skipping the layers before it."""

    @staticmethod
    def forward(_context: Any, x: torch.Tensor, layer: "Linear") -> torch.Tensor:
        return layer._multiply(x)

    @staticmethod
    def backward(_context: Any, *_gradients: torch.Tensor) -> None:
        raise RuntimeError("matmuld.torch.Linear is for inference, and has no gradient; train with nn.Linear")


def _probe_rows(k: int) -> torch.Tensor:
    """Random signs, which every dtype holds exactly. Row 0 is zero, to show a bias, and the last is large,
    to show an epilogue that clamps."""
    signs = 2 * torch.rand(10, k, generator=torch.Generator().manual_seed(0), **_ON_HOST).round() - 1
    signs[0], signs[-1] = 0, 1024 * signs[-1]
    return signs


def _rounding(values: torch.Tensor, *dtypes: torch.dtype) -> torch.Tensor:
    """Twice the most by which each value can differ between the dtypes."""
    if len(set(dtypes)) == 1:
        return torch.zeros_like(values)
    bounds = [values.abs().clamp(min=info.tiny) * info.eps for info in map(torch.finfo, dtypes)]
    return torch.stack(bounds).amax(0)


def _check_same_function(linear: torch.nn.Linear, client: Client, matrix: Matrix) -> bool:
    """Raises unless the matrix gives the layer's results, but for rounding. True if it adds the bias."""
    rows = _probe_rows(matrix.k)
    results = client.gemm(rows, matrix.name, version=matrix.version).double()
    adds_bias = bool(results[0].any())
    dtypes = linear.weight.dtype, torch_dtype(dtype_code(matrix.dtype))
    step = max(1, _COMPARED_VALUES // matrix.k)
    for first in range(0, matrix.n, step):
        columns = slice(first, first + step)
        weights = linear.weight.detach()[columns].to("cpu", torch.float64)
        wanted = rows.double() @ weights.T
        summing = 2**-17 * weights.abs().sum(1)
        allowed = rows[:, :1].abs() * (summing + 4 * _rounding(weights, *dtypes).norm(dim=1))
        if adds_bias and linear.bias is not None:
            bias = linear.bias.detach()[columns].to("cpu", torch.float64)
            wanted += bias
            allowed += _rounding(bias, torch.float64, *dtypes)
        differs = ~((results[:, columns] - wanted).abs() <= allowed)
        if differs.any():
            row, column = differs.nonzero()[0].tolist()
            cause = "bias" if row == 0 else "weights, its layout and its epilogue"
            raise VersionError(
                f'matrix "{matrix.name}" is not this layer: for a test row, output {first + column} is '
                f"{results[row, first + column]:.6g}, not {wanted[row, column]:.6g}; check its {cause}",
                "version_mismatch",
            )
    return adds_bias


class Linear(_Module):
    """`nn.Linear` at inference, with the daemon's `matrix` as its weight.

    `bias` is added in this process, and refused if the matrix's epilogue adds one. With `version` or `label`,
    a call fails once the matrix is another.
    """

    def __init__(
        self,
        client: Client,
        matrix: str | None = None,
        *,
        bias: torch.Tensor | None = None,
        version: str | None = None,
        label: str | None = None,
    ) -> None:
        super().__init__()
        description = client.describe(matrix)
        if bias is not None and bias.shape != (description.n,):
            raise error_for(
                "shape_mismatch", f"bias must have shape ({description.n},), got {tuple(bias.shape)}"
            )
        if bias is not None and client.gemm(torch.zeros(description.k, **_ON_HOST), description.name).any():
            raise Error(f'the epilogue of matrix "{description.name}" adds a bias already; leave bias out')
        self.client, self.matrix = client, description.name
        self.version, self.label = version, label
        self.out_features, self.in_features = description.shape
        self._accepted = (torch_dtype(dtype_code(description.dtype)), torch.float32)
        self.register_buffer("bias", None if bias is None else bias.detach().clone())

    @classmethod
    def from_linear(cls, linear: torch.nn.Linear, client: Client, matrix: str | None = None) -> Self:
        """Stands in for `linear`, after checking that the daemon computes what it does.

        The bias is added here, unless the matrix's epilogue adds it.
        """
        served = client.describe(matrix)
        if served.shape != tuple(linear.weight.shape):
            wanted = tuple(linear.weight.shape)
            message = f'the layer\'s weight has shape {wanted}, but matrix "{served.name}" has {served.shape}'
            raise error_for("shape_mismatch", message)
        if linear.weight.is_meta:
            raise DeviceError(
                "a layer on the meta device has no weights to compare; use Linear(client, matrix)"
            )
        adds_bias = _check_same_function(linear, client, served)
        return cls(client, served.name, bias=None if adds_bias else linear.bias)

    def _multiply(self, x: torch.Tensor) -> torch.Tensor:
        """A bias is added in float32 or wider, so that the result is rounded once."""
        if not x.is_floating_point():
            raise error_for("dtype_mismatch", f"the input must be of a floating dtype, got {x.dtype}")
        rows = x if x.dtype in self._accepted or x.dtype is torch.float64 else x.float()
        out_dtype = None if self.bias is None else torch.promote_types(x.dtype, torch.float32)
        result = self.client.gemm(
            rows, self.matrix, out_dtype=out_dtype, version=self.version, label=self.label
        )
        if self.bias is not None:
            result += self.bias
        return result.to(x.dtype)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.requires_grad and torch.is_grad_enabled():
            return _NoGradient.apply(x, self)
        return self._multiply(x)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, matrix={self.matrix!r}"
