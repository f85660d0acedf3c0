"""All models of the zoo, by name."""

from . import deepctr, rechub

ZOO = {entry.name: entry for entry in deepctr.ENTRIES + rechub.ENTRIES}
