"""The typed methods, written once. `Client` returns their results, and `AsyncClient` coroutines that do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from normd.client._arrays import Tensor
from normd.client._handles import Handle
from normd.client._transport import Request
from normd.wire.errors import InvalidArgumentError
from normd.wire.stats import ChannelStats

type Layout = Literal["nchw", "nhwc"] | None
type Weight = Tensor | Handle | None


class LayerNormForward(NamedTuple):
    y: Tensor
    mean: Tensor
    rstd: Tensor
    total: Tensor | None = None


class RmsNormForward(NamedTuple):
    y: Tensor
    rstd: Tensor
    total: Tensor | None = None


class LayerNormBackward(NamedTuple):
    dx: Tensor
    dweight: Tensor
    dbias: Tensor


class RmsNormBackward(NamedTuple):
    dx: Tensor
    dweight: Tensor


class Moments(NamedTuple):
    mean: Tensor
    var: Tensor


class Methods[Y, LayerForward, RmsForward, LayerBackward, RmsBackward, RowMoments, Stats](ABC):
    """A *row* is everything from `begin_axis` on. `weight` and `bias` broadcast to it, or lie along the channels."""

    @abstractmethod
    def _call(self, request: Request, result: Callable[..., Any]) -> Any:
        """Makes the request, and passes the op's outputs to `result` by name."""

    @abstractmethod
    def _sum_calls(self, requests: Iterable[Request], result: Callable[..., Any]) -> Any:
        """Makes each request in turn, and adds up their results."""

    def layer_norm(
        self,
        x: Tensor,
        weight: Weight = None,
        bias: Weight = None,
        *,
        begin_axis: int = -1,
        eps: float = 1e-5,
        out: Tensor | None = None,
    ) -> Y:
        """`(x - mean) / sqrt(var + eps) * weight + bias`, row by row."""
        inputs = {"x": x, "weight": weight, "bias": bias}
        result: Y = self._call(Request("layer_norm", inputs, (begin_axis, eps), out), _y)
        return result

    def rms_norm(
        self, x: Tensor, weight: Weight = None, *, begin_axis: int = -1, eps: float = 1e-5, out: Tensor | None = None
    ) -> Y:
        """`x / sqrt(mean(x * x) + eps) * weight`, row by row."""
        result: Y = self._call(Request("rms_norm", {"x": x, "weight": weight}, (begin_axis, eps), out), _y)
        return result

    def l2_normalize(self, x: Tensor, *, begin_axis: int = -1, eps: float = 1e-12, out: Tensor | None = None) -> Y:
        """`x / max(norm(x), eps)`, row by row."""
        result: Y = self._call(Request("l2_normalize", {"x": x}, (begin_axis, eps), out), _y)
        return result

    def layer_norm_forward(
        self,
        x: Tensor,
        weight: Weight = None,
        bias: Weight = None,
        *,
        residual: Tensor | None = None,
        begin_axis: int = -1,
        eps: float = 1e-5,
    ) -> LayerForward:
        """`layer_norm` of `total = x + residual`, with the statistics that the backward call can reuse."""
        inputs = {"x": x, "weight": weight, "bias": bias, "residual": residual}
        result: LayerForward = self._call(Request("layer_norm_forward", inputs, (begin_axis, eps)), LayerNormForward)
        return result

    def rms_norm_forward(
        self,
        x: Tensor,
        weight: Weight = None,
        *,
        residual: Tensor | None = None,
        begin_axis: int = -1,
        eps: float = 1e-5,
    ) -> RmsForward:
        """`rms_norm` of `total = x + residual`, with the statistic that the backward call can reuse."""
        inputs = {"x": x, "weight": weight, "residual": residual}
        result: RmsForward = self._call(Request("rms_norm_forward", inputs, (begin_axis, eps)), RmsNormForward)
        return result

    def layer_norm_backward(
        self,
        dy: Tensor,
        x: Tensor,
        weight: Weight = None,
        *,
        mean: Tensor | None = None,
        rstd: Tensor | None = None,
        begin_axis: int = -1,
        eps: float = 1e-5,
    ) -> LayerBackward:
        """The gradients of `layer_norm`. After a residual, `x` is the forward call's `total`."""
        inputs = {"x": x, "dy": dy, "weight": weight, "mean": mean, "rstd": rstd}
        result: LayerBackward = self._call(Request("layer_norm_backward", inputs, (begin_axis, eps)), LayerNormBackward)
        return result

    def rms_norm_backward(
        self,
        dy: Tensor,
        x: Tensor,
        weight: Weight = None,
        *,
        rstd: Tensor | None = None,
        begin_axis: int = -1,
        eps: float = 1e-5,
    ) -> RmsBackward:
        """The gradients of `rms_norm`. After a residual, `x` is the forward call's `total`."""
        inputs = {"x": x, "dy": dy, "weight": weight, "rstd": rstd}
        result: RmsBackward = self._call(Request("rms_norm_backward", inputs, (begin_axis, eps)), RmsNormBackward)
        return result

    def moments(self, x: Tensor, *, begin_axis: int = -1, ddof: int = 0) -> RowMoments:
        """Each row's mean and variance."""
        result: RowMoments = self._call(Request("moments", {"x": x}, (begin_axis, ddof)), Moments)
        return result

    def channel_stats(self, x: Tensor | Iterable[Tensor], *, layout: Layout = None) -> Stats:
        """Each channel's statistics over a tensor, or over an iterable of batches with the same channels."""
        requests = (Request("channel_stats", {"x": batch}, (layout,)) for batch in _batches(x))
        result: Stats = self._sum_calls(requests, ChannelStats)
        return result

    def group_norm(
        self,
        x: Tensor,
        groups: int,
        weight: Weight = None,
        bias: Weight = None,
        *,
        layout: Layout = None,
        eps: float = 1e-5,
        out: Tensor | None = None,
    ) -> Y:
        """Normalizes each sample in `groups` groups of consecutive channels."""
        inputs = {"x": x, "weight": weight, "bias": bias}
        result: Y = self._call(Request("group_norm", inputs, (groups, layout, eps), out), _y)
        return result

    def instance_norm(
        self,
        x: Tensor,
        weight: Weight = None,
        bias: Weight = None,
        *,
        layout: Layout = None,
        eps: float = 1e-5,
        out: Tensor | None = None,
    ) -> Y:
        """Normalizes each channel of each sample."""
        inputs = {"x": x, "weight": weight, "bias": bias}
        result: Y = self._call(Request("instance_norm", inputs, (layout, eps), out), _y)
        return result

    def batch_norm(
        self,
        x: Tensor,
        mean: Tensor | Handle,
        var: Tensor | Handle,
        weight: Weight = None,
        bias: Weight = None,
        *,
        layout: Layout = None,
        eps: float = 1e-5,
        out: Tensor | None = None,
    ) -> Y:
        """Normalizes each channel by the given statistics. Integers become float32, or `out`'s dtype."""
        inputs = {"x": x, "mean": mean, "var": var, "weight": weight, "bias": bias}
        result: Y = self._call(Request("batch_norm", inputs, (layout, eps), out), _y)
        return result


def _y(y: Tensor) -> Tensor:
    return y


def _is_tensor(value: object) -> bool:
    return any(hasattr(value, name) for name in ("__array__", "__dlpack__", "__array_interface__")) or isinstance(
        value, memoryview
    )


def _batches(x: Any) -> Iterator[Tensor]:
    if _is_tensor(x) or not isinstance(x, Iterable):
        yield x
        return
    empty = True
    for batch in x:
        if isinstance(batch, Mapping) or (isinstance(batch, tuple | list) and any(map(_is_tensor, batch))):
            raise InvalidArgumentError(
                f"a batch is a {type(batch).__name__} of several tensors, like (images, labels); "
                "pass the images alone, as in channel_stats(images for images, _ in loader)"
            )
        empty = False
        yield batch
    if empty:
        raise InvalidArgumentError("there are no batches; channel_stats needs at least one, which may be empty")
