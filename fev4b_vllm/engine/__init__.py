"""The caller's side of the engine. It imports neither torch nor vLLM: those run in `child/`, another process."""
