"""Runs the joiner on this machine, from its latest checkpoint if it has one."""

import fcntl
import json
import shutil
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gpuemb.data.streams.directory import DirectorySource
from gpuemb.data.streams.location import Topic
from gpuemb.online.joiner import flink, sql
from gpuemb.online.joiner.job import Job
from gpuemb.online.joiner.staging import Stage

Counts = dict[str, int]
_PAUSE = 0.2


def run(job: Job, on_counts: Callable[[Counts], None] = lambda counts: None) -> Counts:
    """Returns only if `job.once`. Counts are of late and malformed records, over all runs of the job."""
    _require_inputs(job)
    job.set_aside.mkdir(parents=True, exist_ok=True)
    with _locked(job.state):
        recovery = _recovery(job)
        stages = _stages(job)
        settings = sql.settings(job, stages) | recovery
        log = job.state / "flink.log"
        counts = {f"{reason}_{stream}": 0 for reason in ("late", "malformed") for stream in ("features", "actions")}
        set_aside = DirectorySource(job.set_aside)
        with flink.running(settings, sql.statements(job, stages), job.state / "work", log) as process:
            while process.returncode is None:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_PAUSE)
                for stage in stages.values():
                    stage.advance()
                if _count(set_aside, counts):
                    on_counts(counts)
        if process.returncode:
            raise RuntimeError(f"Flink stopped with status {process.returncode}: {flink.failure(log)} (see {log})")
        # Flink may leave one, from which another run would ignore new files and report success.
        shutil.rmtree(job.checkpoints)
    if isinstance(job.out, Path):
        examples = DirectorySource(job.out)
        counts["examples"] = sum(map(len, iter(lambda: examples.poll(10_000), [])))
    return counts


def latest_checkpoint(job: Job) -> Path | None:
    """Numbers go on rising across restarts, and Flink writes `_metadata` last, by renaming."""
    whole = (path.parent for path in job.checkpoints.glob("*/chk-*/_metadata"))
    return max(whole, key=lambda path: int(path.name.removeprefix("chk-")), default=None)


def _stages(job: Job) -> dict[str, Stage]:
    if job.once:  # no window closes before the end, so order does not matter
        return {}
    return {name: Stage(place, job.staging / name) for name, place in job.sources.items() if isinstance(place, Path)}


def _count(set_aside: DirectorySource, counts: Counts) -> bool:
    before = sum(counts.values())
    while records := set_aside.poll(10_000):
        for record in records:
            fields = json.loads(record.data)
            counts[f"{fields['reason']}_{fields['stream']}"] += 1
    return sum(counts.values()) > before


def _require_inputs(job: Job) -> None:
    jars = flink.find_jars()
    if any(isinstance(place, Topic) for place in job.streams.values()) and not any(jars.glob("*connector-kafka*")):
        raise RuntimeError(f"Kafka topics need Flink's connector: put the flink-sql-connector-kafka jar in {jars}")
    for place in job.sources.values():
        if isinstance(place, Path) and not place.is_dir():
            raise ValueError(f"{place} is not a directory: create it, and put the JSON Lines files in it")
    flink.require_java()


@contextmanager
def _locked(state: Path) -> Iterator[None]:
    with (state / "lock").open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RuntimeError(f"another joiner is using {state}") from None
        yield


def _recovery(job: Job) -> dict[str, str]:
    """Settings that resume the job. Refuses any start that would repeat or lose examples."""
    identity = {name: str(place) for name, place in job.streams.items()} | {"once": job.once}
    identity |= {"hold_positives": True} if job.hold_positives else {}  # it adds a step that has state
    saved = job.state / "job.json"
    checkpoint = latest_checkpoint(job)
    if checkpoint is None:
        for place in (*job.sinks.values(), job.set_aside):
            if isinstance(place, Path) and any(place.glob("part-*")):
                raise ValueError(
                    f"{place} already holds a joiner's output, and {job.state} has no checkpoint to go on from, "
                    "so examples would be repeated: choose new directories, or the earlier --state"
                )
        if job.staging.exists():  # how far a run had read counts only with its checkpoint
            shutil.rmtree(job.staging)
        saved.write_text(json.dumps(identity))
        return {}
    if (earlier := json.loads(saved.read_text())) != identity:
        raise ValueError(
            f"{job.state} belongs to another job ({json.dumps(earlier)}): use those options, or a new --state"
        )
    return {"execution.state-recovery.path": f"file://{checkpoint}", "execution.state-recovery.claim-mode": "CLAIM"}
