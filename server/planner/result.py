"""The `Plan` that `coldrow.plan` returns: the choices of a plan file, with their estimate."""

import os
from pathlib import Path

from ..bundle.plan_file import Choices
from ..errors import InvalidArgumentError
from . import report
from .estimate import Estimate


class Plan(Choices):
    """Made by `coldrow.plan`. Printing it gives the tables that `coldrow plan` shows."""

    estimate: Estimate

    def __str__(self) -> str:
        return report.as_text(self, self.estimate)

    def to_json(self) -> str:
        return self.model_dump_json(indent=1)

    def to_html(self) -> str:
        return report.as_html(self, self.estimate)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the plan as JSON, for `export(plan=...)` and `coldrow serve --plan`."""
        try:
            Path(path).expanduser().write_text(self.to_json() + "\n", "utf-8")
        except OSError as error:
            raise InvalidArgumentError(f"{path} cannot be written: {error.strerror}.") from None
