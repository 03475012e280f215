"""What the engine process does between the steps that block its event loop. vLLM's core is scripted here."""

import asyncio
import pickle
import socket
from types import SimpleNamespace

import pytest
import torch
import uvloop
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs

from fev4b_vllm.engine.child import host
from fev4b_vllm.engine.child.dispatcher import Dispatcher
from fev4b_vllm.engine.child.local_client import LocalClient
from fev4b_vllm.engine.messages import Call, Cancel, Channel, Reply
from fev4b_vllm.prompt import Prompt


class ScriptedClient(LocalClient):
    """Each step answers the oldest prompt with its first token, after `on_step` has seen those of all that wait."""

    def __init__(self, on_step, on_add=lambda token: None):
        self._added, self._waiting, self._on_step, self._on_add = asyncio.Event(), {}, on_step, on_add
        scheduler = SimpleNamespace(has_unfinished_requests=lambda: bool(self._waiting))
        self.engine_core = SimpleNamespace(batch_queue=None, scheduler=scheduler)

    def add_request(self, request):
        self._waiting[request.request_id] = request.prompt_token_ids[0]
        self._on_add(request.prompt_token_ids[0])

    def abort_requests(self, request_ids):
        for request_id in request_ids:
            del self._waiting[request_id]

    def get_output(self):
        self._on_step(list(self._waiting.values()))
        oldest = next(iter(self._waiting))
        logits = torch.tensor([float(self._waiting.pop(oldest))])
        return EngineCoreOutputs(outputs=[EngineCoreOutput(oldest, [], pooling_output=logits)])


def prompt(token, length=1):
    return Prompt([token] * length, [0], [[0]])


def framed(*messages):
    return b"".join(len(payload).to_bytes(4) + payload for payload in map(pickle.dumps, messages))


def scores(*calls):
    return [Call(call, "score", ([prompt(call)], None)) for call in calls]


@pytest.fixture
def sockets():
    front_end, engine = socket.socketpair()
    with front_end:
        yield front_end, engine


def serve(connection, *script):
    async def until_closed():
        channel = Channel(*await asyncio.open_connection(sock=connection))
        await host._answer_calls(Dispatcher(ScriptedClient(*script), 8, takes_tags=False), channel)

    uvloop.run(asyncio.wait_for(until_closed(), 20))


def test_replies_leave_and_messages_count_before_the_next_step(sockets):
    (front_end, engine), seen = sockets, []

    def on_step(waiting):
        seen.append(waiting)
        if len(seen) == 1:
            front_end.sendall(framed(Cancel(2), *scores(4)))
        elif len(seen) == 2:
            seen.append(pickle.loads(front_end.recv(1000, socket.MSG_DONTWAIT)[4:]))
            front_end.shutdown(socket.SHUT_WR)

    front_end.sendall(framed(*scores(1, 2, 3)))
    serve(engine, on_step)
    assert seen[:3] == [[1, 2, 3], [3, 4], Reply(1, [[[1.0]]])]


def test_a_prompt_that_just_missed_a_step_shares_the_next_with_later_ones(sockets):
    (front_end, engine), seen = sockets, []

    def on_add(token):
        if token == 1:
            front_end.sendall(framed(*scores(2)))

    def on_step(waiting):
        seen.append(waiting)
        if len(seen) == 1:
            front_end.sendall(framed(*scores(3)))
        else:
            front_end.shutdown(socket.SHUT_WR)

    front_end.sendall(framed(*scores(1)))
    serve(engine, on_step, on_add)
    assert seen[1][-1] == 3


async def _score_with_failing_step():
    dispatcher = Dispatcher(ScriptedClient(lambda waiting: 1 / 0), 8, takes_tags=False)
    with pytest.raises(ValueError, match="9 tokens, and the limit is 8"):
        await dispatcher.score([prompt(1, length=9)], None)
    for _ in ("waiting when it dies", "arriving afterwards"):
        with pytest.raises(RuntimeError, match="died"):
            await dispatcher.score([prompt(1), prompt(2)], None)
    await dispatcher.wait_dead()


def test_a_step_that_raises_fails_every_call_and_ends_the_engine():
    uvloop.run(asyncio.wait_for(_score_with_failing_step(), 20))
