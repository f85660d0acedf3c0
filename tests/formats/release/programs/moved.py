"""Lets the release's test models be imported with today's code. Their modules import internals that have moved."""

import importlib
import importlib.util
import sys

if not importlib.util.find_spec("coldrow.runtime.model"):
    sys.modules["coldrow.runtime.model"] = importlib.import_module("coldrow.models.loaded_model")
