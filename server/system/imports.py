"""Makes a process's large imports quicker."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def lasting_objects() -> Iterator[None]:
    """The garbage collector rests meanwhile, and never looks at the objects that exist at the end.

    Otherwise it goes through PyTorch's objects again and again as they are made, for a quarter of the import's time.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()
