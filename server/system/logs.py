"""Structured logs. The message is a fixed phrase, and everything that users wrote goes in fields."""

import json
import logging
import select
import sys
from datetime import UTC, datetime

_STANDARD_ERROR = 2
_PATIENCE_MS = 500
_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime"}


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool, fields: dict[str, object]) -> None:
        super().__init__()
        self._as_json = as_json
        self._fields = fields

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields = self._fields | {key: value for key, value in vars(record).items() if key not in _STANDARD}
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        if self._as_json:
            head = {"time": time, "level": record.levelname.lower(), "event": record.getMessage()}
            return json.dumps(head | fields, default=str)
        # repr() escapes line breaks and terminal controls, so a name cannot forge a line.
        pairs = (f"{key}={value!r}" for key, value in fields.items())
        return " ".join([time[11:23], record.levelname.ljust(7), record.getMessage(), *pairs])


class _Handler(logging.Handler):
    """Writes to standard error. If nobody reads that, lines are dropped, as waiting would stop the server."""

    def __init__(self) -> None:
        super().__init__()
        self._dropped = 0

    def emit(self, record: logging.LogRecord) -> None:
        if self._dropped:
            record.lines_dropped_before = self._dropped
        try:
            line, room = f"{self.format(record)}\n", select.poll()
            room.register(_STANDARD_ERROR, select.POLLOUT)
            while line and room.poll(0 if self._dropped else _PATIENCE_MS):
                print(line[: select.PIPE_BUF], end="", file=sys.stderr, flush=True)
                line = line[select.PIPE_BUF :]
            self._dropped = self._dropped + 1 if line else 0
        except OSError:
            self._dropped += 1


def configure_logging(style: str, level: str, **fields: object) -> None:
    """`style` is "json", "text", or "auto" for text on a terminal. `fields` go on every line."""
    handler = _Handler()
    handler.setFormatter(_Formatter(style == "json" or (style == "auto" and not sys.stderr.isatty()), fields))
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("coldrow").setLevel(level.upper())
