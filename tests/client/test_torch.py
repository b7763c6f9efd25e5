"""torch tensors in, torch tensors out; and a real model's activations."""

import os

import numpy as np
import pytest

from normd.cli.load import plan_for
from normd.client import InvalidArgumentError
from normd.wire.ops import OPS
from tests import reference as ref

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_tensor_comes_back_as_one_on_its_device(client, device, dtype):
    x = torch.randn(6, 40, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    y, mean, _, _ = client.layer_norm_forward(x.T, x[:, 0])
    assert (y.dtype, y.device, mean.dtype, mean.device) == (dtype, x.device, torch.float32, x.device)
    torch.testing.assert_close(y, torch.nn.functional.layer_norm(x.T.double(), (6,), x[:, 0].double()).to(dtype))
    stats = client.channel_stats([x[:2], x[2:]])
    torch.testing.assert_close(stats.var, x.double().var(0, correction=0))
    out = torch.empty_like(x)
    assert client.rms_norm(x, out=out) is out
    assert torch.equal(client.rms_norm(x, out=x), out)


@pytest.mark.parametrize("op", OPS)
def test_tensors_give_the_bits_that_arrays_give(client, device, op):
    plan = plan_for(op, (5, 6, 7), "float32")
    arrays = {operand.name: abs(ref.normal(shape, seed=operand.slot)) for operand, (shape, _) in plan.inputs.items()}
    tensors = {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}
    wanted, got = (getattr(client, op)(**inputs, **plan.parameters) for inputs in (arrays, tensors))
    for name in (operand.name for operand in plan.outputs):
        assert ref.same_bits(getattr(got, name, got).cpu().numpy(), getattr(wanted, name, wanted))


def test_tensors_whose_memory_is_not_their_values(client, device):
    negated = torch.tensor([1 + 2j], device=device).conj().imag
    assert client.moments(negated).mean == -2
    with pytest.raises(InvalidArgumentError, match="cannot be read"):
        client.layer_norm(torch.eye(3, device=device).to_sparse())


def test_a_tensor_that_requires_grad_is_refused_only_in_grad_mode(client, device):
    x = torch.ones(2, 4, device=device, requires_grad=True)
    with pytest.raises(InvalidArgumentError, match="requires grad"):
        client.layer_norm(x)
    with torch.no_grad():
        assert not client.layer_norm(x).any()


@pytest.fixture(scope="module")
def distilgpt2_norms():
    """(x, weight, bias, eps, the model's own y) for each layer norm.

    NORMD_TEST_ACTIVATIONS may name a saved list of them.
    """
    if saved := os.environ.get("NORMD_TEST_ACTIVATIONS"):
        return torch.load(saved)
    transformers = pytest.importorskip("transformers")
    name, seen = "distilbert/distilgpt2", []
    model = transformers.AutoModel.from_pretrained(name).eval()
    for layer in model.modules():
        if isinstance(layer, torch.nn.LayerNorm):
            layer.register_forward_hook(
                lambda layer, inputs, y: seen.append((inputs[0], layer.weight.data, layer.bias.data, layer.eps, y))
            )
    text = (
        "A layer norm centres each token's hidden state, scales it to unit variance, "
        "and then applies a learned weight and bias. " * 4
    )
    with torch.no_grad():
        model(**transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt"))
    return seen


def test_distilgpt2_hidden_states_give_the_models_own_output(client, distilgpt2_norms):
    assert len(distilgpt2_norms) == 13
    for x, weight, bias, eps, own in distilgpt2_norms:
        y = client.layer_norm(x, weight, bias, eps=eps)
        np.testing.assert_allclose(y, own, rtol=1e-5, atol=1e-5)
        ref.check_norm(y.numpy(), x.numpy(), weight.numpy(), bias.numpy(), eps=eps)
