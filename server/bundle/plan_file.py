"""A plan as `export` and `serve` take it: each table's storage and shards, and the cache's size."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from ..config.settings import Folded, Size, read_text
from ..errors import InvalidArgumentError, quoted
from .documents import check_format_version
from .encoding import RowType
from .manifest import Storage, Storages

FORMAT_VERSION = 1
_MOST_BYTES = 16 << 20
_Storage = Annotated[Storage, Folded]


class TableChoice(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    storage: _Storage | list[_Storage] | None = None  # This is one storage for the table, or one for each shard.
    # Only export reads these two fields. Where they are missing, export goes by its arguments.
    shards: Annotated[int, Field(gt=0)] | None = None
    dtype: Annotated[RowType, Folded] | None = None

    @property
    def sharding(self) -> tuple[str, int] | None:
        return ("row_wise", self.shards) if self.shards else None


def _spelled_out(value: Any) -> Any:
    return {"storage": value} if isinstance(value, str | list) else value


class Choices(BaseModel):
    """The content of a plan file. People edit that file, so it has no checksum."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    format_version: int = FORMAT_VERSION
    model: str = ""
    memory: Size | None = None
    cache_size: Size | None = None
    tables: dict[str, Annotated[TableChoice, BeforeValidator(_spelled_out)]] = {}

    @property
    def storages(self) -> Storages:
        return {name: choice.storage for name, choice in self.tables.items() if choice.storage is not None}


def choices_of(plan: Any) -> Choices:
    """Returns the choices of a plan or of a saved plan's path. None gives empty choices."""
    if plan is None or isinstance(plan, Choices):
        return plan or Choices()
    if not isinstance(plan, str | os.PathLike):
        raise InvalidArgumentError(
            f"plan= takes what coldrow.plan returns, or a saved plan's path, not {quoted(plan)}."
        )
    path = Path(plan)
    try:
        content = json.loads(read_text(path, "The plan", _MOST_BYTES).replace("\N{NO-BREAK SPACE}", " "))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InvalidArgumentError(f"The plan {path} is not JSON: {error}. `coldrow plan --out` writes one.") from None
    if isinstance(content, dict):
        content.pop("estimate", None)
        if isinstance(version := content.get("format_version"), int):
            check_format_version(version, FORMAT_VERSION, path)
    try:
        return Choices.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(str(part) for part in first["loc"][:3]) or "its top level"
        reason = first["msg"].removeprefix("Value error, ").rstrip(".")
        raise InvalidArgumentError(f"The plan {path} is not valid at {quoted(place)}: {reason}.") from None
