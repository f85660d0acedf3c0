"""Does what a page says, as its reader would: in one folder, with one Python session and one server at a time."""

import contextlib
import io
import logging
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from coldrow.config.settings import gather_settings
from coldrow.process import ServerProcess
from tests.docs.not_run import reason_not_to_run
from tests.docs.pages import command_line, examples_of, server_flags, words_of
from tests.support.hosts import reserved_ports

GRPC, HTTP = "127.0.0.1:50051", "127.0.0.1:8080"
_FILE = re.compile(r"# (\w+\.(?:py|yaml))\n")
# A later flag overrides an earlier one. These keep a load test short, and its result independent of the host's speed.
_BRIEFLY = {"loadtest": ["--duration", "0.2", "--warm-up", "0", "--timeout", "60"], "compare": ["--requests", "5"]}


class Reader:
    def __init__(self, folder):
        self.folder, self.names, self.printed = folder, {}, ""
        self.server, self._served, self._blocks, self._stack = None, None, 0, contextlib.ExitStack()
        # What the pages' addresses stand for. Without a server, that is a port of our own on which nothing listens.
        (port,) = self._stack.enter_context(reserved_ports(1))
        self._nowhere = dict.fromkeys((GRPC, HTTP), f"127.0.0.1:{port}")
        self.stand_ins = dict(self._nowhere)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        self._stack.close()

    def follow(self, page, before=None, saved=None):
        """Runs the page's examples in order, and returns the names that its Python has set.

        `before` has a function to call before an example, and `saved` the file that a block is. Both go by how the
        example starts. A block of output must have been printed by the end, with any numbers.
        """
        before, saved, outputs, self.printed = dict(before or {}), saved or {}, [], ""
        for example in examples_of(page):
            for start in [start for start in before if example.text.startswith(start)]:
                with self.at_work():
                    before.pop(start)()
            if reason_not_to_run(page, example):
                continue
            if file := next((file for start, file in saved.items() if example.text.startswith(start)), None):
                (self.folder / file).write_text(example.text)
            elif example.language in ("", "json"):
                outputs.append(example.text)
            else:
                self.do(example)
        assert not before, f"{page} has no example that starts with {list(before)}"
        for output in outputs:
            assert _form(output) in _form(self.printed), (
                f"{page} shows\n{output}\nand this was printed:\n{self.printed}"
            )
        return self.names

    def do(self, example):
        if named := _FILE.match(example.text):
            (self.folder / named[1]).write_text(example.text)
        elif example.language == "python":
            self.python(example.text)
        elif example.language != "sh":
            pytest.fail(f"No test runs a block of {example.language}. List it in not_run.py:\n{example.text}")
        elif example.shown and example.text.startswith("cat "):
            (self.folder / example.text.split()[1]).write_text(example.shown)
        else:
            printed = " ".join(self.sh(example.text).split())
            for part in example.shown.split("...\n"):
                assert " ".join(part.split()) in printed

    def python(self, code):
        self._blocks += 1
        (file := self.folder / ".blocks" / str(self._blocks) / "model.py").parent.mkdir(parents=True, exist_ok=True)
        file.write_text(code := self.localized(code))
        with self.at_work():
            if "tritonclient" in code:  # It cannot share a process with coldrow's own messages of KServe.
                print(_output_of([sys.executable, "-c", f"{code}print(rows.tolist())"]))
            else:
                exec(compile(code, file, "exec"), self.names)

    def sh(self, command):
        """Returns what the command has printed."""
        known, command = len(self.printed), self.localized(command)
        program, *words = words_of(command)
        with self.at_work():
            if program == "curl":
                print(_output_of([program, "--silent", "--fail-with-body", "--noproxy", "*", *words]))
            elif program in ("cp", "echo"):
                print(_output_of(["sh", "-c", command]))
            elif program != "coldrow":
                pytest.fail(f"No test runs {program}. List it in not_run.py:\n{command}")
            elif words[0] == "serve":
                self._serve(words)
            elif words[0] == "sync":  # It takes the process's signals and log.
                print(_output_of([sys.executable, "-m", "coldrow", *words]))
            elif ">" in words:
                with open(words[-1], "w") as file, contextlib.redirect_stdout(file):
                    _coldrow(words[:-2])
            else:
                _coldrow(words)
        return self.printed[known:]

    def localized(self, text):
        return re.sub("|".join(map(re.escape, self.stand_ins)), lambda found: self.stand_ins[found[0]], text)

    def stop(self):
        server, self.server, self._served = self.server, None, None
        self.stand_ins |= self._nowhere
        assert not server or server.stop() == 0, server.events

    @contextlib.contextmanager
    def at_work(self):
        """In the reader's folder, with whatever is printed or logged added to `printed`."""
        handler, on_sigterm = logging.StreamHandler(output := io.StringIO()), signal.getsignal(signal.SIGTERM)
        with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(output):
            patch.chdir(self.folder)
            patch.syspath_prepend(self.folder)
            patch.setenv("COLDROW_TARGET", self.stand_ins[GRPC])
            patch.setattr(logging.getLogger("coldrow"), "handlers", [handler])
            try:
                yield
            finally:
                self.printed += output.getvalue()
                signal.signal(signal.SIGTERM, on_sigterm)
                sys.modules.pop("model", None)

    def _serve(self, words):
        """The server gets free ports on loopback. It replaces the one before, unless that had the same command."""
        if words == self._served:
            return
        self.stop()
        flags = server_flags(words)
        flags["path"] = gather_settings(flags, {}, flags.get("config") and Path(flags["config"])).path
        flags |= {"host": "127.0.0.1", "port": 0} | ({"http_port": 0} if "http_port" in flags else {})
        environment = {name: value for name, value in os.environ.items() if not name.startswith("COLDROW_")}
        self.server, self._served = ServerProcess(**flags, environment=environment), words
        self.stand_ins[GRPC] = self.server.target
        if self.server.http_port:
            self.stand_ins[HTTP] = f"127.0.0.1:{self.server.http_port}"


def _coldrow(words):
    """Runs the command in this process, which has imported PyTorch already."""
    words = [*words, *_BRIEFLY.get(words[0], []), *(["--p99-ms", "30000"] if "--p99-ms" in words else [])]
    assert not command_line()(words, standalone_mode=False), f"coldrow {' '.join(words)} has failed"


def _output_of(arguments):
    done = subprocess.run(arguments, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def _form(text):
    return re.sub(r"-?\d[-\d.,e]*(?<=\d)", "0", "".join(text.split()))
