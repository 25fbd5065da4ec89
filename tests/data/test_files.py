"""Tests of `Files`: layout detection, type inference, missing values and file formats."""

import csv
import datetime as dt
import json

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest

from mlprune import Network
from mlprune.data import BadValueError
from mlprune.data.files import Files, _delimited, _readers

PLAIN_CSV = "size,price,colour\n1,2.5,red\n2,,None\n3,-1234.75,dark red\n4,0.125,red\n"
SEMICOLON_CSV = PLAIN_CSV.replace(",", ";").replace(".", ",")
QUOTED_CSV = PLAIN_CSV.replace("dark red", '"dark red"')
EXPECTED_COLUMNS = {
    "size": [1, 2, 3, 4],
    "price": [2.5, None, -1234.75, 0.125],
    "colour": ["red", "None", "dark red", "red"],
}
CSV_VARIANTS = {
    "plain": PLAIN_CSV,
    "BOM and CRLF": "\ufeff" + PLAIN_CSV.replace("\n", "\r\n"),
    "CR": PLAIN_CSV.replace("\n", "\r"),
    "tabs": PLAIN_CSV.replace(",", "\t"),
    "vertical bars": PLAIN_CSV.replace(",", "|"),
    "padded": QUOTED_CSV.replace(",", ", "),
    "spaces": QUOTED_CSV.replace(",,", ",?,").replace(",", "   "),
    "decimal commas": SEMICOLON_CSV,
    "thousands points": SEMICOLON_CSV.replace("1234", "1.234"),
    "thousands commas": PLAIN_CSV.replace("-1234.75", '"-1,234.75"'),
    "accounting": PLAIN_CSV.replace("-1234.75", "($1234.75)"),
    "title": "Prices, as of May\n\n" + PLAIN_CSV,
    "padded title": "Prices,,\nRows,4,\n,,\n" + PLAIN_CSV,
    "group titles": "Item,Item,Look\n" + PLAIN_CSV,
    "units": PLAIN_CSV.replace("colour\n", "colour\ncm,EUR,\n"),
    "sep line": "sep=;\n" + SEMICOLON_CSV,
    "empty rows and columns": PLAIN_CSV.replace("\n", ",,\n") + ",,,,\n\n,,,,\n",
    "trailing delimiter in data rows": PLAIN_CSV.replace("\n", ",\n").replace("colour,", "colour"),
    "blank lines": PLAIN_CSV.replace("None\n", "None\n\n  \n").strip(),
    "totals": PLAIN_CSV + "Total,-1232.125,\n",
    "units of hyphens": PLAIN_CSV.replace("colour\n", "colour\n-,-,\n"),
    "repeated header": PLAIN_CSV.replace("None\n", "None\nsize,price,colour\n"),
    "quoted repeated header": PLAIN_CSV.replace("None\n", 'None\n"size","price","colour"\n'),
    "padded repeated header": PLAIN_CSV.replace("None\n", "None\nPart 2\nsize, price, colour\n"),
    "header as the last row": PLAIN_CSV + "size,price,colour",
    "one aligned row": PLAIN_CSV.replace(",", "\t").replace("4\t", "4\t\t"),
    "NUL padding": PLAIN_CSV.replace("red\n", "red\0\0\n").replace("size", "size\0") + "\0" * 9,
    **{marker: PLAIN_CSV.replace(",,", f",{marker},") for marker in ("?", "NA", "None", "#DIV/0!")},
}
VARIANTS_WITH_SKIPPED_ROWS = {
    "title",
    "padded title",
    "group titles",
    "units",
    "sep line",
    "totals",
    "units of hyphens",
    "repeated header",
    "quoted repeated header",
    "padded repeated header",
    "header as the last row",
}


@pytest.fixture
def files_factory(tmp_path):
    """Provide a function that writes text or bytes to a file and opens it as `Files`."""

    def create_files(content, file_name="table.csv", **options):
        path = tmp_path / file_name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return Files(path, **options)

    return create_files


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(_readers, "BATCH_BYTES", 2000)
    monkeypatch.setattr(_delimited, "BLOCK_BYTES", 2000)


def read_columns(files):
    """Read `files` as a dictionary of lists, with None for missing values."""
    frame = files.read()
    return {name: [None if pd.isna(cell) else cell for cell in frame[name]] for name in frame}


def make_frame_with_code(code, code_column_count, code_rows=slice(0, None, 9), row_count=300):
    """Return four numeric columns, of which the first few equal `code` in `code_rows`."""
    values = np.random.default_rng(0).uniform(1, 20, (row_count, 4)).round(2)
    values[code_rows, :code_column_count] = code
    return pd.DataFrame(values, columns=list("abcd"))


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_are_read_as_the_same_table(files_factory, variant):
    files = files_factory(CSV_VARIANTS[variant])
    notes_before_reading = files.notes
    assert read_columns(files) == EXPECTED_COLUMNS
    assert files.kinds == {"size": "numeric", "price": "numeric", "colour": "categorical"}
    assert bool(notes_before_reading) == (variant in VARIANTS_WITH_SKIPPED_ROWS)


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("1,2.5\n3,4\n", {}, {"1": [1, 3], "2": [2.5, 4]}),
        ("1,5;2,5\n3,5;4,5\n", {}, {"1": [1.5, 3.5], "2": [2.5, 4.5]}),
        ("1,5 2,5\n3 4,5\n7,5 1\n", {}, {"1": [1.5, 3, 7.5], "2": [2.5, 4.5, 1]}),
        ("# a b\n1 2\n3 4\n", {}, {"a": [1, 3], "b": [2, 4]}),
        ("0,1,2\n.5,.25,.75\n", {}, {"0": [0.5], "1": [0.25], "2": [0.75]}),
        ("850,900,fat\n1,2,3\n", {}, {"850": [1], "900": [2], "fat": [3]}),
        (",a,a\n0,1,2\n", {}, {"Unnamed: 0": [0], "a": [1], "a.1": [2]}),
        ("a,b\n1,2\n,\n3,4\n,\n", {}, {"a": [1, None, 3], "b": [2, None, 4]}),
        ("first name\n1\n\n3\n\n", {}, {"first name": [1, None, 3]}),
        ("By,me\n\na,b\n1,2\n3,4\n", {}, {"a": [1, 3], "b": [2, 4]}),
        ("a,b\nx,no\ny,1\nz,2\nw,1\n", {}, {"a": list("xyzw"), "b": ["no", "1", "2", "1"]}),
        ("a,b\nx,y\n", {}, {"a": ["x"], "b": ["y"]}),
        ("a;b\n1,234,567;1\n2,345,678;2\n", {}, {"a": [1234567, 2345678], "b": [1, 2]}),
        ("a\tb\nx y z\t1\nu v w\t2\n", {}, {"a": ["x y z", "u v w"], "b": [1, 2]}),
        ('k,x\n"a",1,5\n', {}, {"Unnamed: 0": ["a"], "k": [1], "x": [5]}),
        ("k,x\na,1,5\n", {"decimal": "."}, {"Unnamed: 0": ["a"], "k": [1], "x": [5]}),
        ("doors,b\n2,1\n5more,1\n4,1\n", {}, {"doors": ["2", "5more", "4"], "b": [1, 1, 1]}),
        ("A,b\n01,2\n", {"text_columns": ["a"], "expected": ["a", "b"]}, {"a": ["01"], "b": [2]}),
        ("x,2\n", {"expected": ["a", "b"]}, {"a": ["x"], "b": [2]}),
        ("x,y\n", {"expected": ["a", "b"]}, {"a": ["x"], "b": ["y"]}),
        ("1,2,\n", {"expected": ["2", "3", "4"]}, {"2": [1], "3": [2], "4": [None]}),
        ("1,2,3\n", {"expected": ["1", "2"]}, {"1": [1], "2": [2], "3": [3]}),
        ("b,a\n,?\n", {"expected": ["a", "b"]}, {"b": [None], "a": [None]}),
        ("a,b\n-9,gone\n1,x\n", {"missing": ["-9", "gone"]}, {"a": [None, 1], "b": [None, "x"]}),
        ('a,b\n5" nail,1\nx,2\n', {}, {"a": ['5" nail', "x"], "b": [1, 2]}),
        ("a,b\n-,-\n1,-\n2,3\n", {}, {"a": [None, 1, 2], "b": [None, None, 3]}),
        ("a,b,c\nx,-,-\ny,1,2\n", {}, {"a": ["x", "y"], "b": [None, 1], "c": [None, 2]}),
        ("a,b\nx y\0,1\nz w,2\nx y,3\n", {}, {"a": ["x y", "z w", "x y"], "b": [1, 2, 3]}),
        ('a,b\n"x\na,b\ny",1\nz,2\n', {}, {"a": ["x\na,b\ny", "z"], "b": [1, 2]}),
        ('a,b\n1,"x\ny"\na,b\n2,z\n', {}, {"a": [1, 2], "b": ["x\ny", "z"]}),
        ("a,b\nx,y\na,b\nz,w\n", {}, {"a": ["x", "z"], "b": ["y", "w"]}),
        ("a,b\na,x\ny,b\na,b\n", {"header": True}, {"a": list("aya"), "b": list("xbb")}),
        ("a,b\na,\n,b\na,b\n", {}, {"a": ["a", None, "a"], "b": [None, "b", "b"]}),
        ("850,fat\n1,2\n3,4\n850,fat\n5,6\n", {}, {"850": [1, 3, 5], "fat": [2, 4, 6]}),
        (
            "0,1,2\n.5,.5,.5\n" * 2 + ".1,.2,.3\n",
            {},
            {"0": [0.5, 0.5, 0.1], "1": [0.5, 0.5, 0.2], "2": [0.5, 0.5, 0.3]},
        ),
        ("red\nblue\nred\n", {}, {"1": ["red", "blue", "red"]}),
        ("x,y\n", {"expected": ["1", "2", "3"]}, {"1": ["x"], "2": ["y"]}),
        ("a\t\tb\nlong\t1\nx\t\t2\n", {}, {"a": ["long", "x"], "b": [1, 2]}),
        ("a\tb\nx\t\t1\ny\t\t2\n", {}, {"a": ["x", "y"], "b": [1, 2]}),
        ("1\t\t3\n4\t5\t\n", {}, {"1": [1, 4], "2": [None, 5], "3": [3, None]}),
        ("a,b\né,1\n".encode("utf-16"), {"encoding": "utf-16"}, {"a": ["é"], "b": [1]}),
    ],
)
def test_layout_and_types_are_detected_in_small_files(files_factory, content, options, expected):
    assert read_columns(files_factory(content, **options)) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("a,b\n", "no rows"),
        (PLAIN_CSV + "5,6\n", "Data row 5 .* does not fit"),
        (PLAIN_CSV + "5,6,red,7\n", "Data row 5 .* does not fit"),
        (PLAIN_CSV.replace("None", '"None'), "Data row 2 .* unclosed quote"),
        (
            PLAIN_CSV.replace("2.5", "about 2"),
            "'about 2' among numbers in data row 1, column 'price'",
        ),
        ("a\tb\n1,234\t1\n2,345\t2\n", "decimal comma or a thousands comma"),
        ("x\n1,5\n2,5\n", "two fields"),
        ("k,x\na,1,5\nb,2,25\n", "decimal comma, quote it"),
        ("a,b\n1,2\n3,4\nb,a\n5,6\n", "header with the columns in another order"),
        ("a\t\tb\tc\nlong\t1\t2\nx\t\t3\t\n", "Data row 2 .* does not fit"),
        ("a,b\n1.5,2,0\n2.5,3,1\n", "has 2 names, but its rows have 3 fields"),
        ("a\tb\tc\n1\t2\t3\n4\t5\t6\n7\t\t\t8\n", "Data row 3 .* does not fit"),
        ("a,b\né,1\n".encode("latin-1"), "not utf-8 text"),
        ("a," * 100_001 + "\n", "more than the limit"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_invalid_or_ambiguous_files_raise_descriptive_errors(files_factory, content, message):
    with pytest.raises(ValueError, match=message):
        files_factory(content).read()


@pytest.mark.parametrize("file_name", ["t.parquet", "t.xlsx", "t.npy", "t.csv.gz", "t.arrow"])
def test_error_for_a_corrupt_file_includes_its_name(files_factory, file_name):
    with pytest.raises(ValueError, match=file_name):
        files_factory(PLAIN_CSV, file_name).read()


@pytest.mark.parametrize("seed", range(12))
def test_random_tables_round_trip_in_any_dialect_across_blocks(files_factory, small_blocks, seed):
    rng = np.random.default_rng(seed)
    levels = ["a,b", 'say "x"', "two\nlines", "x;y", "None", "é"]
    frame = pd.DataFrame({"x": rng.normal(size=400), "k": rng.choice(levels, 400)})
    frame["y"] = np.where(rng.random(400) < 0.2, np.nan, rng.integers(-9, 9, 400))
    delimiter, decimal = [(",", "."), (";", ","), ("\t", "."), ("\t", ",")][seed % 4]
    line_ending = "\r\n" if seed % 2 == 0 else "\n"
    content = frame.to_csv(index=False, sep=delimiter, decimal=decimal, lineterminator=line_ending)
    empty_row = delimiter * 2 + "\n"
    files = files_factory(content + empty_row * int(rng.integers(2000)))
    assert len(list(files)) > 3
    pd.testing.assert_frame_equal(files.read(), frame)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("has_header", [False, True])
def test_header_of_a_text_table_is_detected_from_recurring_levels(files_factory, has_header, seed):
    rng = np.random.default_rng(seed)
    levels = {"smoker": ["smoker", "never"], "side": ["left", "right"], "grade": list("ABC")}
    frame = pd.DataFrame({name: rng.choice(values, 40) for name, values in levels.items()})
    frame["patient"] = [f"p{index}" for index in range(40)]
    actual = files_factory(frame.to_csv(index=False, header=has_header)).read()
    assert list(actual.columns) == (list(frame.columns) if has_header else ["1", "2", "3", "4"])
    assert actual.to_numpy().tolist() == frame.to_numpy().tolist()


@pytest.mark.parametrize("delimiter", [" ", "\t", ","])
@pytest.mark.parametrize("row_labels", [[3, 1, 2], ["Fiat 128", "Valiant", "Fiat 128"]])
@pytest.mark.parametrize("column_names", [["x", "k"], ["k", "x"], ["k", "j"]])
def test_header_may_omit_the_row_labels(files_factory, column_names, row_labels, delimiter):
    columns = {"x": [0.5, 1.5, 2.5], "k": list("aba"), "j": list("ccd")}
    frame = pd.DataFrame(columns, index=row_labels)[column_names]
    content = frame.to_csv(sep=delimiter, index_label=False, quoting=csv.QUOTE_NONNUMERIC)
    assert read_columns(files_factory(content)) == {"Unnamed: 0": row_labels} | frame.to_dict(
        "list"
    )


@pytest.mark.parametrize("line_ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "section_template",
    [
        "x,y,k\n{rows}",
        "\ufeffx,y,k\n{rows}",
        "Station {number}\n\nx,y,k\ncm,kg,\n{rows}Total,0,\n,,\n",
    ],
)
def test_concatenated_tables_are_read_as_one_across_blocks(
    files_factory, small_blocks, section_template, line_ending
):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=2000), "y": rng.normal(size=2000)}).round(3)
    frame["k"] = rng.choice(["a", "b"], 2000)
    section_numbers = np.cumsum(rng.random(2000) < 0.1)
    content = "".join(
        section_template.format(number=number, rows=section.to_csv(index=False, header=False))
        for number, section in frame.groupby(section_numbers)
    )
    files = files_factory(content.replace("\n", line_ending))
    pd.testing.assert_frame_equal(files.read(), frame)
    pd.testing.assert_frame_equal(files.select(["k"]).read(), frame[["k"]])
    assert [record.code for record in files.diagnostics].count("repeated_header_skipped") == 1


def test_one_column_with_crlf_gains_no_rows_at_block_boundaries(files_factory, small_blocks):
    values = np.random.default_rng(0).integers(1000, size=10_000).tolist()
    content = "x\r\n" + "".join(f"{value}\r\n" for value in values)
    assert read_columns(files_factory(content)) == {"x": values}


def test_long_text_that_contains_a_column_name_is_data(files_factory, small_blocks):
    notes = ["short"] * 300 + ["comment " + "é" * 100_000] * 2
    content = "x,comment\n" + "".join(f"1,{note}\n" for note in notes)
    assert read_columns(files_factory(content))["comment"] == notes


def test_repeated_header_in_a_workbook_is_skipped(tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["x", "k"], [1, "a"], [], ["x", "k"], [2, "b"]):
        workbook.active.append(row)
    workbook.save(tmp_path / "t.xlsx")
    assert read_columns(Files(tmp_path / "t.xlsx")) == {"x": [1, 2], "k": ["a", "b"]}


def test_surplus_commas_in_arff_rows_are_ignored(files_factory):
    content = "@relation t\n@attribute x real\n@attribute k {a,b}\n@data\n1,a,\n2,,b\n?,a\n"
    assert read_columns(files_factory(content, "t.arff")) == {"x": [1, 2, None], "k": list("aba")}
    with pytest.raises(ValueError, match="Data row 4"):
        files_factory(content + "3,a,b\n", "t.arff")


@pytest.mark.parametrize("create_writer", [pa.ipc.new_stream, pa.ipc.new_file])
def test_arrow_ipc_types_are_inferred_from_several_batches(tmp_path, small_blocks, create_writer):
    columns = {"x": list(range(300)), "k": [None] * 3 + ["a"] * 297}
    table = pa.table(columns)
    with create_writer(str(tmp_path / "t.arrow"), table.schema) as writer:
        writer.write_table(table, max_chunksize=3)
    files = Files(tmp_path / "t.arrow")
    assert len(list(files)) > 1
    assert read_columns(files) == columns


def test_late_text_in_a_numeric_column_raises_unless_excluded_or_declared(
    files_factory, small_blocks
):
    content = "a,b\n" + "1,2\n" * 5000 + "3,oops\n"
    with pytest.raises(BadValueError, match=r"table.csv .*'oops'.* row 5001, column 'b'"):
        files_factory(content).read()
    assert len(files_factory(content).select(["a"]).read()) == 5001
    assert read_columns(files_factory(content, text_columns=["b"]))["b"][-2:] == ["2", "oops"]


@pytest.mark.parametrize(
    ("cells", "expected_last_value"),
    [
        (["2024-01-02", "2024-01-13T10:30"], pd.Timestamp(2024, 1, 13, 10, 30)),
        (["2024/01/02", "2024/01/13"], pd.Timestamp(2024, 1, 13)),
        (["13/01/2024", "02/01/2024"], pd.Timestamp(2024, 1, 2)),
        (["1/13/24 9:05", "2/1/24 10:30"], pd.Timestamp(2024, 2, 1, 10, 30)),
        (["13.01.2024", "02.01.2024"], pd.Timestamp(2024, 1, 2)),
        (["13 Jan 2024", "2 Feb 2024"], pd.Timestamp(2024, 2, 2)),
        (["18.00.00", "19.30.00"], dt.time(19, 30)),
        (["9:00 AM", "7:30 PM"], dt.time(19, 30)),
    ],
)
def test_date_and_time_formats_are_inferred(files_factory, cells, expected_last_value):
    files = files_factory("when,x\n" + "".join(f"{cell},1\n" for cell in cells))
    assert files.kinds["when"] == "date"
    assert read_columns(files)["when"][-1] == expected_last_value
    assert files.notes == []


def test_ambiguous_date_order_is_reported_and_can_be_overridden(files_factory):
    content = "when,x\n01/02/2024,1\n01/03/2024,2\n"
    assert files_factory(content).diagnostics[0].code == "ambiguous_date_order"
    day_first_columns = read_columns(files_factory(content, day_first=True))
    assert day_first_columns["when"][0] == pd.Timestamp(2024, 2, 1)
    month_first_columns = read_columns(files_factory(content, day_first=False))
    assert month_first_columns["when"][0] == pd.Timestamp(2024, 1, 2)


@pytest.mark.parametrize(
    ("code", "code_column_count", "is_detected"),
    [(-200, 2, True), (9999, 2, True), (-999.25, 4, True), (99999, 1, False), (0, 4, False)],
)
def test_missing_codes_are_detected_unless_disabled(
    files_factory, code, code_column_count, is_detected
):
    frame = make_frame_with_code(code, code_column_count)
    content = frame.to_csv(index=False)
    files = files_factory(content)
    expected_codes = [code] if is_detected else []
    expected_frame = frame.replace(code, np.nan) if is_detected else frame
    assert files.missing == expected_codes
    assert len(files.notes) == len(expected_codes)
    pd.testing.assert_frame_equal(files.read(), expected_frame)
    pd.testing.assert_frame_equal(files_factory(content, missing=[]).read(), frame)


def test_serialized_code_keeps_its_exempt_columns(files_factory):
    frame = make_frame_with_code(999, code_column_count=3).assign(d=np.arange(800, 1100))
    serialized_codes = json.dumps(files_factory(frame.to_csv(index=False)).missing)
    files = files_factory("a,d\n999,999\n", missing=json.loads(serialized_codes))
    assert read_columns(files) == {"a": [None], "d": [999]}


def test_code_that_first_occurs_after_the_head_raises(files_factory, small_blocks):
    frame = make_frame_with_code(
        -200, code_column_count=3, code_rows=slice(900, 930), row_count=1000
    )
    with pytest.raises(ValueError, match="-200 is repeated"):
        files_factory(frame.to_csv(index=False)).read()


def test_columns_are_matched_by_name_across_the_files_of_a_glob(tmp_path):
    (tmp_path / "p1.csv").write_text("Size,b\n1,2\n")
    (tmp_path / "p2.csv").write_text("B;size\n4,5;3\n")
    (tmp_path / "p3.csv").write_text("Size,b\n")
    # Each file that has rows is also valid on its own.
    assert Files(tmp_path / "p1.csv").columns == ["Size", "b"]
    assert Files(tmp_path / "p2.csv").columns == ["B", "size"]
    files = Files(tmp_path / "p*.csv")
    assert read_columns(files) == {"Size": [1, 3], "b": [2, 4.5]}
    assert files.resolve("SIZE") == "Size"
    assert files.select([]).read().shape == (2, 0)
    with pytest.raises(ValueError, match="Did you mean 'Size'"):
        files.resolve("Sise")
    (tmp_path / "p4.csv").write_text("Size,c\n1,2\n")
    with pytest.raises(ValueError, match=r"p4.csv .*\['b', 'c'\]"):
        Files(tmp_path / "p*.csv")
    with pytest.raises(FileNotFoundError, match="No file matches"):
        Files(tmp_path / "q*.csv")


def test_workbook_sheets_are_selected_and_typed(tmp_path):
    path = tmp_path / "t.xlsx"
    date = dt.datetime(2024, 1, 2)
    time = dt.time(6)
    workbook = openpyxl.Workbook()
    workbook.active.append(["Before", None, "After", None])
    workbook.active.append(["x", "day", "x", "hour"])
    workbook.active.append([1, date, 2.5, time])
    workbook.active.append([2, date, None, time])
    second_sheet = workbook.create_sheet("Other")
    for row in (["k", "v"], ["01", 1], [2, 2]):
        second_sheet.append(row)
    workbook.save(path)

    assert read_columns(Files(path)) == {
        "x": [1, 2],
        "day": [date] * 2,
        "x.1": [2.5, None],
        "hour": [time] * 2,
    }
    for sheet in ("other", 2):
        assert read_columns(Files(path, sheet=sheet, text_columns=["k"]))["k"] == ["01", "2"]
    with pytest.raises(ValueError, match="its sheets are"):
        Files(path, sheet="none")
    with pytest.raises(ValueError, match=r"first sheet .* 'k'\. Set sheet to .*'Other'"):
        Files(path, expected=["k", "v"])


def test_parquet_types_are_preserved_and_nested_columns_are_rejected(tmp_path):
    columns = {
        "float": np.float32([1, 2]),
        "integer": [1, 2],
        "category": pd.Categorical(["01", "None"]),
        "date": [dt.date(2024, 1, 2)] * 2,
        "list": [[1], [2]],
    }
    pd.DataFrame(columns, index=[7, 3]).to_parquet(tmp_path / "t.parquet")
    files = Files(tmp_path / "t.parquet")
    with pytest.raises(ValueError, match="column 'list'"):
        files.read()
    files = files.select(["float", "integer", "category", "date"])
    assert list(files.kinds.values()) == ["numeric", "numeric", "categorical", "date"]
    assert files.read()["float"].dtype == np.float32
    assert read_columns(files)["category"] == ["01", "None"]


@pytest.mark.parametrize("seed", range(8))
def test_fuzzed_files_are_read_or_raise_an_error_with_the_file_name(files_factory, seed):
    rng = np.random.default_rng(seed)
    for _ in range(40):
        characters = list(rng.choice(list(CSV_VARIANTS.values())))
        for index in rng.integers(len(characters), size=rng.integers(1, 12)):
            characters[index] = rng.choice([*',;"\n\r\t .-1a#\0', ""])
        max_length = rng.integers(1, 2 * len(characters))
        try:
            files = files_factory("".join(characters[:max_length]))
            assert list(files.read()) == files.columns
        except ValueError as error:
            assert "table.csv" in str(error)


def test_network_error_mentions_the_missing_code(files_factory):
    network = Network([np.ones((4, 1))], [[0.0]], ["identity"])
    frame = make_frame_with_code(-200, code_column_count=2)
    with pytest.raises(BadValueError, match="missing-value code -200 in data row 1"):
        network.predict(files_factory(frame.to_csv(index=False)))


def test_file_modified_after_opening_is_not_read_from_the_cache(files_factory, tmp_path):
    files = files_factory("a,b\n1,2\n3,4\n")
    (tmp_path / "table.csv").write_text("a,b\n5,6\n7,8\n")
    for _ in range(2):
        assert read_columns(files) == {"a": [5, 7], "b": [6, 8]}


def test_many_trailing_empty_rows_are_dropped(files_factory):
    files = files_factory("a,b\n1,2\n3,4\n" + ",\n" * 5000)
    assert read_columns(files) == {"a": [1, 3], "b": [2, 4]}
