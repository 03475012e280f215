"""Usage: python examples/mounted.py MODEL_DIR [PORT]

Serves the System One API under /fev, beside a route of your own.
"""

import sys

import uvicorn
from fastapi import FastAPI
from fastapi.middleware.trustedhost import TrustedHostMiddleware

from fev4b_vllm import Fev4B, create_app

with Fev4B(sys.argv[1]) as fev:
    app = FastAPI()
    # Check callers in middleware: FastAPI's `dependencies` don't reach a mounted app.
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["localhost", "127.0.0.1"])
    app.mount("/fev", create_app(fev))

    @app.get("/urgency")
    async def urgency(ticket: str) -> float:
        response = await fev.adecide(ticket, {"urgent": {"type": "noul", "instructions": "Is it urgent?"}})
        return response["answers"]["urgent"]["noul"]

    # The Python SDK reuses a connection for 30 s, and uvicorn would close it after 5.
    uvicorn.run(app, port=int(sys.argv[2]) if sys.argv[2:] else 8000, timeout_keep_alive=75)
