"""Turns a snapshot into a new version of a model, or into the state of another server."""

import contextlib
import os
import secrets
import shutil
from pathlib import Path

from ..bundle.documents import make_folder, sync_file, sync_folder
from ..bundle.folder import ModelFolder
from ..errors import ColdrowError, ExportError, quoted
from ..updates.compaction.fold import Folding
from ..updates.log import UpdateLog
from ..updates.safeguards import Witness
from ..updates.snapshots.snapshot import Snapshot
from ..updates.state_folder import folder_of, lock_state_dir
from .distributed.process_group import ProcessGroup
from .write.staging import staged


def publish(snapshot: Snapshot, path: Path) -> Path:
    """Publishes a version that contains the snapshot's updates and records the last one's sequence number."""
    snapshot._require_whole()
    with staged(path, (), ProcessGroup()) as staging:
        folding = Folding(staging.path, lambda _: None)
        manifest, _ = folding.run(snapshot._base, snapshot._changes(staging.path), snapshot.update_sequence)
        return staging.publish(manifest.model_copy(update={"created": snapshot.created}))


def restore(snapshot: Snapshot, path: Path, state_dir: Path) -> Path:
    """Publishes the snapshot's base as a version, and gives the model its log and its publishers' sequences."""
    snapshot._require_whole()
    model = ModelFolder.at(path)
    folder = folder_of(state_dir, model.name)
    with contextlib.ExitStack() as stack:
        try:
            make_folder(folder)
            stack.callback(os.close, lock_state_dir(state_dir))
            if (folder / "log").exists():
                raise ExportError(
                    f"{state_dir} has an update log of model {quoted(model.name)}. Give a new state folder."
                )
            # The draft goes among the bases, because a server removes what it does not know there after a crash.
            draft = folder / "bases" / secrets.token_hex(8)
            stack.callback(shutil.rmtree, draft, ignore_errors=True)
            draft.mkdir(parents=True)
            for file in (snapshot.path / "log").iterdir():
                with file.open("rb") as original, (draft / file.name).open("xb") as copy:
                    shutil.copyfileobj(original, copy)
                    sync_file(copy)
            with contextlib.closing(UpdateLog(draft)) as log:
                log.record(bases=[])
                # The log skips the numbers that versions contain. Otherwise a rollback to such a version would pass
                # over new updates that had been given the same numbers.
                if not log.state.joined and (used := _last_sequence_in(model)) > log.state.sequence:
                    log.skip_to(used)
            sync_folder(draft)
            with staged(path, (), ProcessGroup()) as staging:
                for name in snapshot._base.manifest.files():
                    snapshot._base.link_or_copy(name, staging.path / name)
                version = staging.publish(snapshot._base.manifest)
            Witness(folder).path.unlink(missing_ok=True)
            draft.rename(folder / "log")
            sync_folder(folder)
        except OSError as error:
            raise ExportError(f"The snapshot cannot be restored: {error}. Mend that and run it again.") from None
    return version


def _last_sequence_in(model: ModelFolder) -> int:
    last = 0
    for version in model.versions():
        with contextlib.suppress(ColdrowError):
            last = max(last, model.open(version).manifest.update_sequence)
    return last
