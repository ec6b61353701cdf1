"""Each format variant of a table gives the reference clips, or an error that names the cause."""

import datetime
import gzip
import io
import os
import re
import unicodedata
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import polars as pl
import pytest

from hierloss.data.options import extract_options
from hierloss.data.table import TableData, files
from hierloss.data.table.columns import Table
from hierloss.data.table.delimited import Format
from hierloss.errors import InputError
from tests.data.helpers import (
    assert_same_clips,
    build_hourly_table,
    get_feature_names,
    load_table,
    read_model_input,
    replace_cell,
    write_table,
)

TABLE = build_hourly_table()
TEXT = TABLE.write_csv()
HEADER, *LINES = TEXT.splitlines()
DECIMAL_COMMA_TEXT = TEXT.replace(",", ";").replace(".", ",")


def format_dates(pattern):
    return TABLE.with_columns(pl.col("date").str.to_date().dt.strftime(pattern))


EQUIVALENT_FILES = {
    "tabs": TEXT.replace(",", "\t"),
    "semicolons": TEXT.replace(",", ";"),
    "decimal commas": DECIMAL_COMMA_TEXT,
    "decimal commas and thousands": re.sub(r";(\d)(\d{3})$", r";\1.\2", DECIMAL_COMMA_TEXT, flags=re.M),
    "quoted decimal commas": re.sub(r"(-?\d+)\.(\d+)", r'"\1,\2"', TEXT),
    "quoted thousands": re.sub(r",(\d)(\d{3})$", r',"\1,\2"', TEXT, flags=re.M),
    "byte-order mark": TEXT.encode("utf-8-sig"),
    "utf-16": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": TEXT.encode("utf-16-le"),
    "latin-1": TEXT.encode("latin-1"),
    "cr": TEXT.replace("\n", "\r"),
    "crlf": TEXT.replace("\n", "\r\n"),
    "mixed line ends": TEXT.replace("\n", "\r", 9),
    "title rows": 'Rentals, by the hour, 5" wheels\n\nExported,2024-02-01\n' + TEXT,
    "padded title": "Rentals;;;;\n;;;;\n" + DECIMAL_COMMA_TEXT,
    "two-row header": "when,,weather,where,sales\n" + TEXT,
    "empty rows": TEXT.replace(LINES[3], LINES[3] + "\n  \n") + ",,,,\n\n,,,,\n",
    "footnote": TEXT + "\nSource: the city's counters\n",
    "spaces": TEXT.replace(",", " , "),
    "all quoted": TABLE.write_csv(quote_style="always"),
    "row names as R writes them": "\n".join([HEADER, *(f'"{n * n}",{line}' for n, line in enumerate(LINES))]),
    "index as pandas writes it": "\n".join(
        ["," + HEADER, *(f"{n * n},{line}" for n, line in enumerate(LINES))]
    ),
    "trailing separator": "\n".join([HEADER, *(line + "," for line in LINES)]),
    "capital names": TEXT.replace(HEADER, HEADER.upper()),
    "columns reversed": TABLE.select(TABLE.columns[::-1]),
    "rows shuffled": TABLE.sample(fraction=1, shuffle=True, seed=0),
    "day first": format_dates("%d/%m/%Y"),
    "month first": format_dates("%m/%d/%y"),
    "dotted dates": format_dates("%d.%m.%Y"),
    "month names": format_dates("%d %b %Y"),
}


@pytest.mark.parametrize("variant", EQUIVALENT_FILES)
def test_format_variant_matches_reference(tmp_path, variant):
    options = {"time": "hour", "frequency": 1, "split": {"method": "time"}}
    clean, other = (
        load_table(tmp_path, TEXT, **options),
        load_table(tmp_path, EQUIVALENT_FILES[variant], **options),
    )
    assert_same_clips(clean, other)
    assert other.task.scale == clean.task.scale
    assert other.source_state["features"][-1]["values"] == ["Bern", "Orléans", "Zürich"]


def test_parquet_and_multiple_files_match_reference(tmp_path):
    clean = load_table(tmp_path, TEXT)
    typed = TABLE.with_columns(pl.col("date").str.to_date(), pl.col("town").cast(pl.Categorical))
    typed.write_parquet(tmp_path / "hours.parquet")
    assert_same_clips(clean, TableData(str(tmp_path / "hours.parquet"), "date", "count"))
    (directory := tmp_path / "parts [new]").mkdir()
    write_table(directory, TABLE[:30], "a.csv")
    write_table(directory, TABLE[30:].write_csv(separator=";", decimal_comma=True), "b.CSV")
    assert_same_clips(clean, TableData(str(directory), "date", "count"))
    assert_same_clips(clean, TableData("?.*", "date", "count", dir=str(directory)))


def test_without_a_header_columns_have_numbers(tmp_path):
    assert_same_clips(
        load_table(tmp_path, TEXT, calendar=False, context=False),
        load_table(tmp_path, "\n".join(LINES), header=False, clip=1, target=5, calendar=False, context=False),
    )


def test_number_formats_that_first_occur_after_the_sample(tmp_path):
    text = "x;y;name\n" + "1;2,5;a\n" * 150_000 + "1.234;n/a;café\n"
    table = Table(write_table(tmp_path, text.encode("latin-1")), Format())
    assert table.frame.row(-1) == (1234, None, "café")


@pytest.mark.parametrize(("separator", "cell"), [(",", "a;b;c;d"), ("\t", "cat,dog,bird,speech")])
def test_lists_in_cells_do_not_change_the_separator(tmp_path, separator, cell):
    text = f"id{separator}tags\n" + f"1{separator}{cell}\n" * 50
    assert Table(write_table(tmp_path, text), Format()).get_categories("tags")[0] == [cell]


def test_keys_keep_their_spelling(tmp_path):
    table = Table(
        write_table(tmp_path, "id,x\n007,1\n7,1\n7.0,1\n1.10,1\n1.1,1\nNA,1\n"), Format(), text=["id"]
    )
    assert table.get_categories("id", key=True)[0] == ["007", "1.1", "1.10", "7", "NA"]


@pytest.mark.parametrize(("decimal", "value"), [("point", 1234), ("comma", 1.234)])
def test_ambiguous_number_needs_the_option(tmp_path, decimal, value):
    path = write_table(tmp_path, "day;total\n1;950\n2;1,234\n")
    with pytest.raises(InputError, match=r"row 3: '1,234'.* ambiguous.*data.decimal"):
        Table(path, Format()).get_numbers("total")
    assert Table(path, Format(decimal=decimal)).get_numbers("total").tolist() == [950, value]


@pytest.mark.parametrize(("day_first", "month"), [(True, 2), (False, 1)])
def test_ambiguous_date_needs_the_option(tmp_path, day_first, month):
    path = write_table(tmp_path, "when,x\n01/01/2024,1\n01/02/2024 13:00,2\n")
    with pytest.raises(InputError, match=r"row 3: '01/02/2024 13:00'.* ambiguous date.*data.day_first"):
        Table(path, Format()).parse_dates("when")
    assert Table(path, Format(day_first=day_first)).parse_dates("when")[1].month == month


def test_ambiguous_date_key_requires_the_option(tmp_path):
    table = format_dates("%d/%m/%Y")[:30]
    with pytest.raises(InputError, match=r"ambiguous date.*data.day_first"):
        load_table(tmp_path, table)
    assert_same_clips(load_table(tmp_path, table, day_first=True), load_table(tmp_path, TABLE[:30]))


INVALID_INPUTS = {
    "missing column": (TEXT.replace("count", "Counts"), "no column 'count'. Did you mean 'Counts'"),
    "text in a feature": (
        replace_cell(TABLE, "temp", 40, "warm"),
        "row 42: 'warm' in column 'temp' is not a number",
    ),
    "text in the target": (replace_cell(TABLE, "count", 0, "#REF!"), "row 2: '#REF!' in column 'count'"),
    "row under a title": ("Title\n\n" + replace_cell(TABLE, "temp", 1, "x").write_csv(), "row 5: 'x'"),
    "infinity": (replace_cell(TABLE, "temp", 3, "inf"), "row 5: .* not finite"),
    "no key": (replace_cell(TABLE, "date", 3, ""), "row 5: .* 'date' is empty"),
    "extra field": (TEXT.replace(LINES[5], LINES[5] + ",9"), "row 7: expected 5 fields"),
    "repeated name": (TEXT.replace("town", "temp"), "2 columns are named 'temp'"),
    "total row": (TEXT + "Total,,,,99999\n", "row 74: 'Total' marks a summary"),
    "no rows": (HEADER, "no rows"),
    "empty": ("", "is empty"),
    "workbook": (b"PK\x03\x04\x14\x00\x06\x00\x08\x00\x00\x00!\x00\xb2\xee\x9dh^", "Save it as CSV"),
    "broken parquet": (b"PAR1 and no more", "cannot be read"),
}


@pytest.mark.parametrize("case", INVALID_INPUTS)
def test_invalid_input_raises_descriptive_error(tmp_path, case):
    content, message = INVALID_INPUTS[case]
    with pytest.raises(InputError, match=message):
        load_table(tmp_path, content)


def test_missing_file_error_names_the_path(tmp_path):
    with pytest.raises(InputError, match=r"No table was found at .*nowhere.csv"):
        TableData(str(tmp_path / "nowhere.csv"), "date", "count")


PUBLIC_DATASETS = {
    "bike_sharing/hour.csv": ({"clip": "dteday", "target": "cnt"}, 17379, 12),
    "bike_sharing/day.csv": ({"clip": "dteday", "period": "1w", "target": "cnt"}, 731, 12),
    "musk/musk1.csv": ({"clip": 2, "target": 1, "header": False}, 476, 166),
    "musk/clean1.data": ({"clip": 1, "target": 169, "header": False, "exclude": 2}, 476, 166),
    "gesture_phase": ({"clip": "file", "target": "Phase"}, 9873, 32),
    "seoul_bike": ({"clip": "Date", "target": "Rented Bike Count", "split": {"method": "time"}}, 8760, 12),
    "occupancy": (
        {"clip": "date", "period": "1d", "target": "Occupancy", "time": "date", "frequency": "1min"},
        20560,
        6,
    ),
}


@pytest.mark.skipif(
    "HIERLOSS_DATA" not in os.environ, reason="HIERLOSS_DATA names no directory of public data"
)
@pytest.mark.parametrize("path", PUBLIC_DATASETS)
def test_public_datasets_load_unmodified(path):
    options, rows, columns = PUBLIC_DATASETS[path]
    data = TableData(str(Path(os.environ["HIERLOSS_DATA"], path)), **options)
    assert (len(data.source.table), len(get_feature_names(data))) == (rows, columns)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("word", ["介酚扛践", "\N{MINUS SIGN}6.17"])
def test_unicode_is_not_decoded_as_windows_1252(tmp_path, word, encoding):
    rows = [f"2024-01-{day:02d} 06:00:00\t{word if day % 3 else 'walk'}\n" for day in range(1, 29)]
    path = write_table(tmp_path, "".join(["time\tstate\n", *rows]).encode(encoding))
    assert Table(path, Format(), text=["state"]).get_categories("state")[0] == ["walk", word]


def test_categories_match_across_unicode_normal_forms(tmp_path):
    data = load_table(tmp_path, TEXT)
    assert_same_clips(load_table(tmp_path, TEXT.replace("ü", "u\N{COMBINING DIAERESIS}", 5)), data)
    new = TableData.open_new_source(
        data.state_dict(), write_table(tmp_path, unicodedata.normalize("NFD", TEXT))
    )
    for clip in range(12):
        assert (read_model_input(data, new, clip) == read_model_input(data, data.source, clip)).all()


def test_feature_categories_ignore_letter_case_except_in_short_codes(tmp_path):
    assert_same_clips(load_table(tmp_path, TEXT.replace("Bern", "BERN", 1)), load_table(tmp_path, TEXT))
    codes = load_table(tmp_path, TEXT.replace("Bern", "c").replace("Zürich", "C"))
    assert codes.source_state["features"][-1]["values"] == ["C", "Orléans", "c"]


def build_zip(members):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, member in members.items():
            archive.writestr(name, member)
    return content.getvalue()


def build_workbook(**sheets):
    book = openpyxl.Workbook()  # keeps an empty first sheet
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(content := io.BytesIO())
    return content.getvalue()


ROWS = [TABLE.columns, *TABLE.with_columns(pl.col("date").str.to_date()).rows()]
COMPRESSED_FILES = {
    "hours.csv.gz": gzip.compress(DECIMAL_COMMA_TEXT.encode("cp1252")),
    "hours.ZIP": build_zip({"data/hours.csv": TEXT, "Readme.txt": "Hi", "__MACOSX/._hours.csv": b"\0"}),
    "parts.zip": build_zip({"b.csv": TABLE[30:].write_csv(), "a.csv": TABLE[:30].write_csv()}),
    "hours.xlsx": build_workbook(
        Notes=[["date", "the day"]], Hours=[["Rentals"], [], *ROWS, [], ["Source: us"]]
    ),
    "book.zip": build_zip({"hours.xlsx": build_workbook(Hours=ROWS)}),
}


@pytest.mark.parametrize("name", COMPRESSED_FILES)
def test_compressed_file_matches_reference(tmp_path, name):
    (directory := tmp_path / "packed").mkdir()
    for path in write_table(directory, COMPRESSED_FILES[name], name), str(directory), str(directory / "*"):
        assert_same_clips(load_table(tmp_path, TEXT), TableData(path, "date", "count"))


def test_archive_and_extracted_copy_are_read_once(tmp_path):
    write_table(tmp_path, TEXT)
    write_table(tmp_path, build_zip({"hours.csv": TEXT}), "download.zip")
    write_table(tmp_path, gzip.compress(TEXT.encode()), "later.csv.gz")
    table = Table(str(tmp_path), Format(), text=["file"])
    assert (len(table), table.get_categories("file")[0]) == (2 * len(TABLE), ["hours", "later"])
    write_table(tmp_path, TABLE[:30], "later.csv")
    with pytest.raises(InputError, match=r"same name but different contents.*data.path"):
        Table(str(tmp_path), Format())


@pytest.mark.parametrize(
    ("name", "content", "part", "message"),
    [
        ("both.zip", build_zip({"a.csv": "x\n1\n", "b.csv": "y,x\n0,2\n"}), "b.csv", "differ in the columns"),
        ("both.xlsx", build_workbook(A=[["x"], [1]], B=[["x"], [2]]), "B", "sheets 'A', 'B'. Name one as"),
    ],
)
def test_one_of_several_tables_in_a_file_can_be_named(tmp_path, name, content, part, message):
    path = write_table(tmp_path, content, name)
    with pytest.raises(InputError, match=message):
        Table(path, Format(), expected=["x"])
    assert Table(f"{path}/{part}", Format()).get_numbers("x").tolist() == [2]
    with pytest.raises(InputError, match="nothing"):
        Table(f"{path}/nothing", Format())


def test_workbook_keeps_its_types_and_row_numbers(tmp_path):
    midnight = datetime.datetime(2024, 2, 1)
    rows = [
        ["when", "clock", "typed", "text", "wrapped\nname"],
        [midnight - datetime.timedelta(milliseconds=5), datetime.time(18), 1.234, "0,5", 1],
        [],
        [midnight.replace(hour=1), datetime.time(6, 30), 2, "1,25", "#REF!"],
    ]
    table = Table(write_table(tmp_path, build_workbook(Data=rows), "a.xlsx"), Format(decimal="comma"))
    assert table.parse_dates("when").to_list() == [midnight, midnight.replace(hour=1)]
    assert table.parse_dates("clock").dt.hour().to_list() == [18, 6]
    assert (table.get_numbers("typed").tolist(), table.get_numbers("text").tolist()) == (
        [1.234, 2],
        [0.5, 1.25],
    )
    with pytest.raises(InputError, match="row 4: '#REF!'"):
        table.get_numbers("wrapped name")


OVERSIZED_TEXT = "x\n" + "1\n" * 100_000


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv.gz", gzip.compress(OVERSIZED_TEXT.encode()), "unpacks to more than the limit"),
        ("a.zip", build_zip({"a.csv": OVERSIZED_TEXT}), "unpacks to more than the limit"),
        ("a.xlsx", build_zip({"xl/workbook.xml": OVERSIZED_TEXT}), "unpacks to more than the limit"),
        (
            "far.xlsx",
            build_workbook(A=[["x"], *[[]] * 5000, {"XFD": 1}]),
            "row 5002: a sheet may span at most",
        ),
        ("cut.csv.gz", gzip.compress(TEXT.encode())[:-20], "cannot be read"),
        ("cut.zip", build_zip({"a.csv": TEXT})[:-20], "cannot be read"),
        ("other.xlsx", build_zip({"a.csv": TEXT}), "cannot be read as an Excel workbook"),
        ("empty.xlsx", build_workbook(), "is empty"),
        ("photos.zip", build_zip({"a.jpg": "x"}), "No table was found"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_oversized_or_corrupt_archive_raises(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(files, "_MIN_SIZE_LIMIT_BYTES", 100_000)
    with pytest.raises(InputError, match=message):
        Table(write_table(tmp_path, content, name), Format())


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (["18.00.00", "9.30.15"], ["1970-01-01 18:00:00", "1970-01-01 09:30:15"]),
        (["10.03.04", "10.13.04"], ["1970-01-01 10:03:04", "1970-01-01 10:13:04"]),
        (["10.03.04", "11.03.04"], ["2004-03-10 00:00:00", "2004-03-11 00:00:00"]),
        (["13/03/2004 18.00.00", "14/03/2004 00.05.00"], ["2004-03-13 18:00:00", "2004-03-14 00:05:00"]),
    ],
)
def test_dotted_times_are_distinguished_from_dotted_dates(tmp_path, written, expected):
    table = Table(write_table(tmp_path, pl.DataFrame({"when": written, "x": 1})), Format())
    assert table.infer_kind("when") == "date"
    assert list(map(str, table.parse_dates("when"))) == expected


@pytest.mark.parametrize("parquet", [False, True])
def test_missing_option_applies_to_all_columns_except_keys(tmp_path, parquet):
    path = write_table(
        tmp_path, "id;x;y;sky\n-200;-200,0;Broken;sun\n1;-99,9;broken;-200\n2;3,5;1,5;broken\n"
    )
    if parquet:
        Table(path, Format(), text=["id"]).frame.with_columns(
            pl.col("x").cast(pl.Float32), pl.col("y").str.replace(",", ".")
        ).write_parquet(path)
    table = Table(path, Format(missing=(-200, -99.9, "broken")), text=["id", "sky"])
    np.testing.assert_equal(table.read_label(["x", "y"]).values, [[np.nan] * 2, [np.nan] * 2, [3.5, 1.5]])
    np.testing.assert_equal(table.get_categories("sky"), (["sun"], [0, -1, -1]))
    assert table.get_categories("id", key=True)[0] == ["-200", "1", "2"]
    assert table.get_numbers("x", key=True)[0] == Table(path, Format()).get_numbers("x")[0] == -200


def test_missing_option_accepts_only_numbers_and_strings():
    assert extract_options(Format, {"missing": -200}).missing == [-200]
    with pytest.raises(InputError, match=r"data.missing must list numbers or strings.*\[\[1\]\]"):
        extract_options(Format, {"missing": [[1]]})
