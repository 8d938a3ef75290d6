"""Copying the packaged notebooks to a directory in which a student can edit them."""

from pathlib import Path

from surrogates.io.atomic import atomic_write
from surrogates.io.shipped import shipped


def copy_notebooks(directory: str | Path, solutions: bool = False) -> tuple[list[Path], list[Path]]:
    """Copy the files that `directory` lacks. Returns those written, and those skipped that differ."""
    source = shipped("notebooks")
    if not source.is_dir():
        raise FileNotFoundError(f"This installation has no notebooks: there is no directory {source}.")
    written = []
    modified = []
    for path in sorted(filter(Path.is_file, source.rglob("*"))):
        parts = path.relative_to(source).parts
        if any(part.startswith((".", "__")) for part in parts) or (parts[0] == "solutions" and not solutions):
            continue
        target = Path(directory, *parts).expanduser()
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(target) as file:
                file.write(path.read_bytes())
            written.append(target)
        elif target.read_bytes() != path.read_bytes():
            modified.append(target)
    return written, modified
