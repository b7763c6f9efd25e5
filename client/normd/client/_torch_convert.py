"""Swaps a model's norm layers for normd's. Each is matched by what it does to a probe, not by its name."""

import copy
import inspect
import re
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from normd.client._clients import Client
from normd.client._torch_modules import DtypeRule, LayerNorm, Link, RMSNorm
from normd.wire.errors import InvalidArgumentError

_PLAIN_RULES: tuple[DtypeRule, ...] = ("input", "promoted", "weight")
_MIXED_DTYPES = ((torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16))  # of the input and the weight


def convert(model: nn.Module, client: Client, *, skip: Collection[str] = ()) -> list[str]:
    """Makes a model's layer and RMS norms run through `client`, and returns their names.

    The modules stay the same objects, with their parameters and hooks. If one cannot be matched, and its name is not in
    `skip`, this raises `InvalidArgumentError` and changes nothing.
    """
    link, modules = Link(client), dict(model.named_modules())
    skip = [skip] if isinstance(skip, str) else skip
    if unknown := [name for name in skip if name not in modules]:
        raise InvalidArgumentError(f"skip has {unknown}, which are not modules of the model")
    norms = {name: module for name, module in modules.items() if _is_norm(module) and name not in skip}
    if not norms and not skip:
        raise InvalidArgumentError("the model has no layer norm or RMS norm to convert")
    changes = {name: _match(module, link) for name, module in norms.items()}
    if unmatched := [name for name, change in changes.items() if change is None]:
        kinds = ", ".join(sorted({type(norms[name]).__name__ for name in unmatched}))
        raise InvalidArgumentError(
            f"no normd layer does what {kinds} does; to leave these as they are, pass skip={unmatched}"
        )
    for name, change in changes.items():
        _change(norms[name], change or {})
    return list(norms)


def _is_norm(module: nn.Module) -> bool:
    named_so = re.search(r"(layer|rms)_?norm", type(module).__name__, re.IGNORECASE) and not list(module.children())
    return isinstance(module, nn.LayerNorm | nn.RMSNorm) or bool(named_so)


def _change(module: nn.Module, attributes: dict[str, Any]) -> nn.Module:
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def _candidates(module: nn.Module, link: Link) -> Iterator[dict[str, Any]]:
    """The attributes that would make the module each of the layers that it might be."""
    if isinstance(module, nn.LayerNorm | nn.RMSNorm):
        yield {"__class__": LayerNorm if isinstance(module, nn.LayerNorm) else RMSNorm, "link": link}
    weight, bias = getattr(module, "weight", None), getattr(module, "bias", None)
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not isinstance(weight, Tensor) or not isinstance(eps, float):
        return
    common = {"link": link, "eps": eps, "normalized_shape": tuple(weight.shape), "elementwise_affine": True}
    for kind in ({"__class__": RMSNorm}, {"__class__": LayerNorm, "bias": bias}):
        for offset in (0.0, 1.0):
            yield from (kind | common | {"weight_offset": offset, "dtype_rule": rule} for rule in _PLAIN_RULES)


def _match(module: nn.Module, link: Link) -> dict[str, Any] | None:
    # A patched `forward` would go on being called, and a gate or a mask would be lost.
    if "forward" in vars(module) or len(inspect.signature(module.forward).parameters) != 1:
        return None
    for candidate in _candidates(module, link):
        shape = candidate.get("normalized_shape") or module.normalized_shape
        probes = _probes(shape, (vars(module) | candidate)["eps"], "dtype_rule" in candidate)
        if all(_agree(module, candidate, x, dtype) for x, dtype in probes):
            return candidate
    return None


def _probes(shape: tuple[int, ...], eps: float | None, is_plain: bool) -> list[tuple[Tensor, torch.dtype]]:
    """Inputs with a mean, large and then as small as eps, each with the dtype to give the parameters."""
    x = torch.randn(2, 3, *shape, generator=torch.Generator().manual_seed(0), device="cpu", dtype=torch.float32) + 1
    probes = [(x, torch.float32), (x * (eps or 1e-7) ** 0.5, torch.float32)]
    return probes + [(x.to(mine), theirs) for mine, theirs in _MIXED_DTYPES if is_plain]


def _agree(module: nn.Module, candidate: dict[str, Any], x: Tensor, dtype: torch.dtype) -> bool:
    # Stand-ins with drawn parameters, since ones and zeros would hide a difference. `forward` skips the hooks.
    generator = torch.Generator().manual_seed(1)
    parameters = {
        name: None
        if value is None
        else nn.Parameter(torch.randn(value.shape, generator=generator, device="cpu").to(dtype))
        for name, value in module._parameters.items()
    }
    original, replacement = copy.copy(module), copy.copy(module)
    original._parameters, replacement._parameters = dict(parameters), dict(parameters)
    _change(replacement, {name: parameters.get(name, value) for name, value in candidate.items()})
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        try:
            wanted = original.forward(x)
        except RuntimeError, TypeError, ValueError:
            return bool(x.dtype != dtype)  # it need not take mixed dtypes
        got = replacement.forward(x)
    if not isinstance(wanted, Tensor) or (wanted.dtype, wanted.shape) != (got.dtype, got.shape):
        return False
    tolerance = 1e-3 if x.dtype == dtype else 0.05
    return bool(torch.allclose(got, wanted, rtol=tolerance, atol=tolerance))
