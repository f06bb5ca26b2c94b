"""A Hugging Face hub on loopback. It answers the requests of the real client, and keeps all that it is sent."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
import transformers.utils.hub

WRITES, READS, SCOPED = "hf_madeUpWriter", "hf_madeUpReader", "hf_madeUpScoped"
SCOPES = [{"entity": {"type": "model", "name": "me/scoped"}, "permissions": ["repo.content.read", "repo.write"]}]
ROLES = {
    WRITES: {"role": "write"},
    READS: {"role": "read"},
    SCOPED: {"role": "fineGrained", "fineGrained": {"global": [], "scoped": SCOPES}},
}
ORGS = [{"name": "team", "roleInOrg": "write"}, {"name": "guests", "roleInOrg": "read"}]
LARGE = (".safetensors", ".gguf", ".bin")
"""As by a new repository's .gitattributes, these go through LFS."""
NAME = r"([\w.-]+/[\w.-]+)"


class Refused(Exception):
    def __init__(self, status, code=""):
        self.status, self.code = status, code


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def blob_id(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


@dataclass
class Repository:
    private: bool
    commits: dict = field(default_factory=dict)
    """The files of each, by its hash."""
    branches: dict = field(default_factory=dict)
    tags: dict = field(default_factory=dict)
    titles: list = field(default_factory=list)

    def files(self, revision="main"):
        return self.commits[self.head(revision)]

    def head(self, revision):
        found = (self.branches | self.tags).get(revision, revision)
        if found not in self.commits:
            raise Refused(404, "RevisionNotFound")
        return found

    def commit(self, files, branch="main", title="by hand"):
        self.titles.append(title)
        self.branches[branch] = blob_id(repr((id(self), self.titles)).encode())
        self.commits[self.branches[branch]] = files
        return self.branches[branch]


class Hub:
    def __init__(self):
        self.address = None
        self.repositories, self.objects = {}, {}
        self.requests = []
        """The method and the name of the handler of each."""
        self.received = []
        """All addresses and bodies, and the files in commits once they are decoded."""
        self.before = {}
        """By a handler's name, what is called before it."""
        self.closing = threading.Event()

    def add(self, name, files=None, private=True):
        self.repositories[name] = Repository(private)
        self.repositories[name].commit({".gitattributes": b"*.safetensors filter=lfs\n"} | (files or {}))
        return self.repositories[name]

    def writes(self):
        return [handler for method, handler in self.requests if method in ("POST", "PUT")]

    def answer(self, method, path, token, body):
        self.received += [path.encode(), body]
        for verbs, pattern, handler in (
            ("GET", "/api/whoami-v2", self.whoami),
            ("POST", "/api/repos/create", self.create),
            ("POST", "/api/validate-yaml", self.validate),
            ("GET", f"/api/models/{NAME}(?:/revision/(.+))?", self.info),
            ("GET", f"/api/models/{NAME}/tree/([^/]+)/?(.*)", self.tree),
            ("GET", f"/api/models/{NAME}/refs", self.refs),
            ("GET", f"/api/models/{NAME}/auth-check/write", self.may_write),
            ("POST", f"/api/models/{NAME}/branch/(.+)", self.branch),
            ("POST", f"/api/models/{NAME}/preupload/(.+)", self.preupload),
            ("POST", rf"/{NAME}\.git/info/lfs/objects/batch", self.batch),
            ("PUT", "/storage/(.+)", self.store),
            ("POST", f"/api/models/{NAME}/commit/(.+)", self.commit),
            ("GET HEAD", f"/{NAME}/resolve/([^/]+)/(.+)", self.download),
        ):
            if method in verbs and (found := re.fullmatch(pattern, urlsplit(path).path)):
                self.requests.append((method, handler.__name__))
                self.before.get(handler.__name__, lambda: None)()
                return handler(token, body, *(part and unquote(part) for part in found.groups()))
        raise Refused(404)

    def readable(self, token, name):
        repository = self.repositories.get(name)
        if repository is None or (repository.private and token not in ROLES):
            raise Refused(404 if token in ROLES else 401, "RepoNotFound")
        return repository

    def require_writer(self, token, name):
        if not ((token == WRITES and name.startswith(("me/", "team/"))) or (token, name) == (SCOPED, "me/scoped")):
            raise Refused(403 if token in ROLES else 401)

    def writable(self, token, name):
        repository = self.readable(token, name)
        self.require_writer(token, name)
        return repository

    def whoami(self, token, _):
        if token not in ROLES:
            raise Refused(401)
        return {"type": "user", "name": "me", "orgs": ORGS, "auth": {"accessToken": ROLES[token]}}

    def create(self, token, body):
        asked = json.loads(body)
        name = f"{asked['organization'] or 'me'}/{asked['name']}"
        self.require_writer(token, name)
        if name in self.repositories:
            raise Refused(409)
        self.add(name, private=asked.get("visibility") == "private" or asked.get("private", False))
        return {"url": f"{self.address}/{name}"}

    def validate(self, _, body):
        huggingface_hub.ModelCard(json.loads(body)["content"])
        return {"errors": [], "warnings": []}

    def info(self, token, _, name, revision):
        repository = self.readable(token, name)
        head = repository.head(revision or "main")
        siblings = [
            {"rfilename": path, "size": len(content), "blobId": blob_id(content)}
            | ({"lfs": {"size": len(content), "sha256": sha256(content), "pointerSize": 130}} if large(path) else {})
            for path, content in repository.files(head).items()
        ]
        return {"id": name, "sha": head, "private": repository.private, "siblings": siblings}

    def tree(self, token, _, name, revision, folder):
        files = self.readable(token, name).files(revision)
        inside = {path: content for path, content in files.items() if not folder or path.startswith(f"{folder}/")}
        if not inside:
            raise Refused(404, "EntryNotFound")
        return [{"type": "file", "path": path, "size": len(one), "oid": blob_id(one)} for path, one in inside.items()]

    def refs(self, token, _, name):
        repository = self.readable(token, name)
        return {"converts": []} | {
            kind: [{"name": ref, "ref": ref, "targetCommit": head} for ref, head in getattr(repository, kind).items()]
            for kind in ("branches", "tags")
        }

    def may_write(self, token, _, name):
        self.writable(token, name)
        return {}

    def branch(self, token, _, name, branch):
        repository = self.writable(token, name)
        repository.branches.setdefault(branch, repository.head("main"))
        return {}

    def preupload(self, token, body, name, revision):
        held = self.writable(token, name).files(revision)
        answers = []
        for path in (file["path"] for file in json.loads(body)["files"]):
            ignored = path.encode() in held.get(".gitignore", b"").split()
            answers.append({"path": path, "uploadMode": "lfs" if large(path) else "regular", "shouldIgnore": ignored})
            if path in held:
                answers[-1]["oid"] = (sha256 if large(path) else blob_id)(held[path])
        return {"files": answers}

    def batch(self, token, body, name):
        self.writable(token, name)
        objects = json.loads(body)["objects"]
        for one in objects:
            if one["oid"] not in self.objects:
                one["actions"] = {"upload": {"href": f"{self.address}/storage/{one['oid']}?signature=signedSecret"}}
        return {"transfer": "basic", "objects": objects}

    def store(self, _, body, oid):
        if sha256(body) != oid:
            raise Refused(400)
        self.objects[oid] = body
        return {}

    def commit(self, token, body, name, branch):
        repository = self.writable(token, name)
        files = dict(repository.files(branch))
        header, *changes = map(json.loads, body.splitlines())
        if header["value"].get("parentCommit") not in (None, repository.head(branch)):
            raise Refused(412)
        for kind, value in ((change["key"], change["value"]) for change in changes):
            if kind == "deletedFile":
                del files[value["path"]]
            else:
                files[value["path"]] = (
                    base64.b64decode(value["content"]) if kind == "file" else self.objects[value["oid"]]
                )
                self.received.append(files[value["path"]])
        head = repository.commit(files, branch, header["value"]["summary"])
        return {"commitUrl": f"{self.address}/{name}/commit/{head}", "commitOid": head}

    def download(self, token, _, name, revision, path):
        repository = self.readable(token, name)
        head = repository.head(revision)
        if path not in repository.files(head):
            raise Refused(404, "EntryNotFound")
        content = repository.files(head)[path]
        return content, {"X-Repo-Commit": head, "ETag": f'"{(sha256 if large(path) else blob_id)(content)}"'}


def large(path):
    return path.endswith(LARGE)


class Handler(BaseHTTPRequestHandler):
    def respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, token = 200, self.headers.get("Authorization", "").removeprefix("Bearer ")
        try:
            answer = self.server.hub.answer(self.command, self.path, token, body)
        except Refused as refusal:
            status, answer = refusal.status, (b'{"error": "refused"}', {"X-Error-Code": refusal.code})
        content, headers = answer if isinstance(answer, tuple) else (json.dumps(answer).encode(), {})
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = respond

    def log_message(self, *_):
        pass


@contextmanager
def serving(home):
    """Makes it the only hub of this process and of new ones, with a made-up token and an empty cache in `home`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, pytest.MonkeyPatch.context() as patch:
        server.hub = hub = Hub()
        hub.address = f"http://127.0.0.1:{server.server_port}"
        # The clients that the libraries keep have the address from their first use.
        for client in (huggingface_hub.hf_api.api, transformers.utils.hub.hf_api()):
            patch.setattr(client, "endpoint", hub.address)
        variables = {"HF_ENDPOINT": hub.address, "HF_HOME": home, "HF_HUB_CACHE": home / "hub", "HF_TOKEN": WRITES}
        for name, value in (variables | {"HF_HUB_DISABLE_XET": 1, "HF_HUB_OFFLINE": 0}).items():
            patch.setenv(name, str(value))
        for name, value in (
            ("ENDPOINT", hub.address),
            ("HUGGINGFACE_CO_URL_TEMPLATE", hub.address + "/{repo_id}/resolve/{revision}/{filename}"),
            ("HF_HUB_CACHE", str(home / "hub")),
            ("HF_HUB_DISABLE_XET", True),
            ("HF_HUB_OFFLINE", False),
        ):
            patch.setattr(huggingface_hub.constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.closing.set()
            for thread in threading.enumerate():
                if thread.name == "seetune-push":  # an upload that was given up would try again during later tests
                    thread.join()
            server.shutdown()
