"""The joiner on real Flink, through the command. `make test-flink` runs these."""

import json
import re
import subprocess
from collections import Counter
from ipaddress import ip_address
from pathlib import Path

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest

import gpuemb
from gpuemb.data.layout import Layout
from gpuemb.online.joiner import flink, sql
from gpuemb.online.joiner.job import Job
from tests.data.helpers import read
from tests.joiner.helpers import command, joiner, lines, put, records, require_flink, wait_until

pytestmark = pytest.mark.flink
KUAIRAND = Path(__file__).parents[3] / "shared" / "data" / "kuairand"
T = 1_700_000_000
IDS = [2**64 - 1, -(2**63), 2**53 + 1, "007", "00001e10", 'é"}\\ 😀']
MALFORMED = [
    b"not json",
    b"[1]",
    b'{"time": 1700000000}',
    b'{"request_id": "m", "time": "noon"}',
    b'{"request_id": "m"}',
    b'{"request_id": ["m"], "time": 1700000000}',
    b'{"request_id": "m", "time": 99999999999}',
    b'{"request_id": "m\xff", "time": 1700000000}',
    b'{"request_id": "m", "time": 1700000000, "label": 7}',
    b'{"request_id": "m", "time": 1700000000',
]


@pytest.fixture(autouse=True)
def installed():
    require_flink()


def event(request_id, seconds, **fields):
    return {"request_id": request_id, "time": T + seconds, **fields}


def labels(folder):
    return sorted((each["request_id"], each["label"]) for each in records(folder))


def driver_and_jvm(process):
    (driver,) = psutil.Process(process.pid).children()
    (jvm,) = driver.children()
    return driver, jvm


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_once_joins_samples_archives_and_counts(tmp_path):
    folder = tmp_path / "it's; -- a 'dir', é:%20"
    cases = ["twice", "edge", "after", "skewed", "declined", "ms"]
    trailing = [json.dumps(event("m", 0)).encode() + tail for tail in (b" {}", b" x", b"}")]
    put(folder / "features", [event(f"id{n}", 0, user=each) for n, each in enumerate(IDS)] + MALFORMED + trailing)
    put(folder / "features", [event(name, 0) for name in [*cases, "twice", 2**64 - 1]] + [b" "])
    put(folder / "features", [event(f"n{n}", 10**6 - 100 * n) for n in range(4000)])
    put(folder / "actions", [event(f"id{n}", 1) for n in range(len(IDS))] + MALFORMED)
    put(folder / "actions", [event("twice", 1), event("twice", 1), event("twice", 2), event("orphan", 1)])
    put(folder / "actions", [event("edge", 60), event("after", 60.001), event("skewed", -1)])
    put(folder / "actions", [event("declined", 1, label=0), event(str(2**64 - 1), 1), event("ms", T * 999 + 5)])
    join = command(folder, "--window=60", "--once", "--json", "--negative-rate=0.25", f"--archive={folder / 'all'}")

    counts = json.loads(subprocess.run(join, check=True, stdout=subprocess.PIPE).stdout)

    examples = records(folder / "out")
    assert counts.pop("examples") == len(examples)
    assert counts == {"late_features": 0, "late_actions": 0, "malformed_features": 13, "malformed_actions": 10}
    assert sorted(lines(folder / "all")) == sorted(lines(folder / "out"))
    positives = Counter(each["request_id"] for each in examples if each["label"])
    assert positives == Counter(["twice", "edge", "skewed", "ms", 2**64 - 1, *(f"id{n}" for n in range(len(IDS)))])
    assert len(examples) - len(positives) == pytest.approx(1000, abs=90)
    assert {each["negative_rate"] for each in examples} == {0.25}
    trained_on = read(Layout("label", ["user"], time="time"), *(folder / "out").glob("part-*"))
    assert sorted(each for bag in trained_on["ids0"] for each in bag) == sorted(gpuemb.hash_ids(IDS).tolist())
    again = subprocess.run(join, capture_output=True, text=True)
    assert again.returncode == 1
    assert "would be repeated" in again.stderr


def test_live_windows_late_records_and_loopback(tmp_path):
    features, actions, out = (tmp_path / name for name in ("features", "actions", "out"))
    put(features, [event(name, 0) for name in ("quick", "none", "slow")] + [event("open", 500)])
    put(actions, [event("quick", 1), event("early", 501)])
    with joiner(tmp_path, "--window=1000", "--max-delay=10") as process:
        wait_until(lambda: labels(out) == [("quick", 1)], process)  # long before its window closes
        children = driver_and_jvm(process)
        sockets = [each for child in children for each in child.net_connections() if each.status == "LISTEN"]
        addresses = [ip_address(each.laddr.ip) for each in sockets]
        assert addresses
        assert all((getattr(each, "ipv4_mapped", None) or each).is_loopback for each in addresses)
        assert (
            "another joiner" in subprocess.run(command(tmp_path, "--window=1"), capture_output=True, text=True).stderr
        )

        put(features, [event("early", 500), event("late", 100)])
        (actions / "log").write_text(json.dumps(event("slow", 2)) + "\n")
        wait_until(lambda: len(labels(out)) == 3, process)
        put(features, [event("next", 1100)])
        with (actions / "log").open("a") as log:  # a file may grow
            print(json.dumps(event("tick", 1100, label=0)), file=log)
        wait_until(lambda: len(labels(out)) == 4, process)
        put(actions, [event("none", 5), event("quick", 1100), event("next", 1101)])
        aside = out / ".joiner" / "set-aside"
        wait_until(lambda: len(labels(out)) >= 5 and len(records(aside)) >= 3, process)
        process.kill()
        wait_until(lambda: all(map(has_ended, children)))
    put(features, [event("resumed", 1102)])
    put(actions, [event("resumed", 1103)])
    with joiner(tmp_path, "--window=1000", "--max-delay=10") as process:  # its first batches are gone by now
        wait_until(lambda: len(labels(out)) >= 6, process)
    assert len(records(aside)) == 3
    assert labels(out) == [("early", 1), ("next", 1), ("none", 0), ("quick", 1), ("resumed", 1), ("slow", 1)]
    late = {(each["stream"], each["reason"], json.loads(each["record"])["request_id"]) for each in records(aside)}
    assert late == {("features", "late", "late"), ("actions", "late", "slow"), ("actions", "late", "none")}


def test_printed_sql_runs_on_flinks_own_connector(tmp_path):
    put(tmp_path / "features", [event("yes", 0), event("no", 0), event("later", 100)])
    put(tmp_path / "actions", [event("yes", 1), event("tick", 100, label=0)])
    printed = command(tmp_path, "--window=10", "--checkpoint-every=1", "--print-sql")
    # Flink's SQL client is not complete on PyPI, so this does its splitting.
    sets, *statements = subprocess.check_output(printed, text=True).rstrip(";\n").split(";\n\n")
    settings = dict(re.findall(r"SET '(.*)' = '(.*)'", sets))
    with flink.running(settings, statements, tmp_path / "work", tmp_path / "log") as process:
        wait_until(lambda: labels(tmp_path / "out") == [("no", 0), ("yes", 1)], process)


def test_held_positives_come_with_the_negatives_of_their_time(tmp_path):
    features, actions, out, state = (tmp_path / name for name in ("features", "actions", "out", "state"))
    put(features, [event("yes", 0), event("yes", 0), event("no", 0), event("fresh", 95), event("later", 100)])
    put(actions, [event("yes", 1), event("yes", 2), event("fresh", 96), event("tick", 100, label=0)])
    put(actions, [{"request_id": "fresh"}])
    job = Job(features, actions, out, state, window=10, max_delay=1, checkpoint_every=1, hold_positives=True)
    with flink.running(sql.settings(job, {}), sql.statements(job, {}), tmp_path / "work", tmp_path / "log") as process:
        wait_until(lambda: ("no", 0) in labels(out) and ("yes", 1) in labels(out), process)
        assert labels(out) == [("no", 0), ("yes", 1)]
        put(features, [event("open", 120)])
        put(actions, [event("open", 121)])
        wait_until(lambda: len(labels(out)) >= 4, process)
    assert labels(out) == [("fresh", 1), ("later", 0), ("no", 0), ("yes", 1)]


def test_a_failure_names_its_root_cause(tmp_path):
    with flink.running({}, ["SELECT * FROM nowhere"], tmp_path / "work", tmp_path / "log") as process:
        assert process.wait() == 1
    assert flink.failure(tmp_path / "log").endswith("Object 'nowhere' not found")


def as_delayed_files(events, random):
    """40 files in order of arrival. Each event is up to an hour on its way, and 2% come twice."""
    events = events + [events[index] for index in random.choice(len(events), len(events) // 50)]
    arrivals = np.array([each["time"] for each in events]) + random.uniform(0, 3600, len(events))
    return [[events[index] for index in part] for part in np.array_split(arrivals.argsort(), 40)]


@pytest.mark.skipif(not KUAIRAND.is_dir(), reason="needs KuaiRand in ../shared/data")
def test_kuairand_joins_back_to_its_labels_through_a_kill(tmp_path):
    names = ["user_id", "video_id", "author_id", "tab"]
    columns = [*names, "time_ms", "play_time_ms", "is_click"]
    rows = pq.read_table(sorted(KUAIRAND.glob("*.parquet")), columns=columns).to_pylist()
    requests = [
        {"request_id": n, "time": row["time_ms"] / 1000, **{name: row[name] for name in names}}
        for n, row in enumerate(rows)
    ]
    clicks = [
        {"request_id": n, "time": (row["time_ms"] + row["play_time_ms"]) / 1000 + later}
        for n, row in enumerate(rows)
        for later in ([0, 86400] if n % 10 == 0 else [0])
        if row["is_click"]
    ]
    random = np.random.default_rng(0)
    streams = {"features": as_delayed_files(requests, random), "actions": as_delayed_files(clicks, random)}
    out, options = tmp_path / "out", ["--window=3d", "--max-delay=1h"]

    def deliver(part):
        for name, files in streams.items():
            for events in files[part]:
                put(tmp_path / name, events)

    deliver(slice(30))
    with joiner(tmp_path, *options) as process:
        wait_until(lambda: any(b'"label":0' in line for line in lines(out)), process)
        driver_and_jvm(process)[1].kill()
        assert process.wait() == 1
    assert 0 < len(lines(out)) < len(rows) * 3 // 4
    deliver(slice(30, None))
    for name in streams:  # a much later record on each stream closes every window
        put(tmp_path / name, [event("end", 0, **({"label": 0} if name == "actions" else {}))])
    with joiner(tmp_path, *options) as process:
        wait_until(lambda: len(lines(out)) >= len(rows), process)

    expected = [each | {"label": row["is_click"], "negative_rate": 1} for each, row in zip(requests, rows, strict=True)]
    assert sorted(records(out), key=lambda each: each["request_id"]) == expected
    assert not records(out / ".joiner" / "set-aside")
