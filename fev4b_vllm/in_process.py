"""`Fev4B`: the decider on an event loop of its own, for use from any thread or loop."""

import asyncio
import json
import os
import threading
import weakref
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any, Self

from pydantic import BaseModel

from fev4b_vllm.api.schema import DecisionResponse
from fev4b_vllm.errors import InvalidRequest, Unavailable
from fev4b_vllm.serving.decider import Decider
from fev4b_vllm.settings import EngineSettings, ModelSettings


class Fev4B:
    """Loads a model, checks it and answers System One requests, without HTTP.

    Keywords are the server's model and engine flags, such as `model=`, `question_mode=` or `tensor_parallel_size=`.
    Concurrent calls are batched.
    """

    def __init__(self, model_dir: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        engine = {name: settings.pop(name) for name in EngineSettings.model_fields if name in settings}
        self._decider = Decider.load(ModelSettings.of(model_dir=model_dir, **settings), EngineSettings.of(**engine))
        self._loop = asyncio.new_event_loop()
        thread = threading.Thread(target=self._loop.run_forever, name="fev4b", daemon=True)
        thread.start()
        self._lock = threading.Lock()
        self._close = weakref.finalize(self, _shut_down, self._decider, self._loop, thread)
        try:
            asyncio.run_coroutine_threadsafe(self._decider.start(), self._loop).result()
        except BaseException:
            self.close()
            raise

    def decide(self, request: Mapping[str, Any]) -> DecisionResponse:
        """The response that POST /v1/systemone would give, as a dict."""
        return self._submit(request).result()

    async def adecide(self, request: Mapping[str, Any]) -> DecisionResponse:
        return await asyncio.wrap_future(self._submit(request))

    def close(self) -> None:
        """Stop the engine and free the GPU. Calls still running fail."""
        with self._lock:
            self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _submit(self, request: Mapping[str, Any]) -> Future[DecisionResponse]:
        body = _to_json(request)  # one way in, so that the rules are those of HTTP
        with self._lock:
            if not self._close.alive:
                raise Unavailable("This Fev4B is closed.")
            return asyncio.run_coroutine_threadsafe(self._decider.decide(body), self._loop)


def _to_json(request: Mapping[str, Any]) -> bytes:
    def plain(value: object) -> Any:
        if isinstance(value, BaseModel):  # the SDK's Noul, Choice and Score, or a caller's own state
            return value.model_dump(mode="json")
        if isinstance(value, Mapping):
            return dict(value)
        raise TypeError(f"A {type(value).__name__} can't be written as JSON")

    try:
        return json.dumps(request, default=plain).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest.at([], "json_invalid", str(error)) from None


def _shut_down(decider: Decider, loop: asyncio.AbstractEventLoop, thread: threading.Thread) -> None:
    async def close() -> None:
        await decider.close()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

    closing = asyncio.run_coroutine_threadsafe(close(), loop)
    closing.add_done_callback(lambda _: loop.call_soon_threadsafe(loop.stop))
    if thread is not threading.current_thread():  # the garbage collector may call this from any thread
        thread.join()
        loop.close()
