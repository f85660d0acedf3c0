"""The features that flags name."""

from collections.abc import Iterable, Sequence

from ..errors import InvalidArgumentError, listed, quoted, suggestion


def check_names(flag: str, given: Iterable[str], known: Sequence[str]) -> None:
    for name in given:
        if name not in known:
            raise InvalidArgumentError(
                f"{flag} names {quoted(name)}, which the model lacks.{suggestion(name, known)} It has {listed(known)}."
            )
