"""The manual against the commands' own options."""

import re
from pathlib import Path

import pytest
import typer.main

from gpuemb.cli import app

ROOT = Path(__file__).parents[2]
COMMANDS = typer.main.get_command(app).commands
PAGES = {"serve": ["serving", "sync"], "ps": ["distributed"], "sync": ["sync"], "join": ["joiner"]}
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z-]*")


def flags_of(name):
    return {flag for option in COMMANDS[name].params for flag in option.opts if flag.startswith("--")}


def section_of(name):
    sections = (ROOT / "docs/cli.md").read_text().split("\n## ")
    return next(section for section in sections if section.startswith((f"`gpuemb {name}`", name)))


@pytest.mark.parametrize("name", COMMANDS)
def test_every_option_is_described(name):
    pages = [(ROOT / f"docs/{page}.md").read_text() for page in PAGES.get(name, ())] or [section_of(name)]
    shared = section_of("Secrets") if name in PAGES else ""
    assert flags_of(name) - {"--json"} - set(FLAG.findall("".join([*pages, shared]))) == set()


@pytest.mark.parametrize("name", [*sorted(COMMANDS.keys() - PAGES.keys()), "Secrets"])
def test_every_described_option_exists(name):
    assert set(FLAG.findall(section_of(name))) - flags_of("sync" if name == "Secrets" else name) == set()


def test_every_command_line_shown_uses_options_that_exist():
    text = "".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]).replace("\\\n", " ")
    shown = re.findall(rf"gpuemb ({'|'.join(COMMANDS)}) ([^`\n─│]*)", text)
    assert {name for name, _ in shown} >= PAGES.keys()
    assert [(name, flag) for name, rest in shown for flag in set(FLAG.findall(rest)) - flags_of(name)] == []
