"""The files that a crash may leave, and that must soon be gone."""

import contextlib
import tempfile
from pathlib import Path

import coldrow
from coldrow.updates.log import UpdateLog
from coldrow.updates.state_folder import folder_of
from tests.support.servers import eventually


def assert_no_leftovers(state, model, others=list):
    """The model must have one version loaded. `others` lists further leftovers."""
    with contextlib.suppress(AssertionError):
        eventually(lambda: not (_leftovers(state, model) or others()), pause=0.05)
    assert not (found := [*_leftovers(state, model), *others()]), f"left over: {found}"


def _leftovers(state, model):
    live = folder_of(state, model.name)
    with tempfile.TemporaryDirectory() as scratch:  # The writer has the log itself open.
        for file in (live / "log").iterdir():
            Path(scratch, file.name).symlink_to(file)
        try:
            with contextlib.closing(UpdateLog(Path(scratch), read_only=True)) as log:
                recorded = {base.folder for base in log.state.bases}
        except coldrow.StorageError as error:
            return [error]
    return [
        *(base for base in live.glob("bases/*") if base.name not in recorded),
        *list(live.glob("overlays/*"))[1:],
        *state.glob("snapshots/.*"),
        *model.glob(".*"),
    ]
