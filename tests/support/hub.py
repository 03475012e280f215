"""A stand-in for the Hugging Face Hub on loopback, and a user's process that loads a model from it."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

from tests.support.server import ROOT

COMMIT = "c0ffee" + "0" * 34


def _tree_entry(folder, path):
    content = path.read_bytes()
    name = path.relative_to(folder).as_posix()
    entry = {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
    if path.suffix == ".safetensors" or path.name == "tokenizer.json":
        entry["lfs"] = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 130}
        entry["xetHash"] = hashlib.blake2s(content).hexdigest()  # 64 digits too, and no SHA-256
    return entry


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        hub, path = self.server, urlsplit(self.path).path
        status, headers, body = 200, {}, b""
        if re.fullmatch(rf"/api/models/{hub.hub_id}(/revision/({hub.revision}|{COMMIT}))?", path):
            body = json.dumps({"id": hub.hub_id, "sha": COMMIT}).encode()
        elif path == f"/api/models/{hub.hub_id}/tree/{COMMIT}":
            body = json.dumps(list(hub.tree.values())).encode()
        elif entry := hub.tree.get(path.removeprefix(f"/{hub.hub_id}/resolve/{COMMIT}/")):
            headers = {"X-Repo-Commit": COMMIT, "ETag": entry["lfs"]["oid"] if "lfs" in entry else entry["oid"]}
            body = (hub.folder / entry["path"]).read_bytes()
            hub.fetched.add(entry["path"])
        else:
            status, headers = 404, {"X-Error-Code": "RepoNotFound"}
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def log_message(self, *arguments):
        pass


class Hub(ThreadingHTTPServer):
    """Publishes `folder` as `hub_id`, to a user whose home is `home`."""

    def __init__(self, folder, hub_id, home, revision="main"):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.hub_id, self.home, self.revision = folder, hub_id, home, revision
        entries = (_tree_entry(folder, path) for path in folder.rglob("*") if path.is_file())
        self.tree = {entry["path"]: entry for entry in entries}
        self.fetched = set()
        self.snapshot = home / f".cache/huggingface/hub/models--{hub_id.replace('/', '--')}/snapshots/{COMMIT}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def load(self, *extras):
        """The model's name and fingerprint, or the refusal, in a process with none of this machine's settings.

        With the extra "recorded", also how many recorded answers `check` finds.
        """
        endpoint = f"http://127.0.0.1:{self.server_port}"
        command = [sys.executable, "-m", __name__, endpoint, self.hub_id, self.revision, *extras]
        return subprocess.check_output(command, env={"HOME": str(self.home)}, cwd=ROOT, text=True).strip()


def _load_as_a_user(endpoint, hub_id, revision, *extras):
    assert not [name for name in os.environ if name.startswith("HF_")]
    from huggingface_hub import constants

    constants.HUGGINGFACE_CO_URL_TEMPLATE = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    constants.ENDPOINT = endpoint
    from huggingface_hub import file_download

    from fev4b_vllm.errors import StartupError
    from fev4b_vllm.model.locate import load_model
    from fev4b_vllm.prompt.builders import builder_for
    from fev4b_vllm.settings import ModelSettings
    from fev4b_vllm.tools.check.recorded import recorded_answers

    def fetch_without_xet(*, incomplete_path, displayed_filename, **_):
        """Only Xet's transport is replaced. The library lays out the cache as it does for users."""
        url = file_download.hf_hub_url(hub_id, displayed_filename, revision=COMMIT, endpoint=endpoint)
        with Path(incomplete_path).open("wb") as stream:
            file_download.http_get(url, stream)

    file_download.xet_get = fetch_without_xet
    try:
        settings = ModelSettings.of(model=hub_id, revision=revision)
        model = load_model(settings, vet=builder_for)
        print(model.name, model.variants[0].fingerprint)
        if "recorded" in extras:
            print(len(recorded_answers(model, settings).replays), "recorded")
    except StartupError as error:
        print(error)


if __name__ == "__main__":
    _load_as_a_user(*sys.argv[1:])
