"""What `make gpu-check` does around its commands, which need a GPU."""

import sys
from importlib import metadata

import pytest

from benchmarks import gpu_check


def test_a_missing_dependency_is_named_before_anything_runs(monkeypatch):
    installed = metadata.distributions
    monkeypatch.setattr(metadata, "distributions", lambda name: [] if name == "pydantic" else installed(name=name))
    monkeypatch.setattr(sys, "argv", ["gpu_check", "tests"])
    with pytest.raises(SystemExit, match=r"needs pydantic\. "):
        gpu_check.main()


@pytest.mark.parametrize(
    ("command", "outcome"),
    [(["true"], "passed"), (["false"], "exit status 1"), (["/nowhere/ncu"], "not installed")],
)
def test_outcomes(command, outcome):
    assert gpu_check.run("label", command)["outcome"] == outcome


def test_a_late_command_ends_with_its_children():
    """The child holds the output open, so `run` would not return while it lives."""
    assert gpu_check.run("label", ["sh", "-c", "sleep 3600 & wait"], seconds=0.5)["outcome"] == "timed out"


def test_every_sanitized_test_exists(pytestconfig):
    for path, _, name in (test.partition("::") for test in gpu_check.SANITIZED):
        assert f"def {name}" in (pytestconfig.rootpath / path).read_text()
