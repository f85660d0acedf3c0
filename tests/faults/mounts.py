"""A small ext4 file system in a file, which can really fill up, turn read-only and lose power."""

import contextlib
import os
import subprocess


class NotAllowedError(Exception):
    """This user or this host cannot mount one."""


class Disk:
    def __init__(self, path, size_bytes=192 << 20):
        self.path, self._image, self._size_bytes = path, path.with_suffix(".image"), size_bytes

    def __enter__(self):
        self.path.mkdir()
        with self._image.open("xb") as file:
            file.truncate(self._size_bytes)
        try:
            _run("mkfs.ext4", "-q", "-b4096", "-m0", "-Elazy_itable_init=0,lazy_journal_init=0", self._image)
            self._mount()
        except OSError as error:
            raise NotAllowedError(f"it needs root, mkfs.ext4 and loop devices: {error}") from None
        return self

    def __exit__(self, *_):
        _run("umount", "--lazy", self.path)
        self._image.unlink()

    def lose_power(self):
        """Only what has reached the device stays. Its users must have been killed."""
        before, written = None, self._image.read_bytes()
        while written != before:
            before, written = written, self._image.read_bytes()
        _run("umount", self.path)
        self._image.unlink()
        self._image.write_bytes(written)
        self._mount()

    @contextlib.contextmanager
    def full(self):
        """Gives a function that takes what has been freed since."""

        def fill():
            for size in (1 << 20, 4096):
                with contextlib.suppress(OSError):
                    while True:
                        os.posix_fallocate(file.fileno(), os.fstat(file.fileno()).st_size, size)

        with (self.path / "filler").open("wb") as file:
            try:
                fill()
                yield fill
            finally:
                (self.path / "filler").unlink()

    @contextlib.contextmanager
    def read_only(self):
        """Its users must have stopped."""
        _run("mount", "-o", "remount,ro", self.path)
        try:
            yield
        finally:
            _run("mount", "-o", "remount,rw", self.path)

    def _mount(self):
        # Neither a timer nor a rename may sync what the program has not.
        _run("mount", "-o", "loop,commit=600,noauto_da_alloc,data=writeback", self._image, self.path)


def _run(*line):
    done = subprocess.run(line, capture_output=True, text=True)
    if done.returncode:
        raise OSError(done.stderr.strip())
