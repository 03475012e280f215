"""Slows real processes, as a busy machine would."""

import contextlib
import threading

_PERIOD_SECONDS = 0.4  # in much shorter turns, waking up takes a good part of each


def engine_cores(server):
    """The processes that run vLLM's scheduler. With a single worker, that is the server's own child."""
    return [child for child in server.children if "EngineCore" in " ".join(child.cmdline())] or server.children[:1]


@contextlib.contextmanager
def throttled(process, factor):
    """The process runs for one part in `factor` of the time."""
    over = threading.Event()

    def pulse():
        while not over.wait(_PERIOD_SECONDS / factor):
            process.suspend()
            over.wait(_PERIOD_SECONDS * (1 - 1 / factor))
            process.resume()

    thread = threading.Thread(target=pulse)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()
