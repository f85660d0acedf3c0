"""The operator's choices of version that outlast a restart: a kept pin, and the versions that were rolled back."""

import contextlib
from pathlib import Path

from ..bundle.documents import RESTORE, Document, Record, file_name_for, make_folder, sync_folder, write_file
from ..bundle.folder import ModelFolder
from ..errors import BundleError, ColdrowError, ResourceExhaustedError, quoted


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


def read_pins(state_dir: Path | None, model: str) -> Pins:
    if state_dir is None or not (path := _path_of(state_dir, model)).exists():
        return Pins()
    try:
        return Pins.read(path)
    except BundleError as error:
        raise type(error)(
            f"The pin and the rollbacks of model {quoted(model)} cannot be read: "
            f"{str(error).removesuffix(RESTORE)}To go on without them, delete that file."
        ) from None


def write_pins(state_dir: Path, model: str, pins: Pins) -> None:
    path = _path_of(state_dir, model)
    try:
        make_folder(path.parent)
        write_file(draft := path.with_suffix(".tmp"), pins.to_bytes())
        draft.replace(path)
        sync_folder(path.parent)
    except OSError as error:
        raise ResourceExhaustedError(
            f"The change is serving, but a restart would forget it: {path} cannot be written ({error.strerror}). "
            "Mend that, or serve with --pin."
        ) from None


def _path_of(state_dir: Path, model: str) -> Path:
    return state_dir / "pins" / f"{file_name_for(model)}.json"
