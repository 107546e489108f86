"""From log files to a trained, scored model: the history, and then a hold-out, a replay or a stream."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from rich.progress import Progress

from gpuemb.data.batch import Batch
from gpuemb.data.dataset import Dataset
from gpuemb.data.layout import Layout, check_rate
from gpuemb.models import ClickModel, ModelSpec
from gpuemb.training.checkpoints import Checkpoints, RunRecord, check_writable, newest_extras
from gpuemb.training.follow import Publishing, check_source, follow, open_stream
from gpuemb.training.history import open_history
from gpuemb.training.options import TrainOptions, rank, workers
from gpuemb.training.replay import replay
from gpuemb.training.result import Report
from gpuemb.training.saved import model_extras
from gpuemb.training.scoring import FROZEN, ONLINE, Scoreboard, frozen_copy
from gpuemb.training.timeline import Timeline, stats_of
from gpuemb.training.trainer import Trainer

if TYPE_CHECKING:
    from gpuemb.ps import Attachment
    from gpuemb.training.workers import TierCheckpoints

_SCALING_SAMPLE_ROWS = 1 << 16
_log = logging.getLogger("gpuemb")


def train_files(
    paths: Sequence[Path],
    layout: Layout,
    spec: ModelSpec,
    options: TrainOptions,
    progress: Progress | None = None,
    *,
    timeline: Timeline | None = None,
    on_follow: Callable[[], threading.Event] = threading.Event,
) -> tuple[ClickModel, Report]:
    """`timeline` is filled for a report. `on_follow` is called as a stream begins; its event ends the run."""
    options.check()
    check_rate("--negative-rate", options.negative_rate)
    if options.follow:
        check_source(options.follow, paths, options)
    if options.out and not rank():
        check_writable(options.out)
    with ExitStack() as stack:
        if options.ps:
            from gpuemb.training.workers import among_workers

            options = stack.enter_context(among_workers(options))
        run = _Run(stack, layout, spec, options, progress or Progress(disable=True), timeline)
        if dataset := run.prepare(paths):
            run.fit_history(dataset)
            if options.online:
                run.replay(dataset)
            elif not rank():
                run.score_holdout(dataset)
        if options.follow:
            run.follow(options.follow, on_follow)
        return run.model, run.finish()


class _Run:
    def __init__(
        self,
        stack: ExitStack,
        layout: Layout,
        spec: ModelSpec,
        options: TrainOptions,
        progress: Progress,
        timeline: Timeline | None,
    ) -> None:
        self._started = time.perf_counter()
        self._stack, self._layout, self._options, self._progress = stack, layout, options, progress
        # The model comes first, so that a bad device, limit or shard list is reported before a long read.
        torch.manual_seed(options.seed)
        self.model = ClickModel(spec, device=options.device, hbm_limit=options.hbm_limit)
        self._tier: Attachment | None = None
        if options.ps:
            from gpuemb.ps import attach

            # With the extras, servers wait for this model, and do not turn ready on its bare tables.
            self._tier = stack.enter_context(attach(self.model, options.ps, extras=model_extras(self.model)))
        self._board = Scoreboard(timeline)
        self._checkpoints: Checkpoints | TierCheckpoints | None = None

    def prepare(self, paths: Sequence[Path]) -> Dataset | None:
        """Makes the trainer, new or resumed. Returns the history, unless a saved run is past it and on its stream."""
        options, saved, dataset = self._options, self._saved_run(), None
        if options.follow and saved and saved.get("position", {}).get("stream"):
            self._data, batch_size = saved["data"], saved["settings"]["batch_size"]
        else:
            expires = self.model.spec.table_options.get("ttl") is not None
            history = open_history(paths, self._layout, options, self._progress, expires=expires)
            dataset, self._data = self._stack.enter_context(history)
            sample = next(dataset.train.batches(_SCALING_SAMPLE_ROWS, shuffle=True))
            self.model.fit_sample(sample.dense, sample.negative_rates)
            batch_size = default_batch_size(len(dataset.train) // workers())
        self._make_trainer(options.batch_size or batch_size)
        self._publishing = Publishing(self._stack, self._trainer, options)
        if self._checkpoints and saved is not None:
            self._checkpoints.resume(saved)
        position = self._trainer.position
        self._resumed_at = position.epoch * self._data["train_examples"] + position.rows
        self._resumed_at += position.stream["examples"] if position.stream else 0
        return dataset

    def fit_history(self, dataset: Dataset) -> None:
        trainer, timeline = self._trainer, self._board.timeline

        def plot_first_epoch(batch: Batch, logits: torch.Tensor) -> None:
            if timeline and not trainer.position.epoch:
                timeline.add(batch, {ONLINE: logits})

        if timeline:
            timeline.expect(self._data["examples"])
            timeline.begin("history", stats_of(self.model))
        trainer.on_scores = plot_first_epoch
        left = max(self._options.epochs * len(dataset.train) - self._resumed_at, 0) // workers()
        self._train(self._tracked(trainer.fit(dataset, self._options.epochs), "Training", left))
        trainer.on_scores = None

    def score_holdout(self, dataset: Dataset) -> None:
        self._board.begin("hold-out", self.model, frozen=self.model)
        for batch in self._tracked(dataset.holdout.batches(self._board.batch_size), "Scoring", len(dataset.holdout)):
            self._board.add(batch)

    def replay(self, dataset: Dataset) -> None:
        steps = replay(self._trainer, dataset.holdout, self._board, self._options)
        self._train(self._tracked(steps, "Replaying", len(dataset.holdout)))

    def follow(self, source: str, on_follow: Callable[[], threading.Event]) -> None:
        trainer, options = self._trainer, self._options
        stream = self._record.stream = self._stack.enter_context(open_stream(source, trainer, self._layout, options))
        self._progress.stop()
        stop = on_follow()
        if self._checkpoints and trainer.position.stream is None:
            self._checkpoints.save()  # no restart need read the history again
        wants_frozen = self._board.timeline and not options.ps
        self._board.begin("stream", self.model, frozen_copy(self.model) if wants_frozen else None)
        trainer.on_scores = self._board.add
        _log.info("following the stream from example %d; SIGTERM or Ctrl-C saves and ends", stream.examples)
        self._train(follow(trainer, stream, self._publishing, options, stop))

    def finish(self) -> Report:
        if self._checkpoints:
            self._checkpoints.save()  # first, so that a shard that is down cannot cost the work
        self._publishing.finish()
        if self._board.timeline:
            self._board.timeline.close_window()
        options, data, stream, metrics = self._options, self._data, self._record.stream, self._board.metrics
        is_online = bool(options.online or options.follow)
        scores = metrics[ONLINE if is_online else FROZEN]
        return Report(
            **{name: data[name] for name in ("examples", "train_examples", "holdout_examples", "split")},
            positive_rate=data["positives"] / data["examples"],
            auc=scores.auc,
            logloss=scores.logloss,
            calibration=scores.calibration,
            online_auc=scores.auc if is_online else None,
            frozen_auc=metrics[FROZEN].auc if is_online else None,
            stream_examples=stream.examples if stream else None,
            bad_records=stream.bad_records if stream else None,
            tables={name: len(self.model.embeddings.tables[name]) for name in self.model.spec.features},
            model=self.model.spec.network,
            device=options.device,
            epochs=options.epochs,
            batch_size=self._trainer.batch_size,
            seconds=time.perf_counter() - self._started,
            out=options.out,
            resumed_at=self._resumed_at,
            longest_pause=self._checkpoints.longest_pause if self._checkpoints else None,
        )

    def _saved_run(self) -> dict[str, Any] | None:
        """A follower resumes its own run unasked: to start again would lose all that the stream no longer holds."""
        options, saved = self._options, None
        if not (options.resume or options.follow):
            return None
        if self._tier:
            from gpuemb.training.workers import published_extras

            saved = published_extras(self._tier, options.device)
        elif options.out:
            saved = newest_extras(options.out)
        if options.resume and saved is None and not rank():
            _log.warning("there is no snapshot to resume from, so training starts from the beginning")
        return saved if options.resume or (saved and saved.get("follows")) else None

    def _make_trainer(self, batch_size: int) -> None:
        options = self._options
        settings: Any = {"batch_size": batch_size, "lr": options.lr, "dense_lr": options.dense_lr}
        self._trainer: Trainer
        if self._tier:
            from gpuemb.training.workers import TierCheckpoints, WorkerTrainer

            self._trainer = WorkerTrainer(self.model, self._tier, prefetch=options.prefetch, **settings)
            self._record = RunRecord(self._trainer, self._layout, self._data, options)
            self._checkpoints = TierCheckpoints(self._tier, self._trainer, self._record, options)
            return
        self._trainer = Trainer(self.model, **settings)
        self._record = RunRecord(self._trainer, self._layout, self._data, options)
        if options.out:
            checkpoints = Checkpoints(options.out, self._trainer, self._record, options)
            self._checkpoints = self._stack.enter_context(checkpoints)

    def _train(self, steps: Iterable[Batch | None]) -> None:
        for _ in steps:
            if self._checkpoints:
                self._checkpoints.after_step()

    def _tracked(self, batches: Iterable[Batch], title: str, rows: int) -> Iterator[Batch]:
        task = self._progress.add_task(title, total=rows)
        for batch in batches:
            yield batch
            self._progress.advance(task, len(batch))
        self._progress.update(task, completed=rows)


def default_batch_size(rows: int) -> int:
    """The largest power of two from 32 to 4,096 that leaves an epoch at least 256 steps to learn in."""
    return 1 << min(max((rows // 256).bit_length() - 1, 5), 12)
