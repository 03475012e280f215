"""The engine. `protocol`, `client` and `wire` run in the caller's process; the rest, with vLLM, in a child."""
