"""`compare`, `eval` and `batch`: clients of a URL or of a model in this process."""
