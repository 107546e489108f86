import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
import typer
from typer.testing import CliRunner

from gpuemb.cli import app
from gpuemb.cli.train import Format, Network
from gpuemb.cli.values import duration
from gpuemb.data.layout import FORMATS
from gpuemb.models.click import NETWORKS

REAL_LOGS = Path(__file__).parents[3] / "shared" / "data"
DAY = 86400
# One event an hour. Each user is active for a few hours only; three items stay popular.
EVENTS = [
    (f"u{hour // 3 + hour % 2}", hour % 3, int(hour % 3 == 0), 1_700_000_000 + 3600 * hour) for hour in range(500)
]
OPTIONS = ["--label", "click", "--features", "user,item", "--time", "time", "--device", "cpu"]


@pytest.fixture
def log(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text("user,item,click,time\n" + "".join(",".join(map(str, event)) + "\n" for event in EVENTS[::-1]))
    return path


def run(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)


def report(*arguments):
    result = run(*arguments, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("model", ["deepfm", "dlrm"])
def test_trains_and_reports(log, model, device):
    result = report("train", log, *OPTIONS, "--model", model, "--epochs", 5, "--device", device)
    assert (result["examples"], result["train_examples"], result["holdout_examples"]) == (500, 400, 100)
    assert result["tables"] == {"user": len({user for user, *_ in EVENTS[:400]}), "item": 3}
    assert result["auc"] > 0.99
    assert result["logloss"] < 0.6


def test_the_plain_report(log):
    result = run("train", log, *OPTIONS)
    assert [line.split()[0] for line in result.stdout.splitlines()[:5]] == [
        "examples",
        "model",
        "auc",
        "logloss",
        "tables",
    ]
    assert "Training" in result.stderr


def test_a_seed_repeats_and_the_hbm_limit_changes_nothing(log):
    runs = [["--seed", 1], ["--seed", 1, "--hbm-limit", "64MiB"], ["--seed", 2]]
    first, again, other = (report("train", log, *OPTIONS, "--split", "random", *more)["logloss"] for more in runs)
    assert first == again != other


def test_no_holdout_trains_on_everything(log):
    result = report("train", log, *OPTIONS, "--holdout", 0)
    assert (result["train_examples"], result["auc"]) == (500, None)


def test_admission(log):
    counts = Counter(user for user, *_ in EVENTS[:400])
    tables = report("train", log, *OPTIONS, "--admit-after", 3)["tables"]
    assert tables == {"user": sum(count >= 3 for count in counts.values()), "item": 3}
    assert 0 < report("train", log, *OPTIONS, "--admit-probability", 0.1)["tables"]["user"] < len(counts) / 2


def test_ttl_follows_event_time(log):
    recent = {user for user, _, _, time in EVENTS[:400] if time >= EVENTS[399][3] - 2 * DAY}
    assert report("train", log, *OPTIONS, "--ttl", "2d", "--batch-size", 1)["tables"] == {
        "user": len(recent),
        "item": 3,
    }


def test_ttl_refuses_dates_that_would_be_read_as_seconds(tmp_path):
    path = tmp_path / "days.csv"
    path.write_text("user,item,click,time\n" + "".join(f"{day},1,{day % 2},202401{day:02}\n" for day in range(1, 31)))
    assert "YYYYMMDD" in run("train", path, *OPTIONS, "--ttl", "2d").stderr
    options = ["--ttl", "2d", "--time-format", "%Y%m%d", "--batch-size", 1]
    assert report("train", path, *OPTIONS, *options)["tables"]["user"] == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--features", "user,sku"], "has no column 'sku'"),
        (["--label", "click>1"], "'click>1' has one class: it is false for all 500 rows"),
        (["--label", "time<1701000000"], "false for all 100 hold-out rows"),
        (["--label", "click>>1"], "cannot read the label"),
        (["--dense", "user"], "line 2: in column 'user'"),
        (["--ttl", "1d", "--epochs", 2], "--ttl with a time column needs --epochs 1"),
        (["--holdout", 1], "--holdout must be"),
        (["--hbm-limit", "plenty"], "plenty"),
        (["--lr", 1e30, "--holdout", 0], "diverged"),
        (["missing.csv"], "missing.csv does not exist"),
        pytest.param(
            ["--device", "cuda"],
            "cuda",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="has a GPU"),
        ),
    ],
)
def test_an_error_is_one_line(log, options, message):
    result = run("train", log, *OPTIONS, *options, "--json")
    assert (result.exit_code, result.stdout) == (1, "")
    (line,) = result.stderr.strip().splitlines()
    assert line.startswith("Error: ")
    assert message in line


def test_a_time_split_needs_a_time(log):
    assert "--time" in run("train", log, "--label", "click", "--features", "user", "--split", "time").stderr


def test_durations():
    assert [duration(text) for text in ["90", "1.5m", "12H", "30d", "2w"]] == [
        90,
        90,
        DAY / 2,
        30 * DAY,
        14 * DAY,
    ]
    for text in ["", "0", "-1d", "1M", "1 month", "nan"]:
        with pytest.raises(typer.BadParameter):
            duration(text)


def test_the_choices_are_those_of_the_library():
    assert (set(Format), set(Network)) == (set(FORMATS), set(NETWORKS))


def test_help_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "gpuemb", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "train" in result.stdout
    assert not {"torch", "numpy", "pyarrow", "duckdb"} & set(result.stderr.split())


@pytest.mark.skipif(not REAL_LOGS.is_dir(), reason=f"the real logs are not in {REAL_LOGS}")
@pytest.mark.parametrize(
    ("files", "options", "examples", "auc"),
    [
        ("ml-latest-small/ratings.csv", "--format movielens --split random", 100_836, 0.79),
        ("movietweetings/ratings.dat", "--format movielens --label rating>=7", 141_695, 0.76),
        (
            "kuairand/*.parquet",
            "--label is_click --features user_id,video_id,author_id,tab --time time_ms",
            228_329,
            0.72,
        ),
    ],
)
def test_real_logs(files, options, examples, auc):
    result = report("train", *sorted(REAL_LOGS.glob(files)), *options.split())
    assert result["examples"] == examples
    assert result["auc"] >= auc


def test_training_saving_and_resuming_never_import_the_compiler(log, tmp_path):
    code = "import sys; sys.modules['torch._dynamo'] = None; from gpuemb.cli import main; main()"
    command = [sys.executable, "-c", code, "train", log, *OPTIONS, "--out", tmp_path / "model", "--resume", "--json"]
    reports = [json.loads(subprocess.check_output([*command, "--epochs", epochs])) for epochs in "12"]
    assert [one["resumed_at"] for one in reports] == [0, 400]
