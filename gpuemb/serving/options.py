"""The server's limits. Kept apart so that the command line can show their defaults without importing torch."""

from dataclasses import dataclass

# The queue holds as many bytes as this many of the largest requests.
LARGEST_QUEUED = 16


@dataclass(frozen=True)
class ServeOptions:
    max_batch: int = 4096  # rows that requests are merged up to
    batch_wait: float = 0.002  # seconds
    max_queue: int = 1024  # requests
    max_rows: int = 65_536  # in one request to `default`
    max_request_bytes: int = 16 << 20
    max_reply_bytes: int = 64 << 20  # from a table
    timeout: float = 30
    grace: float = 10
    log_features: str | None = None  # a directory or topic
    log_every: float = 5


@dataclass(frozen=True)
class CacheOptions:
    """For a server that keeps only hot rows."""

    hot_rows: int = 1_000_000  # ids in each table
    unknown_if_down: bool = False  # or a request that needs a shard that is down is refused
