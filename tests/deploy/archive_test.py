"""The archive, unpacked where there is no toolchain and no checkout."""

import json
import os
import pty
import re
import ssl
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import httpx
import pytest

from tests.deploy.helm import run
from tests.deploy.image import sandbox
from tests.e2e.harness import sheaf

HOME = "/some where/else"
PROGRAM = f"{HOME}/bin/sheaf"
GLIBC = {"libc", "libm", "libdl", "librt", "libpthread", "libresolv", "libutil"}
GREEDY = ["Once upon", "--temperature", 0, "--max-tokens", 16, "--ignore-eos"]


@pytest.fixture
def inside(unpacked, model):
    def words(mounts=None, **variables):
        usual = {"PATH": "/usr/bin:/bin", "SHEAF_DEVICES": "cpu", "OMP_WAIT_POLICY": "passive"}
        return sandbox({HOME: unpacked, "/tiny": model, **(mounts or {})}, usual | variables)

    return words


def test_it_serves_a_model(inside, model):
    ports = [f"--{name}=127.0.0.1:0" for name in ["listen", "admin", "http"]]
    command = [*inside(), PROGRAM, "serve", "/tiny", "--kv-tokens=4096", *ports]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            hint = next(line for line in server.stdout if "/v1/" in line)
            url = re.search("http.*/v1/", hint)[0] + "completions"
            request = {"prompt": "Once upon", "temperature": 0, "ignore_eos": True}
            reply = httpx.post(url, json=request, trust_env=False, timeout=60).json()
        finally:
            server.kill()
    assert reply["usage"]["completion_tokens"] == 16
    expected = json.loads(sheaf("generate", model, *GREEDY, "--json").stdout)
    assert reply["choices"][0]["text"] == expected["text"]


def test_it_starts_ranks_through_a_link(inside, model, tmp_path):
    (tmp_path / "sheaf").symlink_to(PROGRAM)
    words = ["generate", "--devices=cpu,cpu", "--json", "/tiny", *GREEDY]
    reply = json.loads(run(*inside({"/links": tmp_path}), "/links/sheaf", *words))
    expected = json.loads(sheaf("generate", model, *GREEDY, "--json").stdout)
    assert reply["tokens"] == expected["tokens"]


def test_its_chat_knows_the_terminal(inside):
    screen, terminal = pty.openpty()
    command = [*inside(TERM="xterm-256color"), PROGRAM, "chat", "/tiny"]
    with subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal) as chat:
        os.close(terminal)
        shown = b""
        while b"> " not in shown:
            shown += os.read(screen, 999)
        chat.kill()
    os.close(screen)
    assert b"dumb terminal" not in shown


def test_only_the_c_library_comes_from_the_machine(inside):
    listing = run(*inside(LD_TRACE_LOADED_OBJECTS="1"), f"{HOME}/libexec/sheaf")
    found = dict(re.findall(r"(\S+?)\.so\S* => (.*)", listing))
    assert {name for name, path in found.items() if not path.startswith(HOME)} <= GLIBC
    assert {"libgrpc", "libcurl", "libstdc++"} <= found.keys()


def test_no_file_names_the_toolchain(unpacked):
    toolchains = bytes(Path(sys.prefix).parent)
    files = [path for path in unpacked.rglob("*") if path.is_file()]
    assert [path.name for path in files if toolchains in path.read_bytes()] == []


class NothingHere(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(404)


@pytest.fixture
def tls_server(tmp_path):
    """Its URL and its certificate."""
    certificate, key = tmp_path / "tls.crt", tmp_path / "tls.key"
    names = ["-subj", "/CN=hub", "-addext", "subjectAltName=IP:127.0.0.1"]
    run("openssl", "req", "-x509", "-noenc", *names, "-out", certificate, "-keyout", key)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with HTTPServer(("127.0.0.1", 0), NothingHere) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"https://127.0.0.1:{server.server_port}", certificate
        server.shutdown()


def test_it_trusts_its_own_certificates_or_those_named(inside, unpacked, tls_server):
    url, certificate = tls_server
    assert (unpacked / "share/cacert.pem").read_text().count("BEGIN CERTIFICATE") > 100
    for words in ["inspect", "owner/model"], ["bench", "--url", url]:
        complaints = [
            run(*inside(mounts, HF_ENDPOINT=url, **variables), PROGRAM, *words, fails=True)
            for mounts, variables in [
                ({}, {}),
                ({f"{HOME}/share/cacert.pem": certificate}, {}),
                ({"/ours.pem": certificate}, {"SSL_CERT_FILE": "/ours.pem"}),
            ]
        ]
        assert ["certificate" in each for each in complaints] == [True, False, False], complaints
        assert "404" in complaints[1] and "404" in complaints[2]


def test_it_holds_the_protos_and_the_licences(unpacked):
    assert "service Inference" in (unpacked / "proto/sheaf/v1/inference.proto").read_text()
    assert "Apache License" in (unpacked / "LICENSE").read_text()
    licensed = {each.name for each in unpacked.glob("licenses/*/") if any(each.iterdir())}
    assert {"libgrpc", "openssl", "libstdcxx", "icu", "libdeflate", "ca-certificates"} <= licensed
    assert {"libpng", "libjpeg-turbo", "libwebp-base", "giflib", "libexif"} <= licensed
    assert re.search(r"^openssl-3.*Apache", (unpacked / "licenses/packages.txt").read_text(), re.M)
