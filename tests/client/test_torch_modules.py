"""`normd.client.torch`"""

import copy
import io

import pytest

from normd.client import Client, InvalidArgumentError

torch = pytest.importorskip("torch")
served = pytest.importorskip("normd.client.torch")
nn, F = torch.nn, torch.nn.functional


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["local", "remote"])
def client(request, device):
    return Client.local(device) if request.param == "local" else request.getfixturevalue("remote")


def test_gradcheck(client, device):
    x, weight, bias = (
        torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)
        for shape in ((2, 3, 4), (3, 4), (3, 4))
    )
    assert torch.autograd.gradcheck(
        lambda x, *affine: served.layer_norm(x, (3, 4), *affine, client=client), (x, weight, bias)
    )
    assert torch.autograd.gradcheck(lambda x, bias: served.layer_norm(x, (3, 4), None, bias, client=client), (x, bias))
    assert torch.autograd.gradcheck(lambda x, weight: served.rms_norm(x, (3, 4), weight, client=client), (x, weight))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_eps_none_is_torchs(client, device, dtype):
    x = torch.randn(4, 64, device=device, dtype=dtype) * (1e-8 if dtype == torch.float64 else 3e-4)
    torch.testing.assert_close(served.rms_norm(x, (64,), client=client), F.rms_norm(x, (64,)))


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
@pytest.mark.parametrize("mode", ["eager", "autocast", "compiled"])
def test_modules_match_torchs(client, device, name, mode):
    theirs = nn.Sequential(nn.Linear(8, 16), getattr(nn, name)(16, 1e-3)).to(device)
    ours = nn.Sequential(nn.Linear(8, 16), getattr(served, name)(16, 1e-3, client=client)).to(device)
    nn.init.normal_(theirs[1].weight)
    ours.load_state_dict(theirs.state_dict())
    x, dy, results = torch.randn(5, 8, device=device), torch.randn(5, 16, device=device), []
    torch.compiler.reset()
    for model in (torch.compile(ours, fullgraph=True, backend="aot_eager") if mode == "compiled" else ours, theirs):
        with torch.autocast(device, torch.bfloat16, mode == "autocast"):
            y = model(x)
        results.append([y, *torch.autograd.grad(y, list(model.parameters()), dy.to(y.dtype))])
    tolerance = 0.1 if mode == "autocast" else 1e-5
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


def test_convert_keeps_parameters_and_hooks_and_saves_no_token(server):
    model, calls, x = (
        nn.Sequential(nn.LayerNorm(4, bias=False), nn.RMSNorm(4, elementwise_affine=False)),
        [],
        torch.randn(2, 4),
    )
    hook, weight, y = model[0].register_forward_hook(lambda *_: calls.append(1)), model[0].weight, model(x)
    assert served.convert(model, Client(server.address, token="hush-hush")) == ["0", "1"]
    assert isinstance(model[0], served.LayerNorm)
    assert model[0].weight is weight
    torch.testing.assert_close(model(x), y)
    assert len(calls) == 2
    hook.remove()
    torch.testing.assert_close(copy.deepcopy(model)(x), y)
    torch.save(model, saved := io.BytesIO())
    assert b"hush" not in saved.getvalue()
    torch.testing.assert_close(torch.load(io.BytesIO(saved.getvalue()), weights_only=False)(x), y)


class EpsOutsideLayerNorm(nn.LayerNorm):
    def forward(self, x):
        return self.weight * (x - x.mean(-1, True)) / (x.std(-1, correction=0, keepdim=True) + self.eps) + self.bias


def test_what_cannot_be_matched_is_refused_unless_skipped(client):
    model = nn.Sequential(nn.LayerNorm(8), EpsOutsideLayerNorm(8))
    with pytest.raises(InvalidArgumentError, match=r"EpsOutsideLayerNorm.*skip=\['1'\]"):
        served.convert(model, client)
    assert type(model[0]) is nn.LayerNorm
    assert served.convert(model, client, skip=["1"]) == ["0"]
    with pytest.raises(InvalidArgumentError, match="no layer norm"):
        served.convert(nn.Linear(2, 2), client)


def load(name, dtype):
    transformers = pytest.importorskip("transformers")
    if "/" in name:
        loader = transformers.AutoModelForSeq2SeqLM if "t5" in name else transformers.AutoModelForCausalLM
        return loader.from_pretrained(name).eval()
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 500, "head_dim": 16}
    config = transformers.AutoConfig.for_model(name, num_attention_heads=2, num_key_value_heads=2, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).to(dtype).eval()
    for parameter_name, parameter in model.named_parameters():
        if "norm" in parameter_name:
            parameter.data += torch.randn_like(parameter) / 4
    return model


@pytest.mark.parametrize(
    ("name", "dtype", "norms"),
    [
        pytest.param("distilbert/distilgpt2", torch.float32, 13, id="pretrained-distilgpt2"),
        pytest.param("google-t5/t5-small", torch.float32, 32, id="pretrained-t5"),
        *((name, dtype, 5) for name in ("llama", "gemma") for dtype in (torch.float32, torch.bfloat16)),
    ],
    ids=str,
)
def test_converted_models_give_the_same_logits_and_losses(client, device, name, dtype, norms):
    original = load(name, dtype).to(device)
    converted, tokens = copy.deepcopy(original), torch.randint(5, 400, (2, 12), device=device)
    assert len(served.convert(converted, client)) == norms
    histories = []
    for model in (converted, original):
        optimizer, history = torch.optim.SGD(model.parameters(), 1e-3 if "/" in name else 0.1), []
        with torch.no_grad():
            history.append(model(tokens, labels=tokens).logits)
        for _ in range(3):
            history.append(loss := model(tokens, labels=tokens).loss)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        histories.append(history)
    assert histories[0][-1] < histories[0][1]
    tolerance = 1e-4 if dtype == torch.float32 else 0.02
    torch.testing.assert_close(*histories, atol=tolerance, rtol=tolerance)
