"""`gpuemb train --follow`: trains on a stream, and publishes on a timer."""

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import gpuemb
from gpuemb.data.batch import Batch
from gpuemb.data.errors import DataError
from gpuemb.data.layout import Layout
from gpuemb.data.streams.examples import ExampleStream
from gpuemb.data.streams.location import parse_location
from gpuemb.training.options import TrainOptions
from gpuemb.training.saved import model_extras
from gpuemb.training.trainer import Trainer

_LONGEST_WAIT = 0.5  # for a batch to fill, so that a signal or a timer is soon noticed
_LOG_EVERY = 60.0
_POSITIVES_BEFORE_DOUBT = 2000
_log = logging.getLogger("gpuemb")


def check_source(source: str, history: Sequence[Path], options: TrainOptions) -> None:
    """Every file in a followed directory is read as examples, so nothing else may be there."""
    folder = parse_location(source)
    if not isinstance(folder, Path):
        return
    if folder.exists() and not folder.is_dir():
        raise DataError(f"--follow takes a directory or a topic, and {source} is a file")
    for other in (*history, *(Path(place) for place in (options.out, options.set_aside) if place)):
        if other.resolve().is_relative_to(folder.resolve()):
            raise DataError(f"{other} is inside {source}, so --follow would read it as new examples: move it out")
    if not folder.exists():
        _log.warning("%s does not exist yet; waiting for it", source)


def open_stream(source: str, trainer: Trainer, layout: Layout, options: TrainOptions) -> ExampleStream:
    set_aside = options.set_aside
    if set_aside is None and options.out and "://" not in options.out:
        set_aside = str(Path(options.out, "set-aside"))
    return ExampleStream(source, replace(layout, sampled_at=1), position=trainer.position.stream, set_aside=set_aside)


class Publishing:
    """Sends a trainer's changes to the directory and the parameter servers that the options name."""

    def __init__(self, stack: ExitStack, trainer: Trainer, options: TrainOptions) -> None:
        self._trainer, self._every = trainer, options.publish_every
        model, extras = trainer.model, model_extras(trainer.model)
        self._publishers: list[Any] = []
        if options.follow and options.out and not options.ps:
            self._publishers.append(stack.enter_context(gpuemb.Publisher(model, options.out, extras=extras)))
        self._to_shards = None
        if options.publish_to:
            self._to_shards = stack.enter_context(gpuemb.ps.Publisher(model, options.publish_to, extras=extras))
            self._publishers.append(self._to_shards)
        self._due = 0.0
        self._published_steps: int | None = None

    def when_due(self) -> None:
        if time.monotonic() >= self._due:
            self.now()

    def now(self) -> None:
        """Unless nothing was trained since the last time."""
        if self._published_steps == self._trainer.steps:
            return
        self._trainer.refuse_divergence()
        for publisher in self._publishers:
            publisher.publish()
        # From the end, so that a slow publish leaves time to train.
        self._published_steps, self._due = self._trainer.steps, time.monotonic() + self._every

    def finish(self) -> None:
        """Shards save too, since nobody will be there to send a restarted one its rows again."""
        if self._to_shards:
            self._published_steps = None  # one may have restarted since the last step
        self.now()
        if self._to_shards:
            self._to_shards.snapshot()


def follow(
    trainer: Trainer, stream: ExampleStream, publishing: Publishing, options: TrainOptions, stop: threading.Event
) -> Iterator[Batch | None]:
    """Yields after each step, and None after each wait in which nothing came."""
    last_record = logged = time.monotonic()
    positives = 0  # in a row
    while not stop.is_set():
        publishing.when_due()
        bad_before = stream.bad_records
        batch = stream.next_batch(trainer.batch_size, min(options.publish_every, _LONGEST_WAIT))
        if batch is not None:
            trainer.step(batch)
            positives = _count_run_of_positives(positives, batch)
        now = time.monotonic()
        if batch is not None or stream.bad_records > bad_before:
            last_record = now
        elif options.until_idle and stream.caught_up and now - last_record >= options.until_idle:
            return
        if now - logged >= _LOG_EVERY:
            logged = now
            _log.info("%d examples from the stream so far, and %d bad records", stream.examples, stream.bad_records)
        yield batch


def _count_run_of_positives(before: int, batch: Batch) -> int:
    count = before + len(batch) if batch.labels.all() else 0
    if before < _POSITIVES_BEFORE_DOUBT <= count:
        _log.warning(
            "the last %d examples were all positive, so scores are rising. "
            "A new joiner gives no negative until its first window closes.",
            count,
        )
    return count
