"""normd's norms as torch operators, which autograd and torch.compile can see through. A client goes by its `id`."""

from typing import Any

import torch
from torch import Tensor

from normd.client._clients import LIVE_CLIENTS, Client
from normd.wire.errors import InvalidArgumentError


def _client(key: int) -> Client:
    client = LIVE_CLIENTS.get(key)
    if not isinstance(client, Client):
        raise InvalidArgumentError("client must be a normd Client that is still alive, and not an AsyncClient")
    return client


def _statistic(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return x.new_empty(shape, dtype=torch.promote_types(x.dtype, torch.float32))


def _forward(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, axis: int, eps: float, centred: bool, client: int
) -> tuple[Tensor, Tensor]:
    """y and rstd. Weights go with each call, so one that an optimizer has changed is never stale."""
    with torch.no_grad():
        if centred:
            y, _, rstd, _ = _client(client).layer_norm_forward(x, weight, bias, begin_axis=axis, eps=eps)
        else:
            y, rstd, _ = _client(client).rms_norm_forward(x, weight, begin_axis=axis, eps=eps)
    return y, rstd


def _backward(
    dy: Tensor, x: Tensor, weight: Tensor | None, rstd: Tensor, axis: int, eps: float, centred: bool, client: int
) -> list[Tensor]:
    method: Any = _client(client).layer_norm_backward if centred else _client(client).rms_norm_backward
    with torch.no_grad():
        return list(method(dy, x, weight, rstd=rstd, begin_axis=axis, eps=eps))


normalize = torch.library.custom_op("normd::normalize", _forward, mutates_args=())
_differentiate = torch.library.custom_op("normd::differentiate", _backward, mutates_args=())


def _forward_types(x: Tensor, weight: Any, bias: Any, axis: int, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), _statistic(x, x.shape[:axis])


def _backward_types(
    dy: Tensor, x: Tensor, weight: Any, rstd: Any, axis: int, eps: float, centred: bool, _: int
) -> list[Tensor]:
    return [x.new_empty(x.shape), *[_statistic(x, x.shape[axis:]) for _ in range(1 + centred)]]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, _, *ctx.settings = inputs
    ctx.client = LIVE_CLIENTS.get(ctx.settings[-1])  # alive until the backward pass
    ctx.save_for_backward(x, weight, output[1])
    ctx.mark_non_differentiable(output[1])


def _gradients(ctx: Any, dy: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    gradients = _differentiate(dy, *ctx.saved_tensors, *ctx.settings)
    return tuple(gradients[index] if needed else None for index, needed in enumerate(ctx.needs_input_grad))


normalize.register_fake(_forward_types)
normalize.register_autograd(_gradients, setup_context=_remember)
_differentiate.register_fake(_backward_types)
