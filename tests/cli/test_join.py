"""What `gpuemb join` hands to Flink, and says once that has ended."""

import pytest
from typer.testing import CliRunner

from gpuemb.cli import app
from gpuemb.online.joiner import local


@pytest.mark.parametrize("malformed", [0, 2])
def test_malformed_records_are_explained(tmp_path, monkeypatch, malformed):
    monkeypatch.setattr(local, "run", lambda job, report: {"malformed_actions": malformed, "examples": 5})
    result = CliRunner().invoke(app, ["join", "--features=a", "--actions=b", f"--out={tmp_path}", "--window=1"])
    assert result.stdout == f"Done: {malformed} malformed actions, 5 examples\n"
    assert (f"are in {tmp_path}/.joiner/set-aside" in result.stderr) == bool(malformed)


def test_hold_positives_reaches_the_job():
    command = ["join", "--features=a", "--actions=b", "--out=c", "--window=1", "--print-sql"]
    plain, holding = (CliRunner().invoke(app, command + more).stdout for more in ([], ["--hold-positives"]))
    assert ("VIEW held" in plain, "VIEW held" in holding) == (False, True)
