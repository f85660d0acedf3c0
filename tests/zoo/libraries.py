"""Imports deepctr-torch and torch-rechub without a network call, and without what only their training loops need."""

import importlib
import sys
from unittest.mock import MagicMock

# `deepctr_torch.utils` holds nothing but a check that asks PyPI for the newest version during the import.
_STUBS = ["deepctr_torch.utils", "torch_rechub.trainers", "pandas", "sklearn"]
_STUBS += ["sklearn.cluster", "sklearn.metrics", "sklearn.preprocessing"]


def imported(name):
    """The stubs are gone afterwards, because pyarrow and others look for pandas in `sys.modules`."""
    stubs = {stub: MagicMock() for stub in _STUBS if stub not in sys.modules}
    sys.modules.update(stubs)
    try:
        return importlib.import_module(name)
    finally:
        for stub in stubs:
            del sys.modules[stub]
