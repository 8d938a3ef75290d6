import os
import stat
from pathlib import Path
from unittest.mock import Mock

import pytest

from surrogates.io.atomic import atomic_write


def test_file_is_replaced_only_after_the_write_completes(tmp_path):
    path = tmp_path / "a.txt"
    path.write_bytes(b"old")
    with atomic_write(path) as file:
        file.write(b"new")
        assert path.read_bytes() == b"old"
    assert path.read_bytes() == b"new"
    assert list(tmp_path.iterdir()) == [path]


def test_keyboard_interrupt_keeps_the_old_file_and_removes_the_temporary_one(tmp_path):
    path = tmp_path / "a.txt"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


def test_error_names_a_file_that_another_program_has_open(tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "replace", Mock(side_effect=PermissionError(13, "Access is denied")))
    with pytest.raises(PermissionError, match=r"a\.txt. Close it"), atomic_write(tmp_path / "a.txt"):
        pass
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("name", "message"), [("missing/a.txt", "no directory"), (".", "is a directory")])
def test_invalid_path_raises(tmp_path, name, message):
    with pytest.raises(OSError, match=message), atomic_write(tmp_path / name):
        pass


@pytest.mark.skipif(os.name == "nt", reason="POSIX links and modes")
def test_symlinks_and_permissions_are_preserved(tmp_path):
    real = tmp_path / "real"
    link = tmp_path / "link"
    real.touch(0o600)
    link.symlink_to(real)
    with atomic_write(link) as file:
        file.write(b"new")
    assert link.is_symlink()
    assert real.read_bytes() == b"new"
    assert stat.S_IMODE(real.stat().st_mode) == 0o600
