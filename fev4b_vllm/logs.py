"""Logging that can't hold a caller's text."""

import logging
import traceback


def log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logger = logging.getLogger("fev4b_vllm")
    logger.handlers = [handler]
    logger.setLevel(logging.INFO)
    logger.propagate = False


def log_failure(logger: logging.Logger, error: BaseException) -> None:
    """The type and the stack, without the message: any exception may quote the request."""
    stack = "".join(traceback.format_tb(error.__traceback__))
    logger.error("%s (message withheld)\n%s", type(error).__name__, stack.rstrip())
