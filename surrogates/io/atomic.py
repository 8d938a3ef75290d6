"""Atomic writes: a crash or Ctrl-C leaves either the old file or the complete new one."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


def check_writable(path: str | Path) -> Path:
    """Return the resolved `path`, or raise an OSError that states why it cannot be written."""
    target = Path(path).expanduser().resolve()  # write through a symlink, not over it
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no directory {target.parent}.")
    if target.exists() and not target.is_file():
        raise OSError(f"Cannot write {path}: it is a directory or a device, not a file.")
    if not os.access(target.parent, os.W_OK):
        raise PermissionError(f"Cannot write {path}: the directory {target.parent} is read-only.")
    # A rename ignores the file's permissions, and `os.access` ignores them for root.
    if target.exists() and not (os.access(target, os.W_OK) and target.stat().st_mode & 0o222):
        raise PermissionError(f"Cannot write {path}: the file is read-only.")
    return target


@contextmanager
def atomic_write(path: str | Path) -> Iterator[BinaryIO]:
    """Yield a temporary binary file, which replaces `path` if the block raises no exception."""
    target = check_writable(path)
    # In the same directory, since a rename is atomic only within one file system.
    temp_path = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temp_path.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temp_path)
        temp_path.replace(target)
    except PermissionError as error:  # Windows cannot replace an open file; its message names temp_path
        raise PermissionError(f"Cannot write {path}. Close it, if another program has it open.") from error
    finally:
        temp_path.unlink(missing_ok=True)
