"""Settles each table's row type, shards and storage from the arguments of `export`."""

import dataclasses
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ..bundle.plan_file import Choices
from ..errors import ExportError, quoted
from .sharding import SSD_TABLES_KEY, TablePlan, check_table_names, plan_table
from .sources.rows import RowSource

_PLACING = (SSD_TABLES_KEY, "storage", "plan")


def matches(pattern: Any, name: str) -> bool:
    """In a pattern, `*` stands for any text, dots included. Nothing else is special."""
    return isinstance(pattern, str) and bool(re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), name))


def value_for(values: Mapping[str, Any], names: Sequence[str]) -> Any:
    """A name goes before a pattern, and a longer pattern before a shorter one."""
    keys = [name for name in names if name in values] or sorted(
        (key for key in values if "*" in str(key) and any(matches(key, name) for name in names)),
        key=len,
        reverse=True,
    )
    return values[keys[0]] if keys else None


class TableOptions:
    """Options are dicts by a table's name or by a pattern. A table may have several names: the bundle's comes first."""

    def __init__(
        self, on_ssd: Sequence[str], plan: Choices, in_base: Collection[str], *, dtype: Any, **options: Any
    ) -> None:
        self._in_base = in_base
        self._dtype = None if isinstance(dtype, Mapping) else dtype
        options |= {
            "dtype": dtype if isinstance(dtype, Mapping) else None,
            SSD_TABLES_KEY: dict.fromkeys(on_ssd, "ssd"),
            "plan": plan.tables,
        }
        self._options: dict[str, Any] = {name: {} if values is None else values for name, values in options.items()}
        for option, values in self._options.items():
            if not isinstance(values, Mapping):
                advice = f" For all tables, give {{'*': {quoted(values)}}}." if isinstance(values, str) else ""
                raise ExportError(f"{option}= must be a dict by table name, not {quoted(values)}.{advice}")

    def places(self, names: Sequence[str], by_pattern: bool = True) -> bool:
        """Tells whether the SSD list, `storage`, the plan or a delta's base has one of the names."""
        if names[0] in self._in_base:
            return True
        if not by_pattern:
            return any(name in self._options[option] for option in _PLACING for name in names)
        return any(self.get(option, names) is not None for option in _PLACING)

    def check_names(self, tables: Collection[str], in_dense_part: Collection[str]) -> None:
        """`in_dense_part` has the paths of the plain embedding modules that have not become tables."""
        known = dict.fromkeys([*tables, *in_dense_part])
        for option, values in self._options.items():
            for key in values:
                if key in tables or any(matches(key, name) for name in tables):
                    continue
                if any(matches(key, name) for name in in_dense_part):
                    raise ExportError(
                        f"{option} names {quoted(key)}, which stays in the dense part. To make a table of it, "
                        f"name it in storage= or in {SSD_TABLES_KEY} too."
                    )
                if any(name.startswith(f"{key}.") for name in known):
                    raise ExportError(
                        f"{option} names {quoted(key)}, which holds tables but is none. Did you mean '{key}.*'?"
                    )
                check_table_names(option, [key], known)

    def get(self, option: str, names: Sequence[str]) -> Any:
        return value_for(self._options[option], names)

    def plan(self, names: Sequence[str], source: RowSource, sharding: Any = None, storage: Any = "cpu") -> TablePlan:
        """`sharding` goes before the options, and `storage` applies if they give none."""
        choice, on_ssd = self.get("plan", names), self.get(SSD_TABLES_KEY, names)
        dtype, named = self.get("dtype", names) or self._dtype, self.get("storage", names) or on_ssd
        if sharding is None and (sharding := self.get("sharding", names)) is None:
            sharding = choice and choice.sharding
        if choice and not source.fixed_dtype:
            dtype = dtype or choice.dtype
        plan = plan_table(names[0], source, dtype, sharding, named or (choice and choice.storage) or storage)
        if on_ssd and all(placed != "ssd" for _, placed in plan.shards):
            raise ExportError(f"Table {quoted(names[0])} is in {SSD_TABLES_KEY}, but storage= puts none of it on SSD.")
        return dataclasses.replace(plan, fixed=bool(named))
