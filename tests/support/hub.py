"""A hub on loopback, whose branches a test can move."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

NAME = "maker/tiny"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.branches, self.requests = {}, {}, []

    def push(self, folder, branch="main"):
        """Returns the commit."""
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit] = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.branches[branch] = commit
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(path)
        parts = path.removeprefix("/api/models").removeprefix(f"/{NAME}").split("/")[1:]
        kind, revision, name = [*parts, "", "", ""][:3]
        commit = hub.branches.get(revision or "main", revision)
        if commit not in hub.commits:
            return self._reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        headers = {"X-Repo-Commit": commit}
        if kind == "resolve" and name in hub.commits[commit]:
            body = hub.commits[commit][name]
            return self._reply(200, body, headers | {"ETag": hashlib.sha1(body).hexdigest()})
        if kind in ("", "revision"):
            return self._reply(200, json.dumps({"id": NAME, "sha": commit}).encode(), headers)
        if kind == "tree" and not name:
            files = [
                {"type": "file", "path": each, "size": len(body), "oid": "0"}
                for each, body in hub.commits[commit].items()
            ]
            return self._reply(200, json.dumps(files).encode(), headers)
        return self._reply(404, b"", headers | {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def _reply(self, status, body, headers):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass
