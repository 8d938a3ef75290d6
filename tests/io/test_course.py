from surrogates.io import course


def test_edited_files_are_preserved_and_solutions_are_optional(tmp_path, monkeypatch):
    source = tmp_path / "source"
    target = tmp_path / "new" / "course"
    for name in ("1.ipynb", "2.ipynb", "solutions/1.ipynb", ".ipynb_checkpoints/1.ipynb"):
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_text(name)
    monkeypatch.setattr(course, "shipped", lambda name: source)
    assert course.copy_notebooks(target) == ([target / "1.ipynb", target / "2.ipynb"], [])
    (target / "1.ipynb").write_text("mine")
    assert course.copy_notebooks(target, solutions=True) == (
        [target / "solutions/1.ipynb"],
        [target / "1.ipynb"],
    )
    assert (target / "1.ipynb").read_text() == "mine"
    assert (target / "solutions/1.ipynb").read_text() == "solutions/1.ipynb"
