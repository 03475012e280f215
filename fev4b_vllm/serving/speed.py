"""The engine's speed, from the work that it has just finished."""

import asyncio
import math

# A step's answers arrive together, so a sample collects answers for this long, in order to count whole steps.
_SAMPLE_SECONDS = 0.5


class Speed:
    """Tokens finished, divided by the time for which the engine was busy. The faster of two samples counts."""

    def __init__(self, at_warm_up: float) -> None:
        self._loop = asyncio.get_running_loop()
        self.tokens_per_second = self._last_sample = at_warm_up
        self._silent_since = self._loop.time()
        self._open_tokens = 0
        self._open_seconds = 0.0
        self.sampled_at = -math.inf  # when the newest sample's first answer came

    @property
    def silence(self) -> float:
        """Seconds for which the engine has worked without finishing anything."""
        return self._loop.time() - self._silent_since

    def end_idleness(self) -> None:
        self._silent_since = self._loop.time()

    def count_finished(self, tokens: int) -> None:
        now = self._loop.time()
        if not self._open_tokens:
            self._loop.call_later(_SAMPLE_SECONDS, self._close_sample, now)
        self._open_tokens += tokens
        self._open_seconds += now - self._silent_since
        self._silent_since = now

    def count_unfinished(self, tokens: int) -> None:
        """A caller left while the engine held `tokens`. If all leave, this is the only sign that it has slowed."""
        silence = self.silence
        if silence > max(_SAMPLE_SECONDS, tokens / self.tokens_per_second):
            self.tokens_per_second = self._last_sample = tokens / silence
            self.sampled_at = self._loop.time()

    def _close_sample(self, opened_at: float) -> None:
        sample = self._open_tokens / max(self._open_seconds, 0.001)  # the loop's clock counts milliseconds
        self.tokens_per_second = max(sample, self._last_sample)
        self._last_sample = sample
        self._open_tokens, self._open_seconds = 0, 0.0
        self.sampled_at = opened_at
