"""Reads the examples out of the manual's Markdown."""

import functools
import pkgutil
import re
import shlex
from importlib import import_module
from typing import NamedTuple

import typer

from coldrow import cli
from tests.support.servers import ROOT

PAGES = sorted(
    str(path.relative_to(ROOT)) for pattern in ("*.md", "docs/*.md", "examples/*.md") for path in ROOT.glob(pattern)
)
_BLOCK = re.compile(r"^( *)```(\w*)\n(.*?)^\1```", re.DOTALL | re.MULTILINE)


class Example(NamedTuple):
    """One command of a shell's block, or the whole of any other block."""

    language: str
    text: str
    shown: str = ""  # What a `console` block shows below the command.


def text_of(page):
    return (ROOT / page).read_text("utf-8")


def prose_of(page):
    return _BLOCK.sub("", text_of(page))


def examples_of(page):
    for _, language, text in _BLOCK.findall(text_of(page)):
        if language == "sh":
            yield from (Example("sh", command) for command in _commands(text))
        elif language == "console":
            for part in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]:
                yield Example("sh", *part.split("\n", 1))
        else:
            yield Example(language, text)


def words_of(command):
    return shlex.split(command, comments=True)


def _commands(text):
    command = ""
    for line in text.replace("\\\n", "").splitlines(keepends=True):
        command += line
        try:
            if words_of(command):
                yield command.strip()
            command = ""
        except ValueError:  # A quote is still open.
            continue
    assert not command, f"A quote is never closed in: {command}"


@functools.cache
def command_line():
    app = typer.Typer()
    for found in pkgutil.iter_modules(cli.__path__):
        getattr(import_module(f"coldrow.cli.{found.name}"), "register", lambda _: None)(app)
    return typer.main.get_command(app)


def command_named(words):
    """The command that the words after `coldrow` name, and the remaining words."""
    command = command_line()
    while words and hasattr(command, "commands") and not words[0].startswith("-"):
        command, words = command.commands[words[0]], words[1:]
    return command, words


def flags_of(words):
    """Parses the words after `coldrow`, and runs nothing."""
    command, arguments = command_named(words)
    return command.make_context("coldrow", list(arguments)).params


def server_flags(words):
    """The flags of `coldrow serve` as the settings take them."""
    flags = {name: value for name, value in flags_of(words).items() if value}
    marks = {name: ";" if name == "shard_servers" else "," for name in flags if isinstance(flags[name], list | tuple)}
    return flags | {name: mark.join(flags[name]) for name, mark in marks.items()}
