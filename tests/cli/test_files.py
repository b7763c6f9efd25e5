"""`normd run` and `normd stats`."""

import json
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
from typer.testing import CliRunner

from normd.cli import app, run
from normd.wire.errors import InvalidArgumentError
from tests import reference as ref
from tests.reference import BFLOAT16, normal, same_bits

X = normal((6, 4, 10))


def normd(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture(autouse=True)
def in_a_folder_with_small_pieces(tmp_path, monkeypatch):
    (tmp_path / "my data").mkdir()
    monkeypatch.chdir(tmp_path / "my data")
    monkeypatch.setattr(run, "_PIECE_BYTES", 100)
    np.save("x.npy", X)


SAVED = {
    "fortran.npy": lambda path: np.save(path, np.asfortranarray(X)),
    "big endian.npy": lambda path: np.save(path, X.astype(">f4")),
    "stored.npz": lambda path: np.savez(path, X),
    "compressed.npz:b": lambda path: np.savez_compressed(path, a=X[0], b=np.asfortranarray(X)),
    "one.safetensors": lambda path: safetensors.numpy.save_file({"x": X}, path, {"made": "here"}),
    "two.safetensors:h.0:x": lambda path: safetensors.numpy.save_file({"a": np.ones(3, np.uint8), "h.0:x": X}, path),
}


@pytest.mark.parametrize(("argument", "save"), SAVED.items(), ids=list(SAVED))
def test_every_form_of_file_gives_the_clean_ones_result(argument, save):
    save(argument.partition(":")[0])
    normd("run", "layer-norm", "x.npy", "-o", "clean.npy")
    normd("run", "layer-norm", argument, "-o", "y.npy")
    ref.check_norm(np.load("y.npy"), X)
    assert same_bits(np.load("y.npy"), np.load("clean.npy"))
    assert normd("stats", argument, "--layout", "nchw", "--json") == normd(
        "stats", "x.npy", "--layout", "nchw", "--json"
    )


def test_bfloat16_in_place_with_weights_through_a_server(server):
    x = X.astype(BFLOAT16)
    np.save("x.npy", x)
    np.savez("model.npz", weight=X[0], bias=X[1, 0])
    options = (
        "--weight",
        "model.npz:weight",
        "--bias",
        "model.npz:bias",
        "--begin-axis",
        1,
        "--eps",
        0.5,
        "--server",
        server.address,
    )
    normd("run", "layer-norm", "x.npy", "-o", "x.npy", *options)
    ref.check_norm(np.load("x.npy").view(BFLOAT16), x, X[0], X[1, 0], begin_axis=1, eps=0.5)


@pytest.mark.parametrize(("output", "load"), [("out.npz", np.load), ("out.safetensors", safetensors.numpy.load_file)])
def test_ops_with_several_outputs(output, load):
    np.save("dy.npy", X[::-1])
    normd("run", "layer-norm-backward", "x.npy", "--dy", "dy.npy", "-o", output)
    ref.check_gradients(SimpleNamespace(**load(output)), X[::-1], X)
    normd("run", "moments", "x.npy", "--ddof", 1, "-o", output)
    ref.check_moments(SimpleNamespace(**load(output)), X, ddof=1)


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_stats_of_a_folder_and_then_batch_norm(tmp_path, layout):
    images = normal((9, 3, 30, 3), "uint8")
    (tmp_path / "set").mkdir()
    for index, part in enumerate(np.split(images, [2, 2, 5])):
        np.save(tmp_path / "set" / f"{index}.npy", part)
    text = normd("stats", tmp_path / "set", "--layout", layout, "--json")
    stats = SimpleNamespace(**{name: np.array(value) for name, value in json.loads(text).items()})
    ref.check_channel_stats(stats, images, layout)

    (tmp_path / "stats.json").write_text(text, "utf-16")  # as PowerShell redirects it
    normd(
        "run",
        "batch-norm",
        tmp_path / "set" / "3.npy",
        "--stats",
        tmp_path / "stats.json",
        "--layout",
        layout,
        "-o",
        "y.npy",
    )
    ref.check_batch_norm(np.load("y.npy"), images[5:], stats.mean, stats.var, layout=layout)

    *_, label, line = normd("stats", tmp_path / "set", "--layout", layout).splitlines()
    assert "divided by 255" in label
    pasted = json.loads("[" + line.replace("mean=", "").replace("std=", "") + "]")
    np.testing.assert_allclose(pasted, [stats.mean / 255, stats.std / 255], rtol=1e-6)


def test_group_norm_and_an_empty_file():
    normd("run", "group-norm", "x.npy", "--groups", 2, "--layout", "nhwc", "-o", "y.npy")
    ref.check_group_norm(np.load("y.npy"), X, 2, layout="nhwc")
    np.save("x.npy", X[:0])
    normd("run", "rms-norm", "x.npy", "-o", "y.npy")
    assert np.load("y.npy").shape == (0, 4, 10)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run rms-norm missing.npy -o y.npy", "No such file"),
        ("run rms-norm cut.npy -o y.npy", "truncated"),
        ("run rms-norm cut.npz -o y.npy", "truncated"),
        ("run rms-norm cut.safetensors -o y.npy", "truncated"),
        ("run rms-norm objects.npy -o y.npy", "Python objects"),
        ("run rms-norm pickled.npy -o y.npy", "is not a .npy file"),
        ("run rms-norm model.pt -o y.npy", "never loaded"),
        ("run rms-norm two.npz -o y.npy", r"two.npz:NAME from \['a', 'b'\]"),
        ("run rms-norm two.npz:a -o two.npz", "would be lost"),
        ("run rms-norm x.npy -o y.npy --groups 2", "no parameter 'groups'"),
        ("run rms-norm x.npy -o nowhere/y.npy", "cannot write"),
        ("run moments x.npy -o y.npy", "for 2 tensors"),
        ("run batch-norm x.npy -o y.npy", "takes --stats"),
        ("run batch-norm x.npy -o y.npy --stats x.npy", "must have a mean and a var"),
        ("run rms-norm x.npy -o y.npy --tls", "needs --server"),
        ("stats x.npy", r"x.npy: layout is None.*4 channels.*10 channels"),
        ("stats x.npy two.npz:b --layout nchw", "two.npz:b: statistics of 4 channels cannot merge"),
    ],
)
def test_a_refusal_is_one_line_and_leaves_the_output_as_it_was(tmp_path, command, message):
    folder = tmp_path / "my data"
    np.savez("two.npz", a=X, b=X[0])
    np.save("objects.npy", np.array([{}]))
    (folder / "pickled.npy").write_bytes(pickle.dumps(X))
    for suffix, whole in {
        "npy": (folder / "x.npy").read_bytes(),
        "npz": (folder / "two.npz").read_bytes(),
        "safetensors": safetensors.numpy.save({"x": X}),
    }.items():
        (folder / f"cut.{suffix}").write_bytes(whole[:-30])
    (folder / "y.npy").write_text("earlier")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(InvalidArgumentError, match=message) as raised:
        normd(*command.split())
    assert "\n" not in str(raised.value)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_failure_halfway_leaves_the_output_as_it_was(tmp_path, monkeypatch):
    compute, before = run._compute, (tmp_path / "my data" / "x.npy").read_bytes()
    monkeypatch.setattr(
        run,
        "_compute",
        lambda client, plan, piece, arrays: 1 / (piece.start < 100) and compute(client, plan, piece, arrays),
    )
    with pytest.raises(ZeroDivisionError):
        normd("run", "rms-norm", "x.npy", "-o", "x.npy")
    assert [path.read_bytes() for path in (tmp_path / "my data").iterdir()] == [before]
