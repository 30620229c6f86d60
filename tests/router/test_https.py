"""HTTPS, with certificates that `openssl` makes."""

import ssl
import subprocess

import openai
import pytest

from tests.support.clusters import start_cluster
from tests.support.plain_http import send
from tests.support.programs import require
from twostroke.cluster.errors import UserError
from twostroke.router.main import _tls_context


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    for command in (
        "genpkey -algorithm ed25519 -out other.pem",
        "genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out key.pem",
        "pkey -in key.pem -aes128 -passout pass:sesame -out locked.pem",
        "req -x509 -key key.pem -subj /CN=test -addext subjectAltName=IP:127.0.0.1 -out cert.pem",
        "x509 -in cert.pem -outform der -out cert.der",
    ):
        subprocess.run([require("openssl"), *command.split()], cwd=folder, check=True, capture_output=True)
    both = (folder / "key.pem").read_bytes() + (folder / "cert.pem").read_bytes()
    (folder / "both.pem").write_bytes(both)
    (folder / "windows.pem").write_bytes(b"\xef\xbb\xbf" + both.replace(b"\n", b"\r\n"))
    return folder


def test_a_cluster_streams_over_https(tiny_model, files):
    settings = {"ssl_certfile": files / "cert.pem", "ssl_keyfile": files / "key.pem", "served_model_name": "tiny"}
    with start_cluster(tiny_model, prefill=0, draft="none", **settings) as cluster:
        assert cluster.url.startswith("https://") and cluster.url in cluster.log()
        with pytest.raises(OSError):
            send(cluster.url, "/health")  # as plain HTTP
        with cluster.client() as wary, pytest.raises(openai.APIConnectionError):
            wary.models.list()
        trusting = openai.DefaultHttpxClient(verify=ssl.create_default_context(cafile=files / "cert.pem"))
        with cluster.client(http_client=trusting) as client:
            fields = {"model": "tiny", "input": "Hi", "temperature": 0, "extra_body": {"ignore_eos": True}}
            *_, last = client.responses.create(stream=True, max_output_tokens=20, **fields)
            assert last.response.output_text == client.responses.create(max_output_tokens=20, **fields).output_text
        assert "Traceback" not in cluster.log()


@pytest.mark.parametrize("name", ["both.pem", "windows.pem"])
def test_one_file_may_hold_both(files, name):
    assert _tls_context(str(files / name), None).minimum_version >= ssl.TLSVersion.TLSv1_2


@pytest.mark.parametrize(
    ("certificate", "key", "message"),
    [
        ("absent.pem", "key.pem", "--ssl-certfile absent.pem: No such file"),
        ("cert.pem", "absent.pem", "--ssl-keyfile absent.pem: No such file"),
        ("key.pem", "cert.pem", "--ssl-certfile key.pem: it holds no certificate"),
        ("cert.der", "key.pem", "--ssl-certfile cert.der: it holds no certificate in PEM form"),
        ("cert.pem", None, "no private key in PEM form; give --ssl-keyfile"),
        ("cert.pem", "other.pem", "--ssl-keyfile other.pem: its key is not that of the certificate"),
        ("cert.pem", "locked.pem", "--ssl-keyfile locked.pem: the key is encrypted"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(files, monkeypatch, certificate, key, message):
    monkeypatch.chdir(files)
    with pytest.raises(UserError, match=message):
        _tls_context(certificate, key)
