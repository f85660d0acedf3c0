"""Serve recommendation models whose embedding tables do not fit in memory.

The public names load on first use, so a program that only needs `Client` never imports torch.
"""

import importlib
import sys
import types
from typing import TYPE_CHECKING, Any

from .errors import (
    BundleError,
    ColdrowError,
    DeadlineExceededError,
    ExportError,
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
    ResourceExhaustedError,
    StorageError,
    UnauthenticatedError,
    UnavailableError,
)

if TYPE_CHECKING:
    from .clients.client import AsyncClient, Client
    from .clients.publisher import Publisher
    from .clients.streamer import Streamer
    from .export.arrays import Table, export_tables
    from .export.model import export
    from .export.offload import offload
    from .models.local import Model, load
    from .planner.layout import lay_out
    from .planner.plan import plan
    from .planner.result import Plan
    from .result import Result
    from .updates.snapshots.snapshot import open_snapshot
    from .wire.bags import bags
    from .wire.catalog import Catalog
    from .wire.channels import Tls

__version__ = "0.1.0"
__all__ = [
    "AsyncClient",
    "BundleError",
    "Catalog",
    "Client",
    "ColdrowError",
    "DeadlineExceededError",
    "ExportError",
    "InvalidArgumentError",
    "Model",
    "NotFoundError",
    "PermissionDeniedError",
    "Plan",
    "Publisher",
    "ResourceExhaustedError",
    "Result",
    "StorageError",
    "Streamer",
    "Table",
    "Tls",
    "UnauthenticatedError",
    "UnavailableError",
    "bags",
    "export",
    "export_tables",
    "lay_out",
    "load",
    "offload",
    "open_snapshot",
    "plan",
]

_HOMES = {
    "AsyncClient": ".clients.client",
    "Catalog": ".wire.catalog",
    "Client": ".clients.client",
    "Model": ".models.local",
    "Plan": ".planner.result",
    "Publisher": ".clients.publisher",
    "Result": ".result",
    "Streamer": ".clients.streamer",
    "Table": ".export.arrays",
    "Tls": ".wire.channels",
    "bags": ".wire.bags",
    "export": ".export.model",
    "export_tables": ".export.arrays",
    "lay_out": ".planner.layout",
    "load": ".models.local",
    "offload": ".export.offload",
    "open_snapshot": ".updates.snapshots.snapshot",
    "plan": ".planner.plan",
}


class _Package(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = getattr(importlib.import_module(_HOMES[name], __name__), name)
        setattr(self, name, value)
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the subpackage `export` would otherwise hide the function of that name.
        if not (name in _HOMES and isinstance(value, types.ModuleType)):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *__all__})


sys.modules[__name__].__class__ = _Package
