"""The files in which a state folder keeps an operator's choices for each model, such as its pin or its split."""

from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from ..bundle.documents import RESTORE, Document, file_name_for, make_folder, sync_folder, write_file
from ..errors import BundleError, ResourceExhaustedError, quoted

Choice = TypeVar("Choice", bound=Document)


@dataclass(frozen=True)
class KeptChoices(Generic[Choice]):
    kind: type[Choice]
    folder: str
    subject: str  # How an error names the choice.
    remedy: str  # What to do if the file cannot be written.

    def read(self, state_dir: Path | None, model: str) -> Choice | None:
        if state_dir is None or not (path := self._path_of(state_dir, model)).exists():
            return None
        try:
            return self.kind.read(path)
        except BundleError as error:
            raise type(error)(
                f"{self.subject} of model {quoted(model)} cannot be read: "
                f"{str(error).removesuffix(RESTORE)}To go on all the same, delete that file."
            ) from None

    def write(self, state_dir: Path, model: str, choice: Choice | None) -> None:
        """None removes the file."""
        path = self._path_of(state_dir, model)
        try:
            make_folder(path.parent)
            if choice:
                write_file(draft := path.with_suffix(".tmp"), choice.to_bytes())
                draft.replace(path)
            else:
                path.unlink(missing_ok=True)
            sync_folder(path.parent)
        except OSError as error:
            raise ResourceExhaustedError(
                f"The change is serving, but a restart would forget it: {path} cannot be written ({error.strerror}). "
                f"{self.remedy}"
            ) from None

    def _path_of(self, state_dir: Path, model: str) -> Path:
        return state_dir / self.folder / f"{file_name_for(model)}.json"
