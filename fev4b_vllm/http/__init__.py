"""The HTTP server. The only code that imports FastAPI or uvicorn."""
