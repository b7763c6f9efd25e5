"""torch's two norms, with its arguments and state-dict keys, and a client."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from normd.client._clients import Client
from normd.client._torch_ops import normalize
from normd.wire.errors import InvalidArgumentError

# What decides the output's dtype: torch's rule, or that of a plain module like Gemma's, Llama's or T5's.
type DtypeRule = Literal["torch", "input", "promoted", "weight"]


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    client: Client,
) -> Tensor:
    """`torch.nn.functional.layer_norm`, through `client`."""
    return _apply(_autocast(nn.functional.layer_norm, input), normalized_shape, weight, bias, eps, True, client)


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    client: Client,
) -> Tensor:
    """`torch.nn.functional.rms_norm`, through `client`."""
    return _apply(_autocast(nn.functional.rms_norm, input), normalized_shape, weight, None, eps, False, client)


def _autocast(torchs: Callable[..., Tensor], x: Tensor) -> Tensor:
    """x in the dtype that torch's own op would give, which under autocast depends on its version and the device."""
    return x.to(torchs(x.new_empty(0, 1), (1,)).dtype) if torch.is_autocast_enabled(x.device.type) else x


def _apply(
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
    centred: bool,
    client: Client,
) -> Tensor:
    shape = tuple(shape)
    for name, given in (
        ("the input's last axes", x.shape[-len(shape) :]),
        *(("a weight or bias", each.shape) for each in (weight, bias) if each is not None),
    ):
        if tuple(given) != shape:
            raise InvalidArgumentError(f"{name} must have the normalized shape {shape}, not {tuple(given)}")
    if eps is None:  # torch takes that of the dtype in which it computes
        eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    return normalize(x, weight, bias, -len(shape), eps, centred, id(client))[0]


class Link:
    """A module's client. Copies of a model share it, and a saved model has its settings without its secrets."""

    def __init__(self, client: Client) -> None:
        if not isinstance(client, Client):
            raise InvalidArgumentError(f"client is a {type(client).__name__}; it must be a normd Client")
        self.client = client

    def __deepcopy__(self, memo: object) -> Link:
        return self

    def __reduce__(self) -> tuple[type[Link], tuple[Client]]:
        return Link, (self.client.without_secrets(),)


class _Served:
    link: Link
    dtype_rule: DtypeRule = "torch"
    weight_offset = 0.0  # added to the weight, in float32 at least

    def _forward(self: Any, x: Tensor, bias: Tensor | None, centred: bool) -> Tensor:
        weight, dtype = self.weight, x.dtype
        if self.dtype_rule == "torch":
            x = _autocast(nn.functional.layer_norm if centred else nn.functional.rms_norm, x)
            dtype = x.dtype
        elif self.dtype_rule != "input":
            is_half = self.dtype_rule == "weight" and weight.dtype.itemsize == 2
            dtype = weight.dtype if is_half else torch.promote_types(x.dtype, weight.dtype)
            x = x if dtype == x.dtype else x.to(torch.promote_types(x.dtype, dtype))
        if self.weight_offset:
            weight = weight.to(torch.promote_types(weight.dtype, torch.float32)) + self.weight_offset
        return _apply(x, self.normalized_shape, weight, bias, self.eps, centred, self.link.client).to(dtype)


class LayerNorm(_Served, nn.LayerNorm):  # type: ignore[misc]
    """`torch.nn.LayerNorm`, through `client`."""

    def __init__(self, *arguments: Any, client: Client, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.link = Link(client)

    def forward(self, input: Tensor) -> Tensor:
        return self._forward(input, self.bias, True)


class RMSNorm(_Served, nn.RMSNorm):  # type: ignore[misc]
    """`torch.nn.RMSNorm`, through `client`."""

    def __init__(self, *arguments: Any, client: Client, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.link = Link(client)

    def forward(self, x: Tensor) -> Tensor:
        return self._forward(x, None, False)
