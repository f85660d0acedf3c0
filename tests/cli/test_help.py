import re
import subprocess
import sys

# One process shows every command's help.
SCRIPT = """
import contextlib, sys, typer
from coldrow import cli

def show(words, command):
    cli.app.registered_commands.clear()  # Each start registers them all.
    cli.app.registered_groups.clear()
    sys.argv[1:] = [*words, "--help"]
    with contextlib.suppress(SystemExit):
        cli.main()
    command = command or typer.main.get_command(cli.app)
    for word, below in getattr(command, "commands", {}).items():
        show([*words, word], below)

show([], None)
"""


def test_help_shows_no_value_for_a_flag_and_no_bounds():
    text = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True)
    assert all(f"Usage: coldrow {words}" in text for words in ("trace", "serve", "compare", "models pin"))
    assert not re.findall(r"<bool>|x *[<>]=|<=x|\d{15}", text)
