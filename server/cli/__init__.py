"""The command line. Each module here that has `register(app)` adds its commands.

Commands import torch only when they run, so `--help` and the clients start fast.
"""

import importlib
import pkgutil
import sys
from typing import Annotated

import typer

from .. import __version__
from ..errors import ColdrowError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback(invoke_without_command=True)
def _root(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """Serve recommendation models whose embedding tables do not fit in memory."""
    if version:
        print(f"coldrow {__version__}")
        raise typer.Exit


def main() -> None:
    for found in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f".{found.name}", __name__)
        if hasattr(module, "register"):
            module.register(app)
    try:
        app(prog_name="coldrow")
    except ColdrowError as error:
        sys.exit(f"error: {error}")
