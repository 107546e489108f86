"""The `gpuemb` command. Each command is a module here, and imports torch only once it runs."""

import signal
import sys
from collections.abc import Callable

import typer

from gpuemb import __version__
from gpuemb.cli.allocator import collect_garbage_rarely, exit_without_collecting, keep_freed_memory
from gpuemb.cli.demo import demo
from gpuemb.cli.doctor import doctor
from gpuemb.cli.inspect import inspect
from gpuemb.cli.join import join
from gpuemb.cli.output import with_plain_errors
from gpuemb.cli.ps import ps
from gpuemb.cli.serve import serve
from gpuemb.cli.sync import sync
from gpuemb.cli.train import train

COMMANDS: list[Callable[..., None]] = [demo, train, serve, ps, sync, inspect, join, doctor]

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
for command in COMMANDS:
    # The other services name their variables themselves. These two give --out and --features different meanings.
    prefix = f"GPUEMB_{command.__name__.upper()}" if command in (train, join) else None
    app.command(context_settings={"auto_envvar_prefix": prefix})(with_plain_errors(command))


@app.callback(invoke_without_command=True)
def root(version: bool = typer.Option(False, "--version", help="Print the version and exit.")) -> None:
    """Collisionless, growing embedding tables for PyTorch recommenders."""
    if version:
        typer.echo(f"gpuemb {__version__}")
        raise typer.Exit


def main() -> None:
    # Unwinding, unlike the default, removes scratch files.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    keep_freed_memory()
    collect_garbage_rarely()
    try:
        app(prog_name="gpuemb")
    finally:
        exit_without_collecting()
