"""`gpuemb join`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from gpuemb.cli import values
from gpuemb.cli.output import JsonFlag, print_json

_WELL_FORMED = (
    "A record is one JSON object in UTF-8, on a line that ends in LF or CRLF, with a request_id and a time in Unix "
    "seconds. Only an action may have a label, 0 or 1."
)


def _duration(help: str) -> Any:
    return Option(parser=values.duration, metavar="DURATION", help=help)


def join(
    features: Annotated[str, Option(metavar="SRC", help="Logged requests: a directory or kafka://HOST:PORT/TOPIC.")],
    actions: Annotated[str, Option(metavar="SRC", help="What users did: a directory or a topic.")],
    out: Annotated[str, Option(metavar="DST", help="Where examples go: a directory or a topic.")],
    window: Annotated[float, _duration("How long a request waits for an action: 90, 15m, 3d.")],
    archive: Annotated[str | None, Option(metavar="DST", help="A second copy, for batch training.")] = None,
    negative_rate: Annotated[float, Option(metavar="R", help="Share of negatives to keep.")] = 1.0,
    hold_positives: Annotated[
        bool, Option("--hold-positives", help="Emit a positive when its window closes, with the negatives of its time.")
    ] = False,
    max_delay: Annotated[
        float | None, _duration("How far out of time order a stream may be.  [default: 10m, or the window if less]")
    ] = None,
    idle_after: Annotated[
        float | None, _duration("Close windows without a stream that is silent this long.  [default: never]")
    ] = None,
    checkpoint_every: Annotated[
        float | None, _duration("Time between checkpoints, at which examples appear.  [default: 10s]")
    ] = None,
    state: Annotated[
        Path | None, Option(metavar="DIR", help="Checkpoints and set-aside records.  [default: OUT/.joiner]")
    ] = None,
    once: Annotated[bool, Option("--once", help="Join what is there now, close every window and end.")] = False,
    print_sql: Annotated[bool, Option("--print-sql", help="Print the job for a Flink cluster; run nothing.")] = False,
    json: JsonFlag = False,
) -> None:
    """Join logged features with later actions into training examples, on Apache Flink."""
    from gpuemb.data.streams.location import parse_location
    from gpuemb.online.joiner import local, sql
    from gpuemb.online.joiner.job import Job

    destination = parse_location(out)
    if state is None:
        if not isinstance(destination, Path):
            raise ValueError("--out is a topic, so name a directory for checkpoints with --state")
        state = destination / ".joiner"
    job = Job(
        parse_location(features),
        parse_location(actions),
        destination,
        state.absolute(),
        window,
        archive=None if archive is None else parse_location(archive),
        max_delay=max_delay or min(window, Job.max_delay),
        negative_rate=negative_rate,
        checkpoint_every=checkpoint_every or Job.checkpoint_every,
        idle_after=idle_after,
        once=once,
        hold_positives=hold_positives,
    )
    if print_sql and json:
        print_json({"sql": sql.script(job)})
    elif print_sql:
        typer.echo(sql.script(job))
    else:
        typer.echo(f"Joining into {job.out}; checkpoints and set-aside records are in {job.state}", err=True)
        counts = local.run(job, lambda counts: typer.echo(_describe(counts), err=True))
        if any(count for name, count in counts.items() if name.startswith("malformed")):
            typer.echo(f"{_WELL_FORMED} The malformed records are in {job.state / 'set-aside'}", err=True)
        if json:
            print_json(dict(counts))
        else:
            typer.echo(f"Done: {_describe(counts)}")


def _describe(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in counts.items())
