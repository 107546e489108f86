"""The job as Flink SQL. Records stay text from source to sink, so that no id is ever rounded or respelled."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from textwrap import dedent

from gpuemb.data.streams.fields import LABEL, NEGATIVE_RATE, REQUEST_ID, TIME
from gpuemb.data.streams.location import Location, Topic
from gpuemb.online.joiner.job import Job
from gpuemb.online.joiner.staging import RECEIPT, Stage

_NO_TIME = "TO_TIMESTAMP_LTZ(0, 3)"  # marks a malformed record, and never moves a watermark
_LONGEST_OUTAGE = 7 * 86400.0
_ONE_LINE = r"REGEXP_REPLACE(line, '[\r\n]', ' ')"  # a Kafka message may span lines
_UNCLOSED = f"REGEXP_REPLACE({_ONE_LINE}, '[}}]\\s*$', '')"
_ACTION_LABEL = f"COALESCE(JSON_VALUE(line, 'lax $.{LABEL}'), '1')"
_CHECKS = {
    "features": [
        f"NOT JSON_EXISTS(line, 'strict $.{LABEL}')",
        f"NOT JSON_EXISTS(line, 'strict $.{NEGATIVE_RATE}')",
        # Flink's parser ignores whatever follows the first object; a key added at the end would not be found.
        f"""JSON_EXISTS({_UNCLOSED} || ',"{LABEL}":0}}', 'strict $.{LABEL}')""",
        r"REGEXP(line, '[}]\s*$')",
    ],
    "actions": [f"{_ACTION_LABEL} IN ('1', '1.0', 'true', '0', '0.0', 'false')"],
}


def script(job: Job) -> str:
    """For Flink's SQL client. It needs nothing of gpuemb's on the cluster."""
    sets = [f"SET {quote(key)} = {quote(value)}" for key, value in settings(job, {}).items()]
    return ";\n".join(sets) + ";\n\n" + ";\n\n".join(statements(job, {})) + ";"


def settings(job: Job, stages: Mapping[str, Stage]) -> dict[str, str]:
    # The wait for a batch's receipt is not silence.
    between_batches = 3 * job.checkpoint_every if stages else 0
    return {
        "pipeline.name": "gpuemb join",
        "execution.runtime-mode": "streaming",
        "state.backend.type": "rocksdb",
        "execution.checkpointing.dir": f"file://{job.checkpoints}",
        "execution.checkpointing.interval": _milliseconds(job.checkpoint_every),
        "execution.checkpointing.incremental": "true",
        "execution.checkpointing.externalized-checkpoint-retention": "RETAIN_ON_CANCELLATION",
        # How long a finished request's id is remembered, by the wall clock. Waiting features expire in event time.
        "table.exec.state.ttl": _milliseconds(job.window + 2 * job.max_delay + _LONGEST_OUTAGE),
        "table.exec.source.idle-timeout": _milliseconds(job.idle_after + between_batches if job.idle_after else 0),
        "table.exec.interval-join.min-cleanup-interval": "0 ms",
        "table.local-time-zone": "UTC",
        # Read each source once, so that all sinks agree on which records were late.
        "table.optimizer.reuse-optimize-block-with-digest-enabled": "true",
    }


def statements(job: Job, stages: Mapping[str, Stage]) -> list[str]:
    """The last one starts the job. A source that has a stage is read from there."""
    sinks = {**job.sinks, "set_aside": job.set_aside}
    views = [_joined(job), *[_HELD] * job.hold_positives, _examples(job), _SET_ASIDE]
    inserts = [f"INSERT INTO {name}_sink SELECT line FROM examples;" for name in job.sinks]
    inserts.append("INSERT INTO set_aside_sink SELECT line FROM set_aside;")
    for name, stage in stages.items():
        sinks[f"{name}_receipts"] = stage.receipts
        inserts.append(f"INSERT INTO {name}_receipts_sink SELECT line FROM checked_{name} WHERE verdict = 'receipt';")
    return [
        *(_source(job, name, _source_options(job, place, stages.get(name))) for name, place in job.sources.items()),
        *(_table(f"{name}_sink", ["line STRING"], _sink_options(job, place)) for name, place in sinks.items()),
        *(_checked(name, name in stages) for name in job.sources),
        *(dedent(view).strip() for view in views),
        "\n  ".join(["EXECUTE STATEMENT SET BEGIN", *inserts]) + "\nEND",
    ]


def quote(text: str) -> str:
    if not text.isprintable():
        raise ValueError("paths and Kafka properties must not hold line breaks or other unprintable characters")
    return "'" + text.replace("'", "''") + "'"


def _source(job: Job, name: str, options: dict[str, str]) -> str:
    request_id = f"JSON_VALUE(line, 'lax $.{REQUEST_ID}')"
    ticks = f"TRY_CAST(JSON_VALUE(line, 'lax $.{TIME}') AS DOUBLE)"
    milliseconds = f"{ticks} * IF({ticks} < 1e11, 1000, 1)"
    checks = [
        f"{request_id} <> ''",
        r"NOT REGEXP(line, '\x{FFFD}')",  # what Java makes of bytes that are not UTF-8
        *_CHECKS[name],
        f"{milliseconds} BETWEEN 1 AND (UNIX_TIMESTAMP() + 86400) * 1000",
    ]
    is_valid = "\n    AND ".join(checks)
    # Capped at the present, or one fast clock would make every other record late.
    watermark = f"IF(ts < CURRENT_TIMESTAMP, ts, CURRENT_TIMESTAMP) - {_interval(job.max_delay)}"
    columns = [
        "line STRING",
        f"request_id AS {request_id}",
        f"ts AS TO_TIMESTAMP_LTZ(CAST(CASE WHEN {is_valid}\n    THEN {milliseconds} + 0.5 ELSE 0 END AS BIGINT), 3)",
        # The end of bounded input closes every window, so until then its order does not matter.
        f"WATERMARK FOR ts AS {_NO_TIME if job.once else watermark}",
    ]
    return _table(name, columns, options)


def _checked(name: str, is_staged: bool) -> str:
    receipts = f" WHEN line LIKE '{RECEIPT}%' THEN 'receipt'" if is_staged else ""
    return dedent(f"""\
        CREATE TEMPORARY VIEW checked_{name} AS
        SELECT line, request_id, ts, CASE{receipts}
          WHEN ts = {_NO_TIME} THEN IF(REGEXP(line, '^\\s*$'), 'blank', 'malformed')
          WHEN ts < CURRENT_WATERMARK(ts) THEN 'late'
          ELSE 'ok' END AS verdict
        FROM {name}""")


def _joined(job: Job) -> str:
    """A late action may still find its window open. Late features stay out: their action may be gone."""
    moment = "f.ts" if job.hold_positives else "PROCTIME() AS emitted"
    return f"""
        CREATE TEMPORARY VIEW joined AS
        SELECT f.request_id, f.line, a.request_id IS NOT NULL AS positive, {moment}
        FROM (SELECT * FROM checked_features WHERE verdict = 'ok') AS f
        LEFT JOIN (
          SELECT request_id, ts FROM checked_actions
          WHERE verdict IN ('ok', 'late') AND {_ACTION_LABEL} IN ('1', '1.0', 'true')
        ) AS a
        ON f.request_id = a.request_id
          AND a.ts BETWEEN f.ts - {_interval(job.max_delay)} AND f.ts + {_interval(job.window)}"""


# A join holds its watermark back by its window. So a second join, which matches nothing since malformed records have
# no time, lets each row go when its window closes. Unlike a sort by time, it drops no row that comes later than that.
_HELD = """
    CREATE TEMPORARY VIEW held AS
    SELECT j.request_id, j.line, j.positive, PROCTIME() AS emitted
    FROM joined AS j
    LEFT JOIN (SELECT request_id, ts FROM checked_actions WHERE verdict = 'malformed') AS n
    ON j.request_id = n.request_id AND n.ts BETWEEN j.ts AND j.ts + INTERVAL '0.001' SECOND"""


def _examples(job: Job) -> str:
    """Sampling hashes the request id, so a replay keeps the same negatives."""
    rate = float(job.negative_rate)
    last_kept, rows = f"{round(rate * 2**48) - 1:012x}", "held" if job.hold_positives else "joined"
    return f"""
        CREATE TEMPORARY VIEW examples AS
        SELECT {_UNCLOSED}
          || ',"{LABEL}":' || IF(positive, '1', '0') || ',"{NEGATIVE_RATE}":{rate!r}}}' AS line
        FROM (SELECT *, ROW_NUMBER() OVER (PARTITION BY request_id ORDER BY emitted) AS nth FROM {rows})
        WHERE nth = 1 AND (positive OR SUBSTRING(MD5(request_id), 1, 12) <= '{last_kept}')"""


_SET_ASIDE = """
    CREATE TEMPORARY VIEW set_aside AS
    SELECT JSON_OBJECT('stream' VALUE origin, 'reason' VALUE verdict, 'record' VALUE line) AS line
    FROM (
      SELECT CAST('features' AS STRING) AS origin, verdict, line FROM checked_features
      UNION ALL SELECT CAST('actions' AS STRING), verdict, line FROM checked_actions
    ) WHERE verdict IN ('late', 'malformed')"""


def _source_options(job: Job, place: Location, stage: Stage | None) -> dict[str, str]:
    if isinstance(place, Topic):
        ends = {"scan.bounded.mode": "latest-offset"} if job.once else {}
        defaults = {"scan.startup.mode": "earliest-offset", "properties.isolation.level": "read_committed"}
        return _topic_options(place, {**defaults, "properties.group.id": "gpuemb-join", **ends})
    if job.once:
        return _directory_options(place)
    if stage:
        return {**_directory_options(stage.batches), "source.monitor-interval": "100 ms"}
    return {**_directory_options(place), "source.monitor-interval": "1 s"}


def _sink_options(job: Job, place: Location) -> dict[str, str]:
    if isinstance(place, Topic):
        job_name = hashlib.sha256(str(job.state).encode()).hexdigest()[:12]
        exactly_once = {
            "sink.delivery-guarantee": "exactly-once",
            "sink.transactional-id-prefix": f"gpuemb-{job_name}-{place.name}",
            "properties.transaction.timeout.ms": "900000",  # the most that a broker allows by default
        }
        return _topic_options(place, exactly_once)
    # A file shows only at the first checkpoint after it is rolled. Batches follow checkpoints, so this is the next.
    return {
        **_directory_options(place),
        "sink.rolling-policy.rollover-interval": _milliseconds(job.checkpoint_every / 3),
        "sink.rolling-policy.check-interval": _milliseconds(job.checkpoint_every / 8),
    }


def _directory_options(path: Path) -> dict[str, str]:
    return {"connector": "filesystem", "path": f"file://{path}", "format": "raw"}


def _topic_options(topic: Topic, defaults: dict[str, str]) -> dict[str, str]:
    options = {"connector": "kafka", "topic": topic.name, "format": "raw"}
    properties = {"bootstrap.servers": topic.servers, **topic.properties}
    return options | defaults | {f"properties.{key}": value for key, value in properties.items()}


def _table(name: str, columns: list[str], options: dict[str, str]) -> str:
    fields = ",\n  ".join(columns)
    pairs = ",\n  ".join(f"{quote(key)} = {quote(value)}" for key, value in options.items())
    return f"CREATE TEMPORARY TABLE {name} (\n  {fields}\n) WITH (\n  {pairs}\n)"


def _interval(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    clock = f"{minutes // 60 % 24:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
    return f"INTERVAL '{minutes // 1440} {clock}' DAY(3) TO SECOND(3)"


def _milliseconds(seconds: float) -> str:
    return f"{round(seconds * 1000)} ms"
