"""Locating the table in a file: its separator or sheet, and its header row."""

import io
from itertools import islice, pairwise
from statistics import median_high
from typing import NamedTuple

from surrogates.io.reader import behaviorspace
from surrogates.io.reader.cells import GAMA_INFINITY, MISSING, is_number, parse_text
from surrogates.io.reader.rows import Row, RowSource, get_row_width

MAX_SAMPLE_ROWS = 200  # excluding comments


class Layout(NamedTuple):
    source: RowSource  # its iterator continues after the sample
    names: list[str]
    sample: list[Row]  # the first rows below the header

    def matches_width(self, cells: list[str]) -> bool:
        """Whether there is a cell for each name. A sheet's rows omit their trailing empty cells."""
        width = len(self.names)
        return get_row_width(cells) <= width and (len(cells) >= width or bool(self.source.sheet))


class LayoutScore(NamedTuple):
    """Compared in field order."""

    has_delimited_numbers: bool  # false for spaces, since a cell may contain a list of numbers
    number_count: int
    row_count: int
    has_multiple_columns: bool


def is_comment(cells: list[str]) -> bool:
    first = cells[0].strip()
    return first.startswith("#") and not MISSING.fullmatch(first) and first != GAMA_INFINITY


def find_layout(sources: list[RowSource], notes: list[str]) -> Layout:
    """The layout with the highest `LayoutScore` among the sources."""
    layouts = []
    errors = []
    for source in sources:
        try:
            layouts.append(_infer_layout(source))
        except ValueError as error:
            errors.append(error)
    best = max(filter(None, layouts), key=_score_layout, default=None)
    if best is None or not _has_numbers(best):  # otherwise the other sources' errors are irrelevant
        if errors:
            raise errors[0]
        if best is None or _is_unsplit(best):
            raise ValueError("found no row of column names, one for each column, above the values.")
    if best.source.sheet and len(sources) > 1:
        notes.append(f"Read only the sheet {best.source.sheet!r}, one of {len(sources)}.")
    return best


def _infer_layout(source: RowSource) -> Layout | None:
    sample: list[Row] = []
    row_count = 0
    for row in source.rows:
        sample.append(row)
        row_count += not is_comment(row[1])
        if row_count == MAX_SAMPLE_ROWS:
            break
    if not sample:
        raise ValueError("it is empty.")
    header = next((row for row in sample if behaviorspace.is_header(row[1])), None)
    if len(sample) == 1 or header is sample[-1]:
        raise ValueError("its table has one line, and needs column names with rows below them.")
    header = header or _find_header(sample, source)
    if header is None:
        return None
    line, cells = header
    names = [parse_text(cell) for cell in cells[: get_row_width(cells)]]
    return Layout(source, names, [row for row in sample if row[0] > line])


def _find_header(sample: list[Row], source: RowSource) -> Row | None:
    """The first row that is as wide as the table and has a name above a number, or else a comment."""
    rows = [row for row in sample if not is_comment(row[1])] or sample[:MAX_SAMPLE_ROWS]
    width = median_high(get_row_width(cells) for _, cells in rows[len(rows) // 2 :])
    numeric_rows = [row for row in rows if any(map(is_number, row[1]))]
    for (line, cells), (next_line, next_cells) in pairwise(rows):
        next_text = next(islice(io.BytesIO(source.text), next_line - 1, None), b"")
        has_row_name = next_text.startswith(b'"') and next_text.count(b'"') < 2 * len(next_cells)
        if has_row_name and 1 < len(cells) == width - 1:
            cells = ["", *cells]  # R quotes its row names but not its numbers, and gives them no header
        if get_row_width(cells) < width:
            continue
        if not numeric_rows:
            return line, cells
        values = next((row for number, row in numeric_rows if number > line), [])
        if not any(_is_name(cell) and is_number(value) for cell, value in zip(cells, values, strict=False)):
            if any(map(is_number, cells)):
                break  # the first data row
        elif get_row_width(next_cells) < width or not all(map(_is_name, filter(str.strip, next_cells))):
            return line, cells
        elif next_line == line + 1 and all(cell.strip() for cell in cells[:width]):
            raise ValueError(f"lines {line} and {next_line} could both be the column names. Delete one.")
    return _find_comment_header(sample[: sample.index(rows[0])], source.separator, width)


def _find_comment_header(comments: list[Row], separator: str, width: int) -> Row | None:
    """NumPy writes the header as a comment. Before a separator other than whitespace, # names a column."""
    for line, (first, *others) in reversed(comments):
        is_prefix = not first.strip("#") and separator.isspace() and len(others) == width
        cells = others if is_prefix else [first.lstrip("# "), *others]
        if (len(cells) == width or (cells[1:] and not cells[0])) and not any(map(is_number, cells)):
            return line, cells
    return None


def _is_name(cell: str) -> bool:
    return not (is_number(cell) or MISSING.fullmatch(cell.strip()))


def _score_layout(layout: Layout) -> LayoutScore:
    rows = [cells for _, cells in layout.sample if layout.matches_width(cells)]
    number_count = sum(is_number(cell) for cells in rows for cell in cells)
    has_multiple_columns = len(layout.names) > 1
    is_delimited = has_multiple_columns and layout.source.separator != " "
    has_number = any(is_number(cell) for _, cells in layout.sample for cell in cells)
    return LayoutScore(is_delimited and has_number, number_count, len(rows), has_multiple_columns)


def _has_numbers(layout: Layout) -> bool:
    score = _score_layout(layout)
    return score.has_delimited_numbers or score.number_count > 0


def _is_unsplit(layout: Layout) -> bool:
    """With a wrong separator, a table parses as one text column, with joined names above joined numbers."""
    if len(layout.names) != 1 or layout.names[0].isidentifier():
        return False
    _, last_cells = layout.sample[-1]
    return any(map(str.isdigit, last_cells[0]))
