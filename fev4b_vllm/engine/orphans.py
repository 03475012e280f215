"""Keeps the engine's processes from outliving the server."""

import os
import signal
import threading
import time
from collections.abc import Callable

ENGINE_VARIABLE = "FEV4B_ENGINE_PROCESS"  # set in the engine's own process group, and nowhere else

_TIDY_SECONDS = 3


def end_group_after(parent_gone: Callable[[], object]) -> None:
    """Kills this process group once `parent_gone` returns. A thread does it, since the main one may be stuck."""

    def watch() -> None:
        parent_gone()
        time.sleep(_TIDY_SECONDS)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
