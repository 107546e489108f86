"""Table time: running time until the first event time is set, and event time from then on."""

import time
from typing import Any

from gpuemb.kernels import abi

# Table time starts far from 0, so that rows restored from another table's past still have positive times.
_START_MS = 1 << 41
_LATEST_UNIX_SECONDS = 2**32


class Clock:
    """Never runs backwards, and stands still while a table is on disk."""

    def __init__(self) -> None:
        self._latest = _START_MS << abi.kTickBits
        self._running_offset_ms = _START_MS - self._running_ms()
        self._event_offset_ms: int | None = None

    @staticmethod
    def _running_ms() -> int:
        return time.monotonic_ns() // 1_000_000

    def now(self) -> int:
        if self._event_offset_ms is None:
            running = (self._running_ms() + self._running_offset_ms) << abi.kTickBits
            if running > self._latest:
                self._latest = running
        return self._latest

    def tick(self) -> int:
        """A time after all earlier ones, so that eviction can order the steps of one millisecond."""
        self._latest = self.now() + 1
        return self._latest

    def set_event_time(self, unix_seconds: float) -> None:
        if not 0 <= unix_seconds < _LATEST_UNIX_SECONDS:
            raise ValueError(
                f"unix_seconds must be from 0 to {_LATEST_UNIX_SECONDS:,}, got {unix_seconds!r}. "
                "If that is in milliseconds, divide it by 1,000."
            )
        event_ms = round(unix_seconds * 1000)
        if self._event_offset_ms is None:
            self._event_offset_ms = (self.now() >> abi.kTickBits) - event_ms
        self._latest = max(self._latest, (event_ms + self._event_offset_ms) << abi.kTickBits)

    def save(self) -> dict[str, Any]:
        return {"now": self.now(), "event_offset_ms": self._event_offset_ms}

    def restore(self, saved: dict[str, Any]) -> None:
        self._latest, self._event_offset_ms = saved["now"], saved["event_offset_ms"]
        self._running_offset_ms = (self._latest >> abi.kTickBits) - self._running_ms()
