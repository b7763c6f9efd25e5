"""TLS, client certificates and tokens."""

import subprocess
import sys
from types import SimpleNamespace

import grpc
import pytest
import trustme

from normd.cli.processes import ServerProcess
from normd.client import TLS, Client, InvalidArgumentError, UnauthenticatedError, UnavailableError
from normd.v1.normd_pb2_grpc import NormServiceStub
from normd.wire.tokens import parse_tokens
from tests import reference as ref
from tests.server.stubs import compute
from tests.servers import eventually, refusal

X = ref.normal((700, 1000))


def issue(authority, folder, name):
    certificate = authority.issue_cert("normd.test")
    certificate.cert_chain_pems[0].write_to_path(folder / f"{name}.crt")
    certificate.private_key_pem.write_to_path(folder / f"{name}.key")


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("access"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.crt")
    for name in ("server", "client"):
        issue(authority, folder, name)
    (folder / "tokens").write_text("first\nsecond\n")
    files = {"tls-cert": "server.crt", "tls-key": "server.key", "tls-client-ca": "ca.crt", "token-file": "tokens"}
    options = [f"--{option}={folder / name}" for option, name in files.items()]
    with ServerProcess("--device", "cpu", "--workers", "1", "--listen", f"unix:{folder}/s", *options) as server:
        tls = TLS(folder / "ca.crt", folder / "client.crt", folder / "client.key", "normd.test")
        yield SimpleNamespace(
            address=server.address, unix=server.addresses[1], folder=folder, tls=tls, authority=authority
        )


def works(client):
    ref.check_norm(client.layer_norm(X), X)
    ref.check_norm(client.layer_norm(X[0]), X[0])
    return True


def test_the_right_credentials_pass(guarded):
    assert works(Client(guarded.address, token="second", tls=guarded.tls))
    assert works(Client(guarded.unix, token="first"))
    files = {"token-file": "tokens", "tls-ca": "ca.crt", "tls-cert": "client.crt", "tls-key": "client.key"}
    options = [f"--{option}={guarded.folder / name}" for option, name in files.items()]
    subprocess.run(
        [
            sys.executable,
            "-m",
            "normd.cli",
            "info",
            "--server",
            guarded.address,
            "--tls-server-name=normd.test",
            *options,
        ],
        check=True,
    )


@pytest.mark.parametrize("token", [None, "firs", "firstt", "Bearer"])
def test_every_method_needs_the_token(guarded, token):
    for client in (Client(guarded.address, token=token, tls=guarded.tls), Client(guarded.unix, token=token)):
        for call in (
            client.info,
            lambda client=client: client.layer_norm(X),
            lambda client=client: client.layer_norm(X[0]),
        ):
            with pytest.raises(UnauthenticatedError):
                call()
    with grpc.insecure_channel(guarded.unix) as channel, pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
        compute(NormServiceStub(channel), "layer_norm", {"x": X[0]})


def test_the_wrong_tls_does_not_connect(guarded, tmp_path):
    issue(trustme.CA(), tmp_path, "stranger")
    ca, cert, key = guarded.tls.ca, guarded.tls.cert, guarded.tls.key
    stranger = TLS(ca, tmp_path / "stranger.crt", tmp_path / "stranger.key", "normd.test")
    for tls in (None, True, TLS(ca, server_name="normd.test"), TLS(ca, cert, key, "other.test"), stranger):
        with pytest.raises(UnavailableError):
            Client(guarded.address, token="first", tls=tls).info()


def test_tokens_are_reread(guarded):
    tokens = guarded.folder / "tokens"
    kept, withdrawn = (Client(guarded.address, token=token, tls=guarded.tls) for token in ("first", "second"))
    assert works(withdrawn)
    try:
        tokens.write_text("")  # as an editor leaves it for a moment
        assert works(kept)
        tokens.write_text("first\nthird\n")
        assert works(Client(guarded.address, token="third", tls=guarded.tls))

        def is_refused():
            assert works(kept)
            try:
                return not works(withdrawn)
            except UnauthenticatedError:
                return True

        eventually(is_refused)
    finally:
        tokens.write_text("first\nsecond\n")


def test_certificates_are_reread(guarded):
    connected, renewed = Client(guarded.address, token="first", tls=guarded.tls), trustme.CA()
    assert works(connected)
    try:
        (guarded.folder / "server.key").write_text("half written")
        assert works(Client(guarded.address, token="first", tls=guarded.tls))
        issue(renewed, guarded.folder, "server")
        assert works(
            Client(
                guarded.address,
                token="first",
                tls=TLS(renewed.cert_pem.bytes(), guarded.tls.cert, guarded.tls.key, "normd.test"),
            )
        )
        assert works(connected)
    finally:
        issue(guarded.authority, guarded.folder, "server")


def test_unusable_settings_refuse_to_start(guarded, tmp_path):
    (tmp_path / "empty").write_text("\n")
    cert, key, tokens = (str(guarded.folder / name) for name in ("server.crt", "server.key", "tokens"))
    assert "is empty" in refusal("--token-file", str(tmp_path / "empty"))
    assert "go together" in refusal("--tls-cert", cert)
    assert "cannot use" in refusal("--tls-cert", cert, "--tls-key", str(guarded.tls.key))
    for half in ([], ["--token-file", tokens], ["--tls-cert", cert, "--tls-key", key]):
        assert "--insecure" in refusal("--listen", "0.0.0.0:0", *half)


@pytest.mark.parametrize(
    "target", ["gpu.test:7411", "dns:///gpu.test:7411", "localhost.test:1", "dns://ns.test/localhost:1"]
)
def test_a_token_is_never_sent_in_clear_to_another_host(target):
    with pytest.raises(InvalidArgumentError, match="in clear"):
        Client(target, token="secret")  # which connects to nothing


def test_a_token_file_as_people_save_it():
    assert parse_tokens(b"\xef\xbb\xbfone \r\n\r\n two", "the file") == ["one", "two"]
    with pytest.raises(InvalidArgumentError, match="line 2 of the file") as raised:
        parse_tokens(b"one\nmy secret\n", "the file")
    assert "secret" not in str(raised.value)


def test_the_inference_protocol_needs_the_token_too(guarded):
    triton = pytest.importorskip("tritonclient.grpc")
    inputs, errors = [triton.InferInput("x", [1000], "FP32").set_data_from_numpy(X[0])], []
    with triton.InferenceServerClient(guarded.unix) as stock:
        with pytest.raises(triton.InferenceServerException, match="UNAUTHENTICATED"):
            stock.infer("layer_norm", inputs)
        ref.check_norm(stock.infer("layer_norm", inputs, headers={"authorization": "Bearer first"}).as_numpy("y"), X[0])
        stock.start_stream(lambda result, error: errors.append(error))
        stock.async_stream_infer("layer_norm", inputs)
    assert "UNAUTHENTICATED" in str(errors[0])
