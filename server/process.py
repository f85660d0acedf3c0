"""Runs `coldrow serve` as a child process on free loopback ports, for the demo, examples and benchmarks."""

import contextlib
import json
import os
import subprocess
import sys
import threading
from collections.abc import Mapping
from typing import Any, Literal, Self

from .errors import UnavailableError


class ServerProcess:
    """Keywords are the flags of `serve`, as in `cache_size="1GiB"`.

    It is ready when the constructor returns, or with `wait=False` when `wait` does.
    The log tells when the server is ready, so its format and level cannot be chosen.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        environment: Mapping[str, str] | None = None,
        wait: bool = True,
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
        self._logged, self._has_ended = threading.Condition(), False
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()
        if wait:
            self.wait()

    def wait(self, until: Literal["ready", "listening"] = "ready") -> Self:
        """A server that waits for others is listening before it is ready."""

        def reached() -> dict[str, Any] | None:
            return next((event for event in self.events if event["event"] in ("ready", until)), None)

        try:
            with self._logged:
                self._logged.wait_for(lambda: reached() or self._has_ended)
            if (event := reached()) is None:
                raise UnavailableError("The server did not start: " + "\n".join(e["event"] for e in self.events))
        except BaseException:
            self.stop()
            raise
        self.port, self.metrics_port = event["port"], event["metrics_port"]
        self.target, self.http_port = f"127.0.0.1:{self.port}", event.get("http_port")
        return self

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
                with self._logged:
                    self.events.append(_event_of(line))
                    self._logged.notify_all()
        with self._logged:
            self._has_ended = True
            self._logged.notify_all()


def _event_of(line: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if line.startswith('{"time"'):
            return json.loads(line)
    return {"event": line.rstrip()}
