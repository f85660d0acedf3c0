"""Runs `coldrow serve` as a child process on free loopback ports, for the demo, examples and benchmarks."""

import contextlib
import json
import os
import subprocess
import sys
import threading
from collections.abc import Mapping
from typing import Any, Self

from .errors import UnavailableError


class ServerProcess:
    """Ready when the constructor returns. Keywords are the flags of `serve`, as in `cache_size="1GiB"`.

    The log tells when the server is ready, so its format and level cannot be chosen.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        environment: Mapping[str, str] | None = None,
        **settings: object,
    ) -> None:
        settings = {"port": 0, "metrics_port": 0} | settings | {"log_format": "json", "log_level": "info"}
        if not (settings.get("memory") or settings.get("plan")):  # The caller shares the container's memory.
            environment = {"COLDROW_CACHE_SIZE": "1GiB", **(environment or os.environ)}
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items() if value is not None]
        self.process = subprocess.Popen(
            [sys.executable, "-m", "coldrow", "serve", *flags, "--", os.fspath(path)],
            stderr=subprocess.PIPE,
            env=environment,
            text=True,
            errors="replace",
        )
        self.events: list[dict[str, Any]] = []  # The server's log. A line that is not JSON is an event too.
        self._started = threading.Event()
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()
        try:
            self._started.wait()
            ready = next((event for event in self.events if event["event"] == "ready"), None)
            if ready is None:
                raise UnavailableError("The server did not start: " + "\n".join(e["event"] for e in self.events))
        except BaseException:
            self.stop()
            raise
        self.port, self.metrics_port = ready["port"], ready["metrics_port"]
        self.target = f"127.0.0.1:{self.port}"

    def stop(self) -> int:
        """Sends SIGTERM, waits for the drain, and returns the exit status."""
        self.process.terminate()
        try:
            self.process.wait(60)
        except subprocess.TimeoutExpired:
            self.process.kill()
        self._reader.join(10)
        return self.process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _read_log(self) -> None:
        assert self.process.stderr
        with self.process.stderr as lines:
            for line in lines:
                self.events.append(_event_of(line))
                if self.events[-1]["event"] == "ready":
                    self._started.set()
        self._started.set()


def _event_of(line: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if line.startswith('{"time"'):
            return json.loads(line)
    return {"event": line.rstrip()}
