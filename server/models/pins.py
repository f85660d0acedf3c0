"""The operator's choices of version that outlast a restart: a kept pin, and the versions that were rolled back."""

import contextlib
from pathlib import Path

from ..bundle.documents import Document, Record
from ..bundle.folder import ModelFolder
from ..errors import ColdrowError
from .kept_choices import KeptChoices


class RolledBack(Record):
    version: int
    digest: str  # A new export under the same number is another version.


class Pins(Document):
    pinned: int | None = None
    rolled_back: list[RolledBack] = []

    def barred_in(self, folder: ModelFolder) -> list[int]:
        """The versions there that were rolled back, and have not been exported anew."""
        barred = []
        for entry in self.rolled_back:
            with contextlib.suppress(ColdrowError):
                if folder.open(entry.version).manifest.digest() == entry.digest:
                    barred.append(entry.version)
        return barred

    def rolled_back_but(self, version: int | None) -> list[RolledBack]:
        return [entry for entry in self.rolled_back if entry.version != version]


_KEPT = KeptChoices(Pins, "pins", "The pin and the rollbacks", "Mend that, or serve with --pin.")
write_pins = _KEPT.write


def read_pins(state_dir: Path | None, model: str) -> Pins:
    return _KEPT.read(state_dir, model) or Pins()
