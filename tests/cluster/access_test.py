"""Keys, tenants and TLS, on each hop."""

import re
import shutil
import socket
import ssl
import subprocess
import time
from types import SimpleNamespace

import grpc
import pytest
from grpc.experimental.session_cache import ssl_session_cache_lru

from tests.cluster.cluster import Coordinator, Valkey, Worker, code_of, free_address
from tests.e2e.harness import Stub, ids, random_ids, refused, sheaf, wait_for

KEYS = {name: f"key-of-{name}-0123456789" for name in ["ann", "bob", "coordinator"]}


def bearer(key):
    return [("authorization", f"Bearer {key}")]


def write_keys(path, keys):
    """As Notepad saves a file."""
    lines = ["\ufeff# tenants", "", *(f"{tenant}\t{key}  # a note" for tenant, key in keys)]
    path.with_suffix(".new").write_text("\r\n".join(lines), encoding="utf-8")
    path.with_suffix(".new").replace(path)
    return path


@pytest.fixture(scope="module")
def keyed(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    (folder / "own").write_text(KEYS["coordinator"] + "\r\n")
    behind, front = (write_keys(folder / name, KEYS.items()) for name in ["behind", "front"])
    options = ["--api-keys", front, "--api-key-file", folder / "own", "--tenant-streams", 1]
    with Worker(model, "--api-keys", behind) as worker, Coordinator([worker], *options) as running:
        yield worker, running, folder


def test_a_call_needs_a_key_but_health_does_not(keyed):
    worker, coordinator, _ = keyed
    for server in worker, coordinator:
        for metadata in None, bearer("wrong"), bearer(""), [("authorization", KEYS["ann"])]:
            with refused("UNAUTHENTICATED"):
                server.api.ListModels(metadata=metadata)
        assert server.api.ListModels(metadata=bearer(KEYS["ann"])).models
        assert server.health() == "SERVING"
        assert "key-of" not in server.log()


def test_sessions_caches_and_caps_are_each_tenants_own(keyed):
    _, coordinator, _ = keyed
    ann, bob = bearer(KEYS["ann"]), bearer(KEYS["bob"])
    prompt = ids(random_ids(100, 0))
    made = [coordinator.api.Prefill(prompt=prompt, metadata=each) for each in (ann, bob, ann)]
    assert [each.cached_tokens for each in made] == [0, 0, 96]
    coordinator.api.Release(session_id=made[0].session_id, metadata=bob)
    with refused("NOT_FOUND"):
        coordinator.api.Prefill(session_id=made[0].session_id, metadata=bob)
    stream = coordinator.unread_stream(session_id=made[0].session_id, metadata=ann)
    next(stream)
    with refused("RESOURCE_EXHAUSTED", "tenant"):
        coordinator.api.Prefill(prompt=prompt, metadata=ann)
    coordinator.api.Prefill(prompt=prompt, metadata=bob)
    stream.cancel()


def test_session_ids_are_random_and_stay_out_of_logs_as_keys_do(keyed):
    worker, coordinator, _ = keyed
    request = {"prompt": ids([2]), "metadata": bearer(KEYS["bob"])}
    made = [coordinator.api.Prefill(**request).session_id for _ in range(64)]
    secrets = [f"{int(each[8:], 16):0128b}" for each in made]
    assert all(set(bits) == {"0", "1"} for bits in zip(*secrets, strict=True))
    log = coordinator.log() + worker.log()
    assert not any(secret in log for secret in [*made, *KEYS.values()])


def test_only_a_worker_takes_a_tenants_name_and_only_from_a_coordinator(keyed):
    worker, coordinator, folder = keyed
    for server, caller in (worker, "ann"), (coordinator, "ann"), (coordinator, "coordinator"):
        with refused("PERMISSION_DENIED"):
            server.api.ListModels(metadata=[*bearer(KEYS[caller]), ("sheaf-tenant", "bob")])
    with refused("PERMISSION_DENIED", "coordinator"):
        worker.connect("sheaf.v1.Cluster").Describe(metadata=bearer(KEYS["ann"]))
    status = ["status", "--server", coordinator.address]
    assert "Bearer" in sheaf(*status, code=1).stderr
    assert "ready: 1 of 1" in sheaf(*status, "--api-key-file", folder / "own").stdout


def test_a_traceparent_reaches_both_logs_if_it_is_one(keyed):
    worker, coordinator, _ = keyed
    trace = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"
    for sent, logged in (trace, trace), (trace.replace("4bf9", "text"), None):
        headers = [*bearer(KEYS["bob"]), ("traceparent", sent), ("x-request-id", sent)]
        coordinator.api.Prefill(prompt=ids([2]), metadata=headers)
        for server in worker, coordinator:
            (line,) = wait_for(lambda s=server, n=sent: s.calls(request_id=n))
            assert line.get("traceparent") == logged


def test_requests_and_tokens_are_counted_and_failures_logged_without_their_text(keyed):
    _, coordinator, _ = keyed
    series = [
        'requests_total{api="grpc",model="tiny",status="OK"}',
        'requests_total{api="grpc",model="",status="NOT_FOUND"}',
        'request_seconds_count{api="grpc",model="tiny"}',
        'tenant_tokens_total{model="tiny",tenant="coordinator",kind="prompt"}',
        'tenant_tokens_total{model="tiny",tenant="coordinator",kind="generated"}',
    ]

    def counts():
        lines = coordinator.get("/metrics")[1].splitlines()
        found = dict(line.rsplit(" ", 1) for line in lines)
        return [int(found.get(f"sheaf_{each}", 0)) for each in series]

    before, key = counts(), bearer(KEYS["coordinator"])
    coordinator.decode(prompt=ids([2, 3, 4]), max_tokens=5, metadata=key)
    started = time.monotonic()
    for _ in range(100):
        with refused("NOT_FOUND"):
            coordinator.api.Tokenize(model="my-secret", metadata=key)
    allowed = 20 + 2 * (time.monotonic() - started)
    assert [a - b for a, b in zip(counts(), before, strict=True)] == [1, 100, 1, 3, 5]
    assert 1 <= len(coordinator.lines(status="NOT_FOUND", tenant="coordinator")) <= allowed
    assert "my-secret" not in coordinator.log() + coordinator.get("/metrics")[1]


def test_loopback_is_never_reached_through_a_proxy(keyed):
    _, coordinator, folder = keyed
    proxy = free_address()
    for address in coordinator.address, coordinator.address.replace("127.0.0.1", "localhost"):
        status = ["status", "--server", address, "--api-key-file", folder / "own"]
        sheaf(*status, https_proxy=f"http://{proxy}", no_proxy="")


def test_a_removed_key_stops_working_whatever_else_is_wrong_with_the_file(keyed):
    _, coordinator, folder = keyed
    key = coordinator.api.Prefill(prompt=ids([2]), metadata=bearer(KEYS["bob"])).session_id

    def use(secret):
        return code_of(lambda: coordinator.api.Prefill(session_id=key, metadata=bearer(secret)))

    renewed = "a-new-key-0123456789"
    write_keys(folder / "front", [("ann", "short"), ("bob", renewed)])
    wait_for(lambda: use(KEYS["bob"]) == "UNAUTHENTICATED")
    assert use(renewed) == "OK" and "line 3" in coordinator.log()
    (folder / "front").write_text(f"bob {renewed}", encoding="utf-16")
    wait_for(lambda: use(renewed) == "UNAUTHENTICATED")
    write_keys(folder / "front", KEYS.items())
    wait_for(lambda: use(KEYS["bob"]) == "OK")


class Authority:
    def __init__(self, folder, name="ca", parent=None):
        self._folder = folder
        self.path, self._key = self._request(name, *(parent._signing() if parent else []))

    def _signing(self):
        return ["-CA", self.path, "-CAkey", self._key]

    def _request(self, name, *options):
        paths = [self._folder / f"{name}.{kind}" for kind in ["crt", "key"]]
        command = ["openssl", "req", "-x509", "-noenc", "-newkey", "ec", "-subj", f"/CN={name}"]
        command += ["-pkeyopt", "ec_paramgen_curve:P-256", "-out", paths[0], "-keyout", paths[1]]
        subprocess.run([*command, *options], check=True, capture_output=True)
        return paths

    def issue(self, name, host="127.0.0.1"):
        extensions = [f"subjectAltName=IP:{host},DNS:localhost", "basicConstraints=CA:FALSE"]
        options = [word for each in extensions for word in ("-addext", each)]
        return self._request(name, *self._signing(), *options)


class SecureWorker(Worker):
    def connect(self):
        return None


class SecureCoordinator(Coordinator):
    def connect(self, authority=None, pair=(), options=()):
        if not authority:
            return None
        certificate, key = [path.read_bytes() for path in pair] or [None, None]
        credentials = grpc.ssl_channel_credentials(authority.path.read_bytes(), key, certificate)
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1), *options]
        self._channels.append(grpc.secure_channel(self.address, credentials, options))
        return Stub(self._channels[-1], "sheaf.v1.Inference")


def serving(pair, authority):
    return ["--tls-cert", pair[0], "--tls-key", pair[1], "--tls-client-ca", authority.path]


def calling(pair, authority):
    return ["--tls-client-cert", pair[0], "--tls-client-key", pair[1], "--tls-ca", authority.path]


def test_tls_on_each_hop(model, tmp_path, tmp_path_factory):
    authority, stranger = Authority(tmp_path), Authority(tmp_path_factory.mktemp("stranger"))
    own, behind, ann = map(authority.issue, ["coordinator", "worker", "ann"])
    address = free_address()
    pair = authority.issue("valkey", address.split(":")[0])
    secure = ["--tls-cert-file", pair[0], "--tls-key-file", pair[1], "--tls-auth-clients", "no"]
    secure += ["--requirepass", "p@ss"]
    with (
        Valkey(tmp_path, *secure, port_option="--tls-port", address=address) as valkey,
        SecureWorker(model, *serving(behind, authority)) as worker,
    ):
        store = ["--store", f"'valkeys://:p%40ss@{valkey.address}'\r\n"]
        options = [*serving(own, authority), *calling(own, authority), *store]
        with SecureCoordinator([worker], *options, "--store-ca", authority.path) as coordinator:
            assert coordinator.connect(authority, ann).Prefill(prompt=ids([2, 3])).length == 2
            api, prompt = coordinator.connect(authority, ann), random_ids(8000, 0)
            key = api.Prefill(prompt=ids([2])).session_id
            for length in 8001, 16001:  # many TLS records, each way
                more = {"session_id": key, "prompt": ids(prompt), "max_tokens": 0}
                assert list(api.Decode(**more))[-1].length == length
            assert wait_for(worker.calls)[0]["tenant"] == "ann"
            for pair in (), stranger.issue("ann"):
                with refused("UNAVAILABLE"):
                    coordinator.connect(authority, pair)
            generate = ["generate", "--server", coordinator.address, "--max-tokens", 2, "rain"]
            sheaf(*generate, *calling(ann, authority))
            sheaf(*generate, code=1)
            pasted = tmp_path / "pasted.crt"
            pasted.write_text(authority.path.read_text().replace("\n", "\u00a0\r    "), "utf-8")
            bench = ["bench", f"--url=https://{coordinator.http}", "--prompt-tokens", 8]
            sheaf(*bench, "--max-tokens", 1, *calling(ann, SimpleNamespace(path=pasted)))

            def offered():
                context = ssl.create_default_context(cafile=authority.path)
                context.verify_flags &= ~ssl.VERIFY_X509_STRICT
                context.load_cert_chain(*ann)
                host, port = coordinator.address.split(":")
                with context.wrap_socket(socket.socket(), server_hostname=host) as secured:
                    secured.connect((host, int(port)))
                    return secured.getpeercert()["serialNumber"]

            before = offered()
            authority.issue("coordinator")
            wait_for(lambda: offered() != before)

        trusted = shutil.copy(stranger.path, tmp_path / "trusted.crt")
        with SecureCoordinator([worker], *options, "--store-ca", trusted) as coordinator:
            api = coordinator.connect(authority, ann)
            with refused("UNAVAILABLE", "certificate"):
                api.Prefill(prompt=ids([2, 3]))
            shutil.copy(authority.path, trusted)
            wait_for(lambda: code_of(lambda: api.Prefill(prompt=ids([2, 3]))) == "OK")
        with Coordinator([worker], *calling(ann, authority), ready=False) as impostor:
            wait_for(lambda: "key or certificate of the tenant" in impostor.log())
        with Coordinator([worker], *calling(own, stranger), ready=False) as doubter:
            wait_for(lambda: doubter.metric("workers_known"))
            wait_for(
                lambda: "handshake failed" in sheaf("status", "--server", doubter.address).stdout
            )


def test_a_removed_authority_is_worth_nothing_on_an_open_connection(tmp_path):
    kept, removed = Authority(tmp_path, "kept"), Authority(tmp_path, "removed")
    branch = Authority(tmp_path, "branch", parent=kept)
    own, ann, bob = kept.issue("server"), branch.issue("ann"), removed.issue("bob")
    ann[0].write_text(ann[0].read_text() + branch.path.read_text())
    trusted = tmp_path / "trusted.crt"
    trusted.write_text(kept.path.read_text() + removed.path.read_text())
    options = ["--tls-cert", own[0], "--tls-key", own[1], "--tls-client-ca", trusted]
    nobody = SimpleNamespace(address="127.0.0.1:0")
    with SecureCoordinator([nobody], *options, ready=False) as server:
        resuming = [("grpc.ssl_session_cache", ssl_session_cache_lru(1))]
        resuming += [("grpc.ssl_target_name_override", "localhost")]
        server.connect(kept, ann, resuming)  # The next connection sends no chain.
        callers = [server.connect(kept, ann, resuming), server.connect(kept, bob)]

        def admitted():
            return [code_of(each.ListModels) != "UNAUTHENTICATED" for each in callers]

        assert admitted() == [True, True]
        damaged = removed.path.read_text().replace("\n", "\n!", 2)
        trusted.write_text(damaged + kept.path.read_text())
        own[1].write_text("a typo")
        wait_for(lambda: admitted() == [True, False])
        assert "trusted.crt: line 1: this PEM certificate is damaged" in server.log()
        trusted.write_text("")
        wait_for(lambda: admitted() == [False, False])


@pytest.mark.parametrize(("command", "ports"), [("serve", 4), ("worker", 3), ("coordinator", 3)])
def test_every_port_is_on_loopback_by_default(command, ports):
    listed = re.findall(r"--\S+ ADDR .*\(default: (\S+):\d+\)", sheaf(command, "--help").stdout)
    assert listed == ["127.0.0.1"] * ports


def test_unsafe_or_broken_settings_stop_the_start(tmp_path):
    def failure(*options):
        ports = ["--admin", "127.0.0.1:0", "--listen", "127.0.0.1:0"]
        return sheaf("coordinator", "--workers", "127.0.0.1:0", *ports, *options, code=1).stderr

    authority = Authority(tmp_path)
    one, other = authority.issue("one"), authority.issue("other")
    assert "--api-keys" in failure("--listen", "0.0.0.0:0")
    assert "--api-keys" in failure(
        "--listen", "0.0.0.0:0", "--tls-cert", one[0], "--tls-key", one[1]
    )
    assert "--api-keys" in failure("--http", "0.0.0.0:0")
    assert "is not the unencrypted PEM key" in failure("--tls-cert", one[0], "--tls-key", other[1])
    assert "cannot read" in failure("--api-keys", tmp_path / "missing")
    twice = write_keys(tmp_path / "keys", [("ann", KEYS["ann"]), ("bob", KEYS["ann"])])
    said = failure("--api-keys", twice)
    assert "line 4" in said and KEYS["ann"] not in said
    assert "there is no key" in failure("--api-keys", write_keys(tmp_path / "keys", []))
