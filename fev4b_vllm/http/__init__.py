"""The HTTP server. The only code that imports Starlette or uvicorn."""
