"""The engine process: it sets vLLM up for this machine and model, checks it, and answers the client's calls."""
