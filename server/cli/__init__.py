"""The command line. Each module here that has `register(app)` adds its commands.

Commands import torch only when they run, so `--help` and the clients start fast.
"""

import importlib
import io
import pkgutil
import sys
from typing import Annotated, Any

import typer
from typer import rich_utils

from .. import __version__
from ..errors import ColdrowError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback(invoke_without_command=True)
def _root(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """Serve recommendation models whose embedding tables do not fit in memory."""
    if version:
        print(f"coldrow {__version__}")
        raise typer.Exit


def _name_values(command: Any) -> None:
    """In the help, a flag shows no value, and a bounded number no range."""
    for option in command.get_params(typer.Context(command)):
        if option.param_type_name == "option" and option.metavar is None:
            if option.is_flag:
                option.metavar = ""
            elif getattr(option, "min", None) is not None:
                option.metavar = "<number>"
    for below in getattr(command, "commands", {}).values():
        _name_values(below)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Names may be in any script, whatever the locale.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    for found in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f".{found.name}", __name__)
        if hasattr(module, "register"):
            module.register(app)
    command = typer.main.get_command(app)
    rich_utils.RANGE_STRING = ""  # Bounds are checks, which an error states when a value is past them.
    _name_values(command)
    try:
        command(prog_name="coldrow")
    except ColdrowError as error:
        sys.exit(f"error: {error}")
