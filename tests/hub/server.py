"""A small Hugging Face Hub on the loopback address: one dataset, with revisions, LFS uploads and pull requests."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

REPO = "team/records"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def reset(self):
        self.refs, self.commits, self.blobs = {}, {}, {}
        self.received = []  # the method, path and body of every request about the dataset
        self.tokens = {"read": None, "write": {"writer"}}  # None lets everyone in
        self.faults = {}  # an HTTP status or "cut", by a pattern for "METHOD path"
        self.commit("main", {"README.md": b"Records."})

    def commit(self, ref, files):
        sha = hashlib.sha1(repr((len(self.commits), sorted(files))).encode()).hexdigest()
        self.commits[sha], self.refs[ref] = files, sha
        return sha

    def files(self, revision="main"):
        return self.commits[self.refs.get(revision, revision)]

    def merge(self, number):
        return self.commit("main", self.files() | self.files(f"refs/pr/{number}"))


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, content=b"", status=200, **headers):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if self.cut else body)

    def serve(self):
        hub, url, self.cut = self.server, urlsplit(self.path), False
        self.body, self.query = self.rfile.read(int(self.headers.get("Content-Length", 0))), parse_qs(url.query)
        if url.path.startswith(("/api/datasets/", "/datasets/", "/blobs/")):
            hub.received.append((self.command, url.path, self.body))
        for pattern, fault in hub.faults.items():
            if re.search(pattern, f"{self.command} {url.path}"):
                if fault != "cut":
                    return self.reply({"error": "Not now."}, fault, Retry_After=0)
                if self.command != "GET":
                    return None
                self.cut = True
        if url.path.startswith("/blobs/"):
            hub.blobs[url.path.removeprefix("/blobs/")] = self.body
            return self.reply()
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        allowed = hub.tokens["write" if self.command == "POST" else "read"]
        if allowed is not None and token not in allowed:
            return self.reply({"error": "No access."}, 403 if token else 401)
        for pattern, action in (
            (f"/api/datasets/{REPO}(?:/revision/(.+))?", self.describe),
            (f"/datasets/{REPO}/resolve/([^/]+)/(.+)", self.resolve),
            (f"/api/datasets/{REPO}/preupload/main", self.preupload),
            (f"/datasets/{REPO}.git/info/lfs/objects/batch", self.batch),
            (f"/api/datasets/{REPO}/commit/main", self.propose),
        ):
            if found := re.fullmatch(pattern, url.path):
                return action(*(unquote(part or "main") for part in found.groups()))
        return self.reply({"error": "Not found."}, 404, X_Error_Code="RepoNotFound")

    do_GET = do_HEAD = do_POST = do_PUT = serve

    def describe(self, revision):
        sha = self.server.refs.get(revision, revision)
        if sha not in self.server.commits:
            return self.reply({"error": "Invalid rev id."}, 404, X_Error_Code="RevisionNotFound")
        siblings = [{"rfilename": name, "size": len(data)} for name, data in self.server.files(sha).items()]
        return self.reply({"id": REPO, "sha": sha, "siblings": siblings})

    def resolve(self, sha, name):
        data = self.server.files(sha)[name]
        start = int(re.match(r"bytes=(\d+)", self.headers.get("Range", "bytes=0"))[1])
        part = {"Content_Range": f"bytes {start}-{len(data) - 1}/{len(data)}"} if start else {}
        etag = f'"{hashlib.sha256(data).hexdigest()}"'
        self.reply(data[start:], 206 if start else 200, ETag=etag, X_Repo_Commit=sha, **part)

    def preupload(self):
        oids = {name: hashlib.sha256(data).hexdigest() for name, data in self.server.files().items()}
        names = [file["path"] for file in json.loads(self.body)["files"]]
        self.reply(
            {"files": [{"path": n, "uploadMode": "lfs", "shouldIgnore": False, "oid": oids.get(n)} for n in names]}
        )

    def batch(self):
        objects = json.loads(self.body)["objects"]
        for item in objects:
            item["actions"] = {"upload": {"href": f"{self.server.url}/blobs/{item['oid']}"}}
        self.reply({"transfer": "basic", "objects": objects})

    def propose(self):
        hub, files = self.server, dict(self.server.files())
        for line in map(json.loads, self.body.splitlines()):
            if line["key"] != "header":
                file = line["value"]
                files[file["path"]] = hub.blobs[file["oid"]] if "oid" in file else base64.b64decode(file["content"])
        number = len(hub.refs)
        sha = hub.commit(f"refs/pr/{number}" if "create_pr" in self.query else "main", files)
        home = f"{hub.url}/datasets/{REPO}"
        self.reply(
            {"commitOid": sha, "commitUrl": f"{home}/commit/{sha}", "pullRequestUrl": f"{home}/discussions/{number}"}
        )
