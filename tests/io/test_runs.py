import io
from unittest.mock import Mock
from zipfile import ZipFile

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl import Workbook
from pandas.testing import assert_frame_equal

from surrogates import read_runs
from surrogates.io.reader import body, rows

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CLEAN = "débit,size,policy,on,cost\n0.5,1200,None,true,-2.75\n1.25,30,café,false,\n2.125,7,None,true,1e-05\n"
TABLE = pd.DataFrame(
    {
        "débit": [0.5, 1.25, 2.125],
        "size": [1200, 30, 7],
        "policy": ["None", "café", "None"],
        "on": [True, False, True],
        "cost": [-2.75, np.nan, 1e-5],
    }
)
HEADER, BODY = CLEAN.split("\n", 1)
WITH_NA = CLEAN.replace(",\n", ",NA\n")
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read_content(tmp_path):
    def read_content(content, name="runs.csv", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_runs(path, **options)

    return read_content


VARIANTS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": EUROPEAN,
    "tabs and decimal commas": EUROPEAN.replace(";", "\t"),
    "aligned with spaces": "  " + WITH_NA.replace(",", "   ").replace("\n", " \n "),
    "spaces and decimal commas": WITH_NA.replace(",", " ").replace(".", ","),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "Windows": EUROPEAN.replace("\n", "\r\n").encode("cp1252"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "combining accents": CLEAN.replace("é", "e\u0301"),
    "padded cells": CLEAN.replace(",", " , "),
    "comments": '# a "quote; and, commas\n' * 300 + f"{HEADER}\n# 9,9,a,true,9\n{BODY}# end\n",
    "comment after a row": CLEAN.replace("-2.75", "-2.75  # odd, check"),
    "title": "Runs of 3 March, second try\n\n" + CLEAN,
    "padded title": "Runs;;;;\nSeed;42;;;\n;;;;\n" + EUROPEAN,
    "empty rows": CLEAN.replace("\n", "\n\n,,,,\n  \n"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "pandas index": TABLE.to_csv(),
    "pandas index twice": pd.read_csv(io.StringIO(TABLE.to_csv()), keep_default_na=False).to_csv(),
    "NumPy header": "# " + WITH_NA.replace(",", " "),
    "NumPy header with commas": "# made by a script\n# " + CLEAN,
    "MATLAB header": "% made by a script\n% " + WITH_NA.replace(",", " "),
    "a column named #": "#," + HEADER + "\n" + "".join(f"{i},{row}\n" for i, row in enumerate(BODY.split())),
    **{f"C's {nan}": CLEAN.replace(",\n", f",{nan}\n") for nan in ["-nan", "-nan(ind)", "NAN", "-1.#IND00"]},
    "R write.table": '"débit" "size" "policy" "on" "cost"\n"1" 0.5 1200 "None" TRUE -2.75\n'
    '"2" 1.25 30 "café" FALSE NA\n"3" 2.125 7 "None" TRUE 1e-05\n',
    "spreadsheet error": CLEAN.replace(",\n", ",#DIV/0!\n"),
    "concatenated files": CLEAN.replace("2.125", f"{HEADER}\n2.125"),
    "truncated last line": CLEAN + "3.5,4",
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_format_variants_equal_the_clean_table(read_content, variant):
    assert_frame_equal(read_content(VARIANTS[variant]), TABLE, check_exact=True)


@pytest.mark.parametrize("variant", ["clean", "Windows", "title", "pandas index", "R write.table"])
def test_a_regular_file_is_not_cleaned_row_by_row(read_content, monkeypatch, variant):
    monkeypatch.delattr(body, "_clean_rows")
    assert_frame_equal(read_content(VARIANTS[variant]), TABLE, check_exact=True)


@pytest.mark.filterwarnings("error")
def test_errors_at_pandas_chunk_boundaries_are_detected(read_content):
    """pandas types each chunk by itself, and 2.2 does not count the values in a chunk's first row."""
    header = ",".join(f"x{i}" for i in range(1000)) + "\n"
    row = "01," * 999 + "2\n"
    for row_count in (1023, 1024, 1025):
        with pytest.raises(ValueError, match=f"line {row_count + 2} has 1001 values"):
            read_content(header + row * row_count + "3," + row + row)
    with pytest.raises(ValueError, match="line 1102, column 'x0': '5%'"):
        read_content(header + row * 1100 + "5%" + row[2:])


def test_keyboard_interrupt_inside_pandas_2_propagates(read_content, monkeypatch):
    failed = pd.errors.ParserError("Error tokenizing data. C error: Calling read(nbytes) on source failed.")
    monkeypatch.setattr(pd, "read_csv", Mock(side_effect=failed))
    with pytest.raises(KeyboardInterrupt):
        read_content(CLEAN)


def test_a_workbook_with_a_title_and_a_second_sheet(read_content):
    workbook = Workbook()
    file = io.BytesIO()
    for row in [
        ["Runs"],
        [],
        list(TABLE),
        *TABLE.astype(object).where(TABLE.notna(), None).to_numpy().tolist(),
    ]:
        workbook.active.append(row)
    workbook.create_sheet("notes", 0).append(["About"])
    workbook["notes"].append(["Runs of March"])
    workbook.save(file)
    with pytest.warns(UserWarning, match="sheet 'Sheet', one of 2"):
        assert_frame_equal(read_content(file.getvalue(), "runs.XLSX"), TABLE)
    with pytest.raises(ValueError, match="damaged"):
        read_content(file.getvalue()[:-100], "runs.xlsx")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"<fill><patternFill /></fill>", b"<fill/>", "Fill.* Save it again"),
        (b"schemas.openxmlformats.org/spreadsheetml/2006", b"purl.oclc.org/ooxml/spreadsheetml", "Strict"),
    ],
)
def test_unreadable_workbook_raises_with_the_cause(read_content, old, new, message):
    workbook = Workbook()
    original = io.BytesIO()
    modified = io.BytesIO()
    workbook.active.append(["x", "y"])
    workbook.active.append([1, 2])
    workbook.save(original)
    relations = (b"schemas.openxmlformats.org/officeDocument/2006/r", b"purl.oclc.org/ooxml/officeDocument/r")
    with ZipFile(original) as source, ZipFile(modified, "w") as target:
        for name in source.namelist():
            part = source.read(name).replace(b"<patternFill/>", b"<patternFill />").replace(old, new)
            target.writestr(name, part.replace(*relations) if message == "Strict" else part)
    with pytest.raises(ValueError, match=message):
        read_content(modified.getvalue(), "runs.xlsx")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("x,y\n", "one line"),
        ("1,2\n3,4\n5,timeout\n7,8\n", "no row of column names"),
        ("x,y\nm,kg\n1,2\n3,4\n", "lines 1 and 2"),
        ("x\ty\n1,200\t3\n4,500\t6\n", "1,200 could be a decimal"),
        ("x;y\n1.200;3,5\n4.500;6\n", "line 2, column 'x'"),
        ('x,y\n"1,200",3.5\n"4,500",6\n', "line 2, column 'x'"),
        ("x,y\n1,2\n\n3,4\n5,O.5\n6,7\n", "line 5, column 'y': 'O.5'"),
        ("x,y\n1,2\n3,4,5\n6,7\n8,9\n", "line 3 has 3 values"),
        ("x,y\n1,2\n3\n6,7\n8,9\n", "line 3 has 1 values"),
        ('x,y,z\n1,2,3\n4,"a,b"\n6,7,8\n8,9,1\n', "line 3 has 2 values"),
        ('x,y\n1,"a\n2,b\n', "line 2 opens a quotation"),
        ("x,x,y\n1,2,3\n4,5,6\n", "both named 'x'"),
        (b"\x89PNG\0\0\x01", "not a text table"),
        ("#,Job_ID,height,depth,energy,cost\n" + "7,1.5,2,30,4\n" * 3, "line 2 has 5 values for 6"),
        ("#;x;y\n1;2\n3;4\n5;6\n", "line 2 has 2 values for 3"),
        ("run,x,y\n1,0.5,2,3\n2,0.7,4,5\n3,0.9,6,7\n", "no row of column names"),
        ("0.5 1 2\n0.7 3 4\n0.9 5 6\n", "no row of column names"),
        ("ring 0.5\nstar 0.7\nring 0.9\n", "no row of column names"),
        ("x:y\n1:2\n3:4\n", "no row of column names"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_ambiguous_or_malformed_file_raises_with_the_cause(read_content, content, message):
    with pytest.raises(ValueError, match=message):
        read_content(content)


def test_file_above_max_bytes_raises(read_content, monkeypatch):
    monkeypatch.setattr(rows, "MAX_BYTES", 10)
    with pytest.raises(ValueError, match="limit is 10"):
        read_content(CLEAN)


def test_encoding_fallback_warns(read_content):
    with pytest.warns(UserWarning, match="not shift_jis, so read it as windows-1252"):
        read_content("café ,y\n1,2\n".encode("cp1252"), encoding="sjis")


def test_undecodable_bytes_are_not_replaced(read_content):
    with pytest.raises(ValueError, match="not valid utf-8. Set the option `encoding`"):
        read_content(b"x,y\n1," + bytes([*range(128, 256), *range(1, 9)]) + b"\n")


def test_options_resolve_ambiguity(read_content):
    assert read_content("x\ty\n1,200\t3\n", decimal=",")["x"].tolist() == [1.2]
    assert list(read_content("цена,y\n1,2\n".encode("cp1251"), encoding="cp1251")) == ["цена", "y"]
    table = read_content("cap,region,y\n01,NA,1\n2,EU,2\nunlimited,EU,3\n", text=["cap", "region"])
    assert table["cap"].tolist() == ["01", "2", "unlimited"]
    assert table["cap"].dtype == "category"
    assert table["region"].tolist() == ["NA", "EU", "EU"]


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ("growth rate\n1,5\n2,5\n", {"growth rate": [1.5, 2.5]}),
        ("tax policy\nlow\nhigh\n", {"tax policy": ["low", "high"]}),
        ("#\tx\ty\n1\t2\n", {"x": [1], "y": [2]}),
        ("%\tx\ty\n1\t2\n", {"x": [1], "y": [2]}),
        ("% sick\ty\n1\t2\n", {"% sick": [1], "y": [2]}),
        ("color,y\n#ff0000,1\nblue,2\n", {"color": ["#ff0000", "blue"], "y": [1, 2]}),
        ('x,note\n1,"a; b\n# c"\n2,1_2\n', {"x": [1, 2], "note": ["a; b\n# c", "1_2"]}),
        ("x,note\n1,plot 1 # b\n2,'tis\n", {"x": [1, 2], "note": ["plot 1 # b", "'tis"]}),
        ("x,list of ages\n1,[ 1 2 ]\n", {"x": [1], "list of ages": ["[ 1 2 ]"]}),
        ("x,a b c\n1,0 1 2\n", {"x": [1], "a b c": ["0 1 2"]}),
        ("x,2030\n1,2\n", {"x": [1], "2030": [2]}),
        (",y\n0.5,2\n1.5,3\n", {"column 1": [0.5, 1.5], "y": [2, 3]}),
    ],
)
def test_values_that_resemble_syntax_are_preserved(read_content, content, columns):
    assert read_content(content).to_dict("list") == columns


def test_similar_categories_warn(read_content):
    with pytest.warns(UserWarning, match=r"\['Low', 'low'\] differ only in case"):
        read_content("policy,y\nlow,1\nLow,2\nhigh,3\n")


def test_several_files_are_matched_by_name(tmp_path):
    paths = [tmp_path / name for name in "abc"]
    for path, content in zip(paths, ["x,y\n1,2\n", "y;x\n4,5;3\n", "x,z\n1,2\n"], strict=True):
        path.write_text(content)
    assert read_runs(paths[:2]).to_dict("list") == {"x": [1, 3], "y": [2, 4.5]}
    with pytest.raises(ValueError, match="column 'y'"):
        read_runs(paths)


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(
    rows=st.lists(
        st.tuples(
            st.floats(allow_nan=False),
            st.integers(-(2**62), 2**62),
            st.text('aé ,;"|#', max_size=5).map("b{}c".format),
        ),
        min_size=1,
        max_size=8,
    ),
    marks=st.sampled_from([",.", ";,", "\t.", "\t,", "|."]),
    index=st.booleans(),
)
def test_pandas_csv_round_trips_exactly(tmp_path_factory, rows, marks, index):
    table = pd.DataFrame([(0.25, 1, "b"), *rows], columns=["x", "n", "label"])
    path = tmp_path_factory.mktemp("runs") / "runs.csv"
    table.to_csv(path, sep=marks[0], decimal=marks[1], index=index)
    assert_frame_equal(read_runs(path), table, check_exact=True)


def test_gama_markers_are_values_in_any_column(read_content):
    runs = read_content("a,b\n1,#nan\n#nan,2.5\n#infinity,-#infinity\n4,5\n")
    np.testing.assert_array_equal(runs, [[1, np.nan], [np.nan, 2.5], [np.inf, -np.inf], [4, 5]])


def encode_workbook(workbook):
    file = io.BytesIO()
    workbook.save(file)
    return file.getvalue()


@pytest.mark.parametrize("state", ["hidden", "veryHidden"])
def test_hidden_sheet_is_not_read(read_content, state):
    workbook = Workbook()
    hidden = workbook.create_sheet("old")
    hidden.sheet_state = state
    for sheet, row_count in ((workbook.active, 2), (hidden, 9)):
        for row in [["x", "y"], *[[1, row_count]] * row_count]:
            sheet.append(row)
    runs = read_content(encode_workbook(workbook), "runs.xlsx")
    assert runs["y"].tolist() == [2, 2]
    assert runs.attrs["notes"] == ["runs.xlsx: Left out the hidden sheet 'old'."]


def test_formula_without_a_stored_result_is_reported_but_an_empty_cell_is_not(read_content):
    workbook = Workbook()
    for row in [["x", "y", "z"], [1, None, 3], [2, 5, 6]]:
        workbook.active.append(row)
    assert "notes" not in read_content(encode_workbook(workbook), "runs.xlsx").attrs
    workbook.active["C3"] = "=A3*3"
    with pytest.warns(UserWarning, match="no stored result, from C3"):
        assert read_content(encode_workbook(workbook), "runs.xlsx")["z"].isna().tolist() == [False, True]
