"""A minimal Hugging Face Hub server on the loopback interface, for testing with the real client."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import yaml

TOKEN = "hf_loopbacktoken"
LICENSES = ("apache-2.0", "mit", "cc-by-4.0", "cc-by-nc-4.0", "other", "unknown")


class LoopbackHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.objects = {}, {}
        self.faults = {}
        """By file name, a stack of faults to inject, one per download: error, flip, truncate or drop."""
        self.route_errors = {}
        """By URL substring, the HTTP status and error message to return."""
        self.transient_errors = {}
        """By URL substring, a stack of faults to inject, one per request: a status with an HTML body and
        `retry_after`, "drop" to close the connection, or "lose" to process the request without a response."""
        self.before_commit = lambda: None
        self.role, self.retry_after = "write", 30
        # A short poll interval, because shutdown() waits for the next poll.
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def add_commit(self, name, files, private=False, gated=False):
        """Commit `files`, and return the commit hash. A content of None deletes the file."""
        repo = self.repos.setdefault(name, {"private": private, "gated": gated, "commits": {}})
        commit = hashlib.sha1(f"{name}{len(repo['commits'])}".encode()).hexdigest()
        files = repo["commits"].get(self.get_head(name), {}) | files
        repo["commits"][commit] = {path: content for path, content in files.items() if content is not None}
        return commit

    def get_files(self, name):
        """Return the files of the latest commit, without the .gitattributes that each created repository has."""
        files = self.repos[name]["commits"].get(self.get_head(name), {})
        return {path: content for path, content in files.items() if path != ".gitattributes"}

    def get_head(self, name):
        return next(reversed(self.repos[name]["commits"]), None)


def is_lfs_file(filename):
    return filename.endswith(".safetensors")


def compute_oid(filename, content):
    if is_lfs_file(filename):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()


class RequestHandler(BaseHTTPRequestHandler):
    loses_response = False

    def log_message(self, *_):
        pass

    def respond(self, status, body=b"", length=None, **headers):
        if self.loses_response:
            return
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", len(body) if length is None else length)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def read_body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def is_authenticated(self):
        return self.headers.get("Authorization") == f"Bearer {TOKEN}"

    def send_injected_error(self):
        for route, faults in self.server.transient_errors.items():
            if route in self.path and faults and (fault := faults.pop()):
                self.loses_response = fault in ("drop", "lose")
                if fault != "lose":
                    self.respond(fault, b"<html>Unavailable</html>", Retry_After=self.server.retry_after)
                    return True
        for route, (status, reason) in self.server.route_errors.items():
            if route in self.path:
                self.respond(status, {"error": reason})
                return True
        return False

    def validate_card(self, card):
        metadata = yaml.safe_load(card.split("---")[1]) if card.startswith("---") else {}
        if metadata.get("license", "mit") in LICENSES:
            return self.respond(200, {})
        reason = f'"license" must be one of [{", ".join(LICENSES)}]'
        as_text = self.headers.get("Accept") == "text/plain"
        self.respond(400, reason.encode() if as_text else {"errors": [{"message": reason}]})

    def send_account(self):
        if not self.is_authenticated():
            return self.respond(401, {"error": "Invalid credentials in Authorization header"})
        token = {"accessToken": {"role": self.server.role}}
        self.respond(200, {"name": "me", "orgs": [{"name": "org"}], "auth": token})

    def do_PUT(self):
        self.server.objects[self.path.split("/")[-1]] = self.read_body()
        self.respond(200)

    def do_DELETE(self):
        request = json.loads(self.read_body())
        if self.send_injected_error():
            return None
        if not self.is_authenticated() or not self.server.repos.pop(f"{request['organization']}/{request['name']}", 0):
            return self.respond(404, X_Error_Code="RepoNotFound")
        self.respond(200)

    def do_POST(self):
        hub, body, path = self.server, self.read_body(), self.path.split("?")[0]
        if self.send_injected_error():
            return None
        if path == "/api/validate-yaml":
            return self.validate_card(json.loads(body)["content"])
        if not self.is_authenticated():
            return self.respond(401, {"error": "Invalid credentials in Authorization header"})
        if path == "/api/repos/create":
            request = json.loads(body)
            name = f"{request['organization']}/{request['name']}"
            private = request.get("private") or request.get("visibility") == "private"
            status = 409 if name in hub.repos else 200
            if status == 200:
                hub.add_commit(name, {".gitattributes": b"*.safetensors filter=lfs\n"}, private)
            return self.respond(status, {"url": f"{hub.url}/{name}"})
        name = re.match(r"(?:/api/models)?/([^/]+/[^/]+?)(?:\.git)?/", path)[1]
        if name not in hub.repos:
            return self.respond(404, X_Error_Code="RepoNotFound")
        if "/preupload/" in path:
            oids = {filename: compute_oid(filename, content) for filename, content in hub.get_files(name).items()}
            files = [
                {"path": f["path"], "shouldIgnore": False, "oid": oids.get(f["path"])}
                | {"uploadMode": "lfs" if is_lfs_file(f["path"]) else "regular"}
                for f in json.loads(body)["files"]
            ]
            return self.respond(200, {"files": files})
        if path.endswith("/objects/batch"):
            objects = [
                item
                if item["oid"] in hub.objects  # The client skips an object without actions.
                else item | {"actions": {"upload": {"href": f"{hub.url}/lfs/{item['oid']}"}}}
                for item in json.loads(body)["objects"]
            ]
            return self.respond(200, {"transfer": "basic", "objects": objects})
        self.commit_operations(name, body)

    def commit_operations(self, name, body):
        hub, files = self.server, {}
        hub.before_commit()
        for line in map(json.loads, body.splitlines()):
            value = line["value"]
            if line["key"] == "header" and value.get("parentCommit") not in (None, hub.get_head(name)):
                return self.respond(412, {"error": "A commit has happened since. Please refresh and try again."})
            if line["key"] == "deletedFile":
                if value["path"] not in hub.get_files(name):
                    return self.respond(
                        404, {"error": "A file with this name doesn't exist"}, X_Error_Code="EntryNotFound"
                    )
                files[value["path"]] = None
            elif line["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                files[value["path"]] = hub.objects[value["oid"]]
        commit = hub.add_commit(name, files)
        self.respond(200, {"commitOid": commit, "commitUrl": f"{hub.url}/{name}/commit/{commit}"})

    def do_GET(self):
        if self.send_injected_error():
            return None
        if self.path == "/api/whoami-v2":
            return self.send_account()
        route = re.fullmatch(
            r"(?:/api/models)?/([^/]+/[^/]+)(?:/(?:resolve|revision)/([^/]+)(?:/(.+))?)?", self.path.split("?")[0]
        )
        name, revision, filename = route.groups() if route else (None, None, None)
        repo = self.server.repos.get(name)
        if repo is None or (repo["private"] and not self.is_authenticated()):
            return self.respond(401, X_Error_Code="RepoNotFound")
        if repo["gated"]:
            return self.respond(403, X_Error_Code="GatedRepo")
        commit = self.server.get_head(name) if revision in (None, "main") else revision
        if filename is None:
            siblings = [{"rfilename": path} for path in repo["commits"].get(commit, ())]
            return self.respond(200, {"id": name, "private": repo["private"], "sha": commit, "siblings": siblings})
        if commit not in repo["commits"]:
            return self.respond(404, X_Error_Code="RevisionNotFound")
        if filename not in repo["commits"][commit]:
            return self.respond(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        self.send_file(filename, repo["commits"][commit][filename], commit)

    do_HEAD = do_GET

    def send_file(self, filename, content, commit):
        headers = {"ETag": f'"{compute_oid(filename, content)}"', "X_Repo_Commit": commit}
        faults = self.server.faults.get(filename)
        fault = faults.pop() if faults and self.command == "GET" else None
        middle = len(content) // 2
        if fault == "error":
            return self.respond(500)
        if fault == "flip":
            content = content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]
        start = int(re.search(r"\d+", self.headers.get("Range", "0"))[0])
        remaining = content[start:]
        payload = remaining[: len(remaining) // 2] if fault in ("truncate", "drop") else remaining
        self.respond(206 if start else 200, payload, len(remaining) if fault == "drop" else None, **headers)
