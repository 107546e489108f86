"""What is being served. A source of versions writes it, and the server only reads it."""

import logging
from collections import Counter
from typing import NamedTuple, Protocol

import torch

from gpuemb.serving.endpoints import DEFAULT, Endpoint, ScoreEndpoint, TableEndpoint, named_tables
from gpuemb.serving.options import ServeOptions
from gpuemb.serving.pacing import Pacer
from gpuemb.serving.request_log import RequestLog
from gpuemb.store.manifest import Manifest
from gpuemb.table.table import Table

log = logging.getLogger(__name__)


class Status(NamedTuple):
    version: str = ""
    sequence: int = 0
    published: float | None = None  # Unix time at which the trainer wrote that version
    problem: str = ""  # why the replica cannot move on


class Replica:
    """Empty, and so not ready, until `serve` is called. Each attribute is replaced whole, from any thread."""

    def __init__(self, options: ServeOptions) -> None:
        self.options = options
        self.endpoints: dict[str, Endpoint] = {}
        self.tables: dict[str, Table] = {}
        self.awaits_model = False  # any endpoints are only the tables of a model that is on its way
        self.status = Status()
        self.pacer = Pacer()
        self.cache_counts: Counter[str] = Counter()  # of a server that keeps only hot rows
        self.request_log: RequestLog | None = None

    def serve(self, model: torch.nn.Module, device: torch.device, *, scores: bool = True) -> None:
        """Starts answering from a loaded model, which may then change in place. Without `scores`, only its tables."""
        self.tables = named_tables(model)
        endpoints: dict[str, Endpoint] = {DEFAULT: ScoreEndpoint(model, device, self.options)} if scores else {}
        if (destination := self.options.log_features) and self.request_log is None:
            if not scores:
                raise ValueError("--log-features needs a model that scores, but this is only tables; give --model")
            self.request_log = RequestLog(destination, endpoints[DEFAULT].signature, self.options.log_every)
        self.endpoints = endpoints | {name: TableEndpoint(table, self.options) for name, table in self.tables.items()}
        self.awaits_model = False
        log.info("serving %s on %s: %d models", self.status.version, device, len(self.endpoints))

    def close(self) -> None:
        """Writes out the features that are waiting."""
        if self.request_log is not None:
            self.request_log.logger.close()

    def report(self, manifest: Manifest | None, problem: str = "") -> None:
        """Takes the manifest that was applied last, and why nothing newer can be, if so."""
        before = self.status
        if problem != before.problem:
            log.log(logging.WARNING if problem else logging.INFO, "%s", problem or "up to date")
        version = Status(str(manifest.version), manifest.version.sequence, manifest.created) if manifest else before
        self.status = version._replace(problem=problem)


class Source(Protocol):
    """Where versions come from."""

    def start(self, replica: Replica) -> None:
        """Loads what there is, or raises, and from then on keeps the replica up to date."""

    def close(self) -> None: ...
