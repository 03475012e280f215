"""Usage: python examples/mounted.py MODEL_DIR [PORT]

Serves the System One API under /fev, beside a route of your own.
"""

import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import uvicorn
from fastapi import FastAPI
from fastapi.middleware.trustedhost import TrustedHostMiddleware

from fev4b_vllm import Fev4B, create_app

fev = Fev4B(sys.argv[1])


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    yield
    fev.close()  # uvicorn has let the running requests finish by now


app = FastAPI(lifespan=lifespan)
# Check callers in middleware: FastAPI's `dependencies` don't reach a mounted app.
app.add_middleware(TrustedHostMiddleware, allowed_hosts=["localhost", "127.0.0.1"])
app.mount("/fev", create_app(fev))


@app.get("/urgency")
async def urgency(ticket: str) -> float:
    response = await fev.adecide(ticket, {"urgent": {"type": "noul", "instructions": "Is it urgent?"}})
    return response["answers"]["urgent"]["noul"]


uvicorn.run(
    app,
    port=int(sys.argv[2]) if sys.argv[2:] else 8000,
    http="h11",  # the default parser drops the body when a client offers HTTP/2, as Java's does
    timeout_keep_alive=75,  # the Python SDK reuses a connection for 30 s
)
