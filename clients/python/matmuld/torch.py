"""PyTorch modules whose weights are in the daemon."""

from typing import TYPE_CHECKING, Any, Self

import torch

from matmuld._arrays import dtype_code, torch_dtype
from matmuld._client import Client
from matmuld._errors import error_for

__all__ = ["Linear"]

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


class Linear(_Module):
    """`nn.Linear` at inference, with the daemon's `matrix` as its weight.

    `bias` is added in this process; leave it out if the matrix's epilogue adds it. With `version` or `label`,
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
        self.client, self.matrix = client, description.name
        self.version, self.label = version, label
        self.out_features, self.in_features = description.shape
        self._accepted = (torch_dtype(dtype_code(description.dtype)), torch.float32)
        self.register_buffer("bias", None if bias is None else bias.detach().clone())

    @classmethod
    def from_linear(cls, linear: torch.nn.Linear, client: Client, matrix: str | None = None) -> Self:
        """Stands in for `linear`, whose weight the daemon serves already, and takes its bias."""
        layer = cls(client, matrix, bias=linear.bias)
        served, wanted = (layer.out_features, layer.in_features), tuple(linear.weight.shape)
        if served != wanted:
            message = f'the layer\'s weight has shape {wanted}, but matrix "{layer.matrix}" has {served}'
            raise error_for("shape_mismatch", message)
        return layer

    def _multiply(self, x: torch.Tensor) -> torch.Tensor:
        """A bias is added in float32, so that the result is rounded once."""
        if not x.is_floating_point():
            raise error_for("dtype_mismatch", f"the input must be of a floating dtype, got {x.dtype}")
        rows = x if x.dtype in self._accepted or x.dtype is torch.float64 else x.float()
        out_dtype = None if self.bias is None else torch.float32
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
