"""A System One server of another make, in a thread. It signs no answer, and fails when it is told to."""

import json
import random
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def answer_to(state, question, model=""):
    """Depends on each option's name, and not on its place."""
    kind = question["type"]
    criteria = question.get("criteria")
    options = ["false", "true"] if kind == "noul" else criteria if kind == "choice" else map(str, range(len(criteria)))
    weights = {option: random.Random(json.dumps([state, option, model])).random() for option in options}
    probabilities = {option: weight / sum(weights.values()) for option, weight in weights.items()}
    if kind == "noul":
        return {"type": kind, "noul": probabilities["true"]}
    if kind == "score":
        score = sum(int(level) * p for level, p in probabilities.items())
        return {"type": kind, "score": score, "probabilities": probabilities, "confidence": 0.5}
    return {"type": kind, "choice": max(weights, key=weights.get), "probabilities": probabilities, "confidence": 0.5}


class OtherServer:
    def __init__(self):
        self.name, self.description = "other", "first adapter"
        self.requests, self.keys, self.cookies, self.classes = [], set(), set(), set()
        self.fault = lambda request: None  # or a status, or "drop"
        self.answer = lambda request, question: answer_to(request["state"], question, self.description)
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.socket.listen(128)
        self._server.owner = self
        self._server.handle_error = lambda *details: None  # a killed client
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    @property
    def states(self):
        return [request["state"] for request in self.requests]

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        owner = self.server.owner
        self.reply(200, {"models": [{"name": "other", "description": owner.description, "release_date": "2026-01-01"}]})

    def do_POST(self):
        owner, request = self.server.owner, json.loads(self.rfile.read(int(self.headers["content-length"])))
        owner.requests.append(request)
        owner.cookies.add(self.headers["cookie"])
        owner.classes.add(self.headers["x-fev-class"])
        if (fault := owner.fault(request)) is None:
            answers = {name: owner.answer(request, question) for name, question in request["questions"].items()}
            self.reply(200, {"model": owner.name, "answers": answers, "usage": {"input_tokens": 1, "output_tokens": 0}})
        elif fault != "drop":
            self.reply(fault, "<html>gateway</html>")

    def reply(self, status, document):
        self.server.owner.keys.add(self.headers["authorization"])
        body = json.dumps(document).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json")
        if self.command == "GET":
            self.send_header("set-cookie", "replica=1")
        self.send_header("content-length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass
