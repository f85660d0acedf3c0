"""All that coldrow asks of a broker: a series of messages, numbered from 1, of which the oldest may be dropped."""

from pathlib import Path
from typing import NamedTuple, Protocol

from ...config.settings import read_text
from ...errors import InvalidArgumentError

APPEND_SECONDS = 10
ASK_SECONDS = 2


class Bounds(NamedTuple):
    dropped: int  # The messages up to this one have passed the log's retention.
    last: int


class Message(NamedTuple):
    number: int
    data: bytes


class Reader(Protocol):
    def read(self, seconds: float) -> list[Message]:
        """The next messages in order, as soon as there is one. A number is left out only if the log has lost it."""

    def close(self) -> None: ...


class Broker(Protocol):
    """Many threads may call it at once. Whatever may pass, such as an outage, is an UnavailableError."""

    def append(self, data: bytes) -> int:
        """Returns the message's number once the broker has replicated it. After an error it may still be there."""

    def bounds(self) -> Bounds: ...

    def reader(self, first: int) -> Reader: ...

    def close(self) -> None: ...


def read_options(path: Path) -> dict[str, str]:
    """Errors never quote a line, as it may hold a password."""
    options = {}
    for number, line in enumerate(read_text(path, "The shared log's config file").splitlines(), 1):
        if (line := line.strip()) and not line.startswith("#"):
            key, equals, value = line.partition("=")
            if not equals:
                raise InvalidArgumentError(f"Line {number} of {path} is not KEY=VALUE. Start a comment with #.")
            options[key.strip()] = value.strip()
    return options
