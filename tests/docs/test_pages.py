"""What can be checked in the manual without running its examples."""

import importlib.util
import json
import re
import string
import tomllib

import pytest
import yaml

from coldrow.config.settings import gather_settings
from tests.docs.not_run import BY_PAGE, reason_not_to_run
from tests.docs.pages import (
    PAGES,
    command_line,
    command_named,
    examples_of,
    flags_of,
    prose_of,
    server_flags,
    text_of,
    words_of,
)
from tests.docs.test_examples import FOLLOWED
from tests.support.servers import ROOT

each_page = pytest.mark.parametrize("page", PAGES)


@each_page
def test_each_example_is_run_or_listed_with_a_reason(page):
    examples = list(examples_of(page))
    to_run = [example.text for example in examples if not reason_not_to_run(page, example)]
    assert page in FOLLOWED or not to_run, "Follow the page in test_examples.py, or list these in not_run.py."
    unused = [start for start in BY_PAGE.get(page, ()) if not any(e.text.startswith(start) for e in examples)]
    assert not unused, "Take these out of not_run.py."


@each_page
def test_the_examples_that_cannot_run_are_well_formed(page):
    variables = {}
    for example in (example for example in examples_of(page) if reason_not_to_run(page, example)):
        if example.language == "sh":
            check_command(words_of(string.Template(example.text).safe_substitute(variables)), variables)
        elif example.language == "python":
            compile("def forward(self):\n" + re.sub("(?m)^", "    ", example.text), page, "exec")
        elif example.language == "json":
            json.loads(example.text)


def check_command(words, variables):
    for word in words:
        if re.match(r"(deploy|examples|tests)/", word):
            assert (ROOT / word).exists()
    match words:
        case [assignment] if "=" in assignment:
            variables.update([assignment.split("=", 1)])
        case ["coldrow", "serve", *_]:
            gather_settings(server_flags(words[1:]), {}, None)
        case ["coldrow", *arguments]:
            flags_of(arguments)
        case ["make", target, *_]:
            assert re.search(rf"^{target}:", text_of("Makefile"), re.MULTILINE)
        case ["python", "-m", module, *_]:
            assert importlib.util.find_spec(module)
        case ["pip", "install", *packages]:
            extras = tomllib.loads(text_of("pyproject.toml"))["project"]["optional-dependencies"]
            assert set(re.findall(r"\[(\w+)\]", " ".join(packages))) <= extras.keys()
        case ["helm", *_]:
            for key in re.findall(r"--set ([\w.]+)=", " ".join(words)):
                values = yaml.safe_load(text_of("deploy/helm/coldrow/values.yaml"))
                for part in key.split("."):
                    values = values[part]


@each_page
def test_the_commands_and_flags_in_the_text_exist(page):
    def flags_in(command):
        own = {flag for option in command.params for flag in (*option.opts, *option.secondary_opts)}
        return own.union({"--help"}, *map(flags_in, getattr(command, "commands", {}).values()))

    for span in re.findall(r"`([^`]+)`", prose_of(page)):
        flags = set(re.findall(r"(?<!\S)--[a-z][-a-z0-9]*", span))
        if named := re.match(r"coldrow((?: [a-z]+){1,2})(?!\S)", span):
            assert flags <= flags_in(command_named(named[1].split())[0]), span
        elif span.startswith("--") and page not in PAGES_OF_OTHER_PROGRAMS:
            assert flags <= flags_in(command_line()) | FLAGS_OF_OTHER_PROGRAMS, span


PAGES_OF_OTHER_PROGRAMS = ("docs/performance.md", "docs/reliability.md", "examples/README.md")
FLAGS_OF_OTHER_PROGRAMS = {"--input-tensor-format", "--request-parameter", "--scale"}


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_the_links_lead_somewhere(page):
    def leads_somewhere(link):
        file, _, anchor = link.partition("#")
        target = (ROOT / page).parent / file if file else ROOT / page
        return target.exists() and (not anchor or anchor in anchors_of(target))

    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page))
    assert [link for link in links if not leads_somewhere(link)] == []


def test_the_readme_lists_every_page():
    assert set(re.findall(r"^\| \[.*?\]\((.*?)\)", text_of("README.md"), re.MULTILINE)) == {*PAGES} - {"README.md"}


def test_the_pages_that_the_code_names_exist():
    files = [file for folder in ("server", "clients") for file in (ROOT / folder).rglob("*.py")]
    assert {page for file in files for page in re.findall(r"docs/[-\w]+\.md", file.read_text("utf-8"))} <= {*PAGES}
