"""A Hugging Face hub on loopback, with one repository and a second server for its large files."""

import hashlib
import json
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

REPO = "owner/model"
PAGE_SIZE = 4


class Request(NamedTuple):
    is_storage: bool
    path: str
    authorization: str | None
    range: str | None


def git_hash(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def is_large(name):
    return name.endswith((".safetensors", ".gguf"))


class MockHub:
    def __init__(self, host="127.0.0.1", storage_host="127.0.0.2"):
        self.commits = {}
        self.refs = {}
        self.requests = []
        self.faults = defaultdict(list)  # by file name or "API": what spoils each next request
        self.entry_changes = {}  # by file name
        self.gate = None  # the token that downloads need
        self.servers = [ThreadingHTTPServer((name, 0), Handler) for name in (host, storage_host)]
        for server in self.servers:
            server.hub = self
            threading.Thread(target=server.serve_forever, args=[0.01]).start()
        self.url = f"http://{host}:{self.servers[0].server_port}"
        self.storage_url = f"http://{storage_host}:{self.servers[1].server_port}"

    def close(self):
        for server in self.servers:
            server.shutdown()
            server.server_close()

    def publish(self, files, ref="main"):
        commit = git_hash(repr(files).encode())
        self.commits[commit] = files
        self.refs[ref] = self.refs[commit] = commit
        return commit

    def entry(self, name, data):
        entry = {"type": "file", "path": name, "size": len(data), "oid": git_hash(data)}
        if is_large(name):
            sha256 = hashlib.sha256(data).hexdigest()
            entry["lfs"] = {"oid": sha256, "size": len(data), "pointerSize": 130}
        return entry | self.entry_changes.get(name, {})

    def ranges(self, name):
        """The Range header of each download of a large file."""
        return [r.range for r in self.requests if r.is_storage and r.path.endswith(name)]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, code, body=b"", headers=None, cut=False):
        self.send_response(code)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if cut else body)

    def do_GET(self):
        hub, path = self.server.hub, urlsplit(self.path).path
        is_storage = self.server is hub.servers[1]
        hub.requests.append(
            Request(is_storage, unquote(path), self.headers["Authorization"], self.headers["Range"])
        )
        _, found, rest = path.partition(f"/{REPO}/")
        if not found:
            return self.reply(401, headers={"X-Error-Code": "RepoNotFound"})
        action, revision, *name = (unquote(part) for part in rest.split("/", 2))
        if not (commit := hub.refs.get(revision)):
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        if action == "revision" and hub.faults["API"]:
            return self.reply(429, headers=hub.faults["API"].pop(0))
        if action == "revision":
            return self.reply(200, json.dumps({"id": REPO, "sha": commit}).encode())
        if action == "tree":
            return self.list_files(hub, commit)
        if is_storage:
            return self.send_file(hub, commit, name[0], {})
        return self.resolve(hub, commit, name[0])

    do_HEAD = do_GET

    def list_files(self, hub, commit):
        url = urlsplit(self.path)
        start = int(parse_qs(url.query).get("cursor", [0])[0])
        end = start + PAGE_SIZE
        entries = [hub.entry(*file) for file in hub.commits[commit].items()]
        entries.append({"type": "directory", "path": "onnx", "oid": commit, "size": 0})
        link = {"Link": f'<{hub.url}{url.path}?cursor={end}>; rel="next"'}
        self.reply(200, json.dumps(entries[start:end]).encode(), link if entries[end:] else {})

    def resolve(self, hub, commit, name):
        if hub.gate and self.headers["Authorization"] != f"Bearer {hub.gate}":
            return self.reply(401, headers={"X-Error-Code": "GatedRepo"})
        entry = hub.entry(name, hub.commits[commit][name])
        headers = {"X-Repo-Commit": commit, "ETag": f'"{entry["oid"]}"'}
        if not is_large(name):
            return self.send_file(hub, commit, name, headers)
        headers["X-Linked-Etag"] = f'"{entry["lfs"]["oid"]}"'
        headers["X-Linked-Size"] = entry["size"]
        return self.reply(302, headers=headers | {"Location": hub.storage_url + self.path})

    def send_file(self, hub, commit, name, headers):
        data = hub.commits[commit][name]
        fault = hub.faults[name].pop(0) if hub.faults[name] else None
        if isinstance(fault, int):
            return self.reply(fault)
        if isinstance(fault, dict):
            return self.reply(429, headers=fault)
        data = {"corrupt": data[::-1], "longer": data + b"more"}.get(fault, data)
        if not self.headers["Range"] or fault == "no ranges":
            return self.reply(200, data, headers, cut=fault == "cut")
        first, last = self.headers["Range"].removeprefix("bytes=").split("-")
        start, end = int(first), int(last or len(data) - 1)
        headers["Content-Range"] = f"bytes {start}-{end}/{len(data)}"
        return self.reply(206, data[start : end + 1], headers, cut=fault == "cut")
