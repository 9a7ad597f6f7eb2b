"""Tables as people save them read like clean ones, or are refused by file, row and column."""

import csv
import datetime
import gzip
import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from peerfl.config.reading import Reading
from peerfl.data.files import cells, encoding, formats
from peerfl.data.files import table as tables
from peerfl.data.files.dates import dates
from peerfl.data.files.formats import read_table
from peerfl.data.files.formats import text as blocks
from peerfl.data.files.inference import infer
from peerfl.data.files.numbers import numbers
from peerfl.data.files.schema import Number
from peerfl.errors import InputError

CLEAN = "dose,city,y\n1.5,Köln,yes\n,Oslo,no\n1200.25,Oslo,no\n-3,,yes\n"
DOSES = [1.5, math.nan, 1200.25, -3]
RECORDS = [
    {"city": "Köln", "dose": 1.5, "y": "yes"},
    {"city": "Oslo", "dose": None, "y": "no"},
    {"city": "Oslo", "dose": 1200.25, "y": "no"},
    {"city": None, "dose": -3, "y": "yes"},
]
SPELLINGS = {
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " , "),
    "title": "Doses, by city\n\n" + CLEAN,
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "blank rows": CLEAN.replace("\n", "\n,,\n\n"),
    "margin": CLEAN.replace("\n", ",,\n"),
    "index": ",dose,city,y\n0,1.5,Köln,yes\n1,,Oslo,no\n2,1200.25,Oslo,no\n3,-3,,yes\n",
    "joined": CLEAN.replace("-3", "dose,city,y\n-3"),
    "units": CLEAN.replace("y\n", "y\nmg,,\n", 1),
    "no units": CLEAN.replace("y\n", "y\n-,,\n", 1),
    "spaced quotes": CLEAN.replace(",yes", ', "yes"'),
    "footer": CLEAN + "Total,,\n\nSource: our own records\n,,\n",
    "no target": CLEAN + "7,Oslo,\n8,Oslo,NA\n",
    "ragged": CLEAN.replace("no\n", "no,,\n", 1),
    "german": "y;City;DOSE\nYes;KÖLN;1,5\nno;Oslo;\nno;oslo;1.200,25\nyes;;−3\n",
    "thousands": 'dose,city,y\n$1.50,Ko\u0308ln,yes\nN/A,Oslo,no\n"1,200.25",Oslo,no\n-3e0,NA,yes',
}


def table_of(folder, text, name="t.csv", expected=("y",), **reading):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_table(folder / name, expected, Reading(**reading))


def assert_like_clean(folder, table):
    clean = table_of(folder, CLEAN, "clean.csv")
    schema, rows = infer(clean, "y"), np.arange(4)
    table = encoding.with_target(table, "y")
    np.testing.assert_array_equal(numbers(table, "dose"), DOSES)
    assert encoding.targets(table, schema.target).tolist() == [1, 0, 0, 1]
    ours, theirs = (encoding.features(each, schema)[rows] for each in (table, clean))
    np.testing.assert_array_equal(ours, theirs)
    assert infer(table, "y").width == schema.width


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_csv_reads_alike_however_it_was_saved(tmp_path, spelling):
    assert_like_clean(tmp_path, table_of(tmp_path, SPELLINGS[spelling]))


def test_json_lines_may_leave_gaps_out(tmp_path):
    records = [{k: v for k, v in record.items() if v is not None} for record in RECORDS]
    assert_like_clean(tmp_path, table_of(tmp_path, "\n".join(map(json.dumps, records)), "t.jsonl"))
    late = table_of(tmp_path, '{"y": 1}\n\n{"y": 2, "x": "a"}\n', "t.jsonl")
    assert late.column("x").cells() == ["", "a"] and late.rows.tolist() == [1, 3]


def test_parquet_reads_like_csv(tmp_path):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), tmp_path / "t.parquet")
    assert_like_clean(tmp_path, read_table(tmp_path / "t.parquet", ["y"]))


def test_text_keeps_its_quotes_separators_and_line_breaks(tmp_path):
    table = table_of(tmp_path, 'say,y\n"a; b, ""c""\nd",1\nNA,0\n')
    assert table.column("say").cells() == ['a; b, "c"\nd', "NA"]
    lines = table_of(tmp_path, 'one, "two\r\n\r\nthree\x85four\n', "t.txt")
    assert lines.column("text").cells() == ['one, "two', "three\x85four"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (
            "t.csv",
            "Title\n\n" + CLEAN + "oops,Oslo,no\n",
            r"t.csv, row 8, column 'dose': 'oops' is",
        ),
        ("t.csv", CLEAN + "inf,Oslo,no\n", "row 6, column 'dose': 'inf' is not a number"),
        ("t.csv", CLEAN + "1e99,Oslo,no\n", "row 6, column 'dose': .* beyond the limit"),
        ("t.csv", CLEAN + '"2,5",Oslo,no\n', "row 6, column 'dose': .* decimal mark '.'"),
        ("t.csv", 'x,y\n7,a\n"1,234",b\n', "row 3, column 'x': .* thousands or decimals"),
        ("t.csv", "x,y\n1,a\n2,\n3,\n", "the target 'y' is missing in 2 of 3 rows"),
        ("t.csv", "x,y\n" + "1,+\n2,-\n" * 9, "row 3, column 'y': '-' may be a class or a gap"),
        ("t.csv", "x,y\n" + "1,a\n2,A\n3,b\n" * 9, "'A' and another class differ only in letter"),
        ("t.csv", CLEAN + '2,Oslo,"no\n3,Oslo,no\n', "row 6: .* check its quotes"),
        ("t.csv", 'x,y\n"a,1\n' + "b,2\n" * 20 + 'c",3\n', "row 2: a quote joins 22 lines"),
        ("t.csv", "x,y\n1,a\nstray\n" + "2,b\n" * 40, "row 3: 1 cell, but the header has 2"),
        ("t.csv", "1,a\n2,b\n", "no header, give --columns"),
        ("t.csv.gz", CLEAN, "cannot read .*gzipped"),
        ("t.json", '[{"y": 1},', "not valid JSON"),
        ("t.xlsx", CLEAN, "not an .xlsx workbook"),
        ("t.csv", CLEAN + "2,5,Oslo,no\n", "row 6: 4 cells, but the header has 3"),
        ("t.csv", CLEAN + "2,Os", "row 6: 2 cells"),
        ("t.csv", CLEAN + '2,"Oslo,no\n3,Oslo,no\n', "row 6: .* check its quotes"),
        ("t.csv", "x,X,y\n1,2,a\n", "2 columns named 'x'"),
        ("t.csv", "x,yy\n1,a\n", "unknown column 'y'; choose from x, yy"),
        ("t.csv", "x,y\n", "has no rows"),
        ("t.csv", "x,y\n1,a\n2,a\n", "1 distinct value.*--classes"),
        ("t.csv", CLEAN.encode("utf-16"), "not UTF-8 text.*--encoding"),
        ("t.jsonl", '{"y": 1}\n[2]\n', "row 2: expected one JSON object"),
        ("t.parquet", CLEAN, "not a Parquet file"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        infer(table_of(tmp_path, text, name), "y")


def test_rows_that_are_left_out_are_counted(tmp_path):
    content = "Doses\n" + SPELLINGS["units"] + CLEAN + "5,Oslo,\nTotal,,\n"
    table = encoding.with_target(table_of(tmp_path, content), "y")
    assert table.rows.tolist() == [4, 5, 6, 7, 9, 10, 11, 12]
    assert list(table.source.left_out.values()) == [1] * 5


BODY = "".join(f"firm {i},{40 + i},{i % 2}\n" for i in range(20))


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        (f"x,n,y\n{BODY}Average,44,1\n", 21),
        (f"x,n,y\n{BODY}Total knee replacement,44,\n", 21),
        (f"x,n,y\n{BODY}Total,990,10\nStd dev,6,0.5\n", 20),
        (f"x,n,y\n{BODY}\n,990,10\n", 20),
        (f"x,n,y\n{BODY}Mean,49.5,\n* as of May\n", 20),
        ("x,y\n" + "fine,\n" * 20 + "\nnot all that bad,\nfine,\n", 22),
        ("x,y\n4+,\n2,3\n3,4\n", 3),
    ],
)
def test_only_rows_unlike_the_data_are_left_out(tmp_path, content, rows):
    assert len(table_of(tmp_path, content)) == rows


@pytest.mark.parametrize(
    "content",
    [
        "x,y,\na,b,\nAnn,y,call back\nc,d,\n",
        "x\ty\n" + "Ann, Bonn, in May\tb\n" * 5,
        "x;y\n" + "1,5;2,5\n" * 5,
    ],
)
@pytest.mark.parametrize("expected", [(), ("y",)])
def test_a_fuller_row_is_not_taken_for_the_header(tmp_path, content, expected):
    assert list(table_of(tmp_path, content, expected=expected).columns) == ["x", "y"]


def test_a_schema_from_decimal_commas_doubts_a_point_in_any_file(tmp_path):
    content = "x;y\n" + "".join(f"{1 + i % 7}.{i}00,5;{i % 2}\n" for i in range(10)) * 3
    (known,) = infer(table_of(tmp_path, content), "y").columns
    with pytest.raises(InputError, match="give --decimal"):
        numbers(table_of(tmp_path, "x,y\n5.200,1\n"), "x", known)


def test_a_year_of_two_digits_in_front_is_not_taken_for_a_day(tmp_path):
    content = "x,y\n" + "".join(f"24-03-{day:02},a\n" for day in range(1, 29))
    with pytest.raises(InputError, match="may have the year first"):
        dates(table_of(tmp_path, content), "x")
    assert dates(table_of(tmp_path, content, date_order="ymd"), "x")[0] == 19783


def test_other_forms_read_like_the_clean_file(tmp_path):
    columns = {name: [record[name] for record in RECORDS] for name in RECORDS[0]}
    indexed = {name: dict(enumerate(values)) for name, values in columns.items()}
    split = {"columns": list(columns), "data": [list(each.values()) for each in RECORDS]}
    by_name = dict(zip("abcd", RECORDS, strict=True))
    for content in (RECORDS, by_name, {"count": 4, "rows": RECORDS}, columns, indexed, split):
        assert_like_clean(tmp_path, table_of(tmp_path, json.dumps(content), "t.json"))
    assert_like_clean(tmp_path, table_of(tmp_path, "\n".join(map(json.dumps, RECORDS)), "t.json"))
    assert_like_clean(tmp_path, table_of(tmp_path, gzip.compress(CLEAN.encode()), "T.CSV.GZ"))
    for name in ("cp1252", "utf-16"):
        assert_like_clean(tmp_path, table_of(tmp_path, CLEAN.encode(name), encoding=name))
    bare = CLEAN.partition("\n")[2].replace(",", ";")
    assert_like_clean(tmp_path, table_of(tmp_path, bare, columns="dose,city,y"))
    with pytest.raises(InputError, match=r"--columns names 2 columns, but .* has 3"):
        table_of(tmp_path, bare, columns="dose,y")


def workbook(path, **sheets):
    import openpyxl

    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_a_workbook_is_read_from_the_sheet_that_has_the_table(tmp_path):
    rows = [["Doses"], [], [None, *RECORDS[0]], *([None, *each.values()] for each in RECORDS)]
    path = workbook(tmp_path / "t.xlsx", notes=[["Read me"]], data=[*rows, ["", "Total", 1198.75]])
    table = read_table(path, ["y"])
    assert_like_clean(tmp_path, table)
    assert table.rows.tolist() == [4, 5, 6, 7]
    with pytest.raises(InputError, match="each of the sheets 'old', 'new'"):
        read_table(workbook(path, old=rows, new=rows), ["y"])


def test_typed_values_stay_typed(tmp_path):
    import pyarrow as pa
    import pyarrow.parquet

    lines = '{"x": 2.572, "y": "3,4"}\n{"x": "NA", "y": 1}\n'
    rows = [["x", "y", "day"], [2.572, "3,4", datetime.date(1970, 2, 3)], ["NA", 1, None]]
    columns = {
        "x": pa.array([2.572, None], pa.float32()),
        "day": pa.array([33 * 86400 * 10**9 + 1, None], pa.timestamp("ns", "Europe/Oslo")),
        "y": pa.array([b"K\xc3\xb6ln", b"\xff"]),
        "visits": pa.array([[1], []], pa.list_(pa.timestamp("ns"))),
    }
    pyarrow.parquet.write_table(pa.table(columns), tmp_path / "t.parquet")
    typed = [
        read_table(path, [])
        for path in (workbook(tmp_path / "t.xlsx", a=rows), tmp_path / "t.parquet")
    ]
    for table in [table_of(tmp_path, lines, "t.jsonl"), *typed]:
        np.testing.assert_allclose(numbers(table, "x"), [2.572, math.nan], rtol=1e-6)
    for table in typed:
        np.testing.assert_allclose(dates(table, "day"), [33, math.nan])
    assert typed[1].column("y").cells() == ["Köln", "\\xff"] and typed[1].column("visits").values


def test_a_stray_quote_between_tabs_is_text(tmp_path):
    table = table_of(tmp_path, 'say\ty\n"open\ta\n"two ""b"""\tb\na 15"\ta\n', "t.tsv")
    assert table.column("say").cells() == ['"open', 'two "b"', 'a 15"']
    table = table_of(tmp_path, 'y\tsay\na\t"two\nlines"\n', "t.tsv")
    assert table.column("say").cells() == ["two\nlines"]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(
        st.tuples(st.text('ab,;" \né', max_size=6), st.integers(0, 9)), min_size=70, max_size=99
    ),
    st.integers(1, 60),
    st.sampled_from(["\n", "\r\n"]),
)
def test_any_block_size_gives_the_rows_that_were_written(tmp_path_factory, rows, size, ending):
    rows = [(f"<{say}>", str(y)) for say, y in rows]
    with (path := tmp_path_factory.getbasetemp() / "blocks.csv").open("w", newline="") as file:
        csv.writer(file, lineterminator=ending).writerows([("say", "y"), *rows])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "BLOCK", size)
        patch.setattr(formats.delimited, "CHARACTERS_PER_COLUMN", 0)
        table = read_table(path, ["y"])
    assert list(zip(*(each.cells() for each in table.columns.values()), strict=True)) == rows
    assert table.rows.tolist() == list(range(2, len(rows) + 2))


@pytest.mark.parametrize(
    ("module", "limit", "message"),
    [
        (formats, "MAX_ROWS", "more rows than the limit of 2"),
        (blocks, "MAX_CELL", "a line beyond the limit of 2"),
        (tables, "MAX_COLUMNS", "more columns than the limit of 2"),
    ],
)
def test_a_limit_is_named(tmp_path, monkeypatch, module, limit, message):
    monkeypatch.setattr(module, limit, 2)
    with pytest.raises(InputError, match=message):
        table_of(tmp_path, CLEAN)


INCOME, DOSE = Number(name="x", mean=3300, std=1500), Number(name="x", mean=2.5, std=0.9)


@pytest.mark.parametrize(
    ("separator", "column", "known", "expected"),
    [
        (",", ["5.200"], None, 5.2),
        (",", ["5.200"], INCOME, 5.2),
        (";", ["5,200"], None, 5.2),
        (";", ["5.200"], INCOME, 5200),
        (";", ["5.200"], DOSE, 5.2),
        (",", ['"5,200"'], INCOME, 5200),
        (";", ["5.200", "950"], None, 5200),
        (",", ['"5,200"', "950"], None, 5200),
        (";", ["5.200", "1.000,5"], None, 5200),
        (";", ["5.200", "0.5"], None, 5.2),
        (";", ["5.200"], None, None),
        (";", ["5,200"], INCOME, None),
        (";", ["5.200", "3.5"], INCOME, None),
        ("\t", ["5.200", "950"], None, None),
    ],
)
@pytest.mark.parametrize("beside", ["3", "2.5", '"3,4"'])
def test_thousands_are_told_from_decimals_or_refused(
    tmp_path, separator, column, known, expected, beside
):
    content = f"x{separator}y\n" + "".join(f"{cell}{separator}{beside}\n" for cell in column)
    if expected:
        assert numbers(table_of(tmp_path, content), "x", known)[0] == expected
        return
    with pytest.raises(InputError, match=r"row 2, column 'x'.* give --decimal"):
        numbers(table_of(tmp_path, content), "x", known)
    told = table_of(tmp_path, content.replace("3.5", "3"), decimal="comma")
    assert numbers(told, "x", known)[0] == (5200 if "." in column[0] else 5.2)


@pytest.mark.parametrize(
    "spelling",
    [
        *("%Y-%m-%d", "%Y/%m/%d %H:%M", "%Y.%m.%d", "%Y-%m-%dT%H:%M:%SZ", "%d.%m.%Y", "%d/%m/%y"),
        *("%m/%d/%Y %I:%M %p", "%-m/%-d/%Y", "%d-%b-%y", "%d %B %Y", "%B %-d, %Y", "%A, %d %B %Y"),
        *("%a %b %d %H:%M:%S UTC %Y", "%d-%m-%Y %H:%M:%S"),
    ],
)
def test_dates_are_read_in_any_usual_spelling(tmp_path, spelling):
    days = [datetime.datetime(2024, 3, 4), datetime.datetime(1965, 12, 25)]
    content = "x;y\n" + "".join(
        f"{day.strftime(spelling)};{i % 2}\n" for i, day in enumerate(days * 9)
    )
    table = table_of(tmp_path, content)
    assert infer(table, "y").columns[0].kind == "date"
    assert dates(table, "x")[:2].tolist() == [(day - day.replace(1970, 1, 1)).days for day in days]


def test_day_and_month_are_never_guessed(tmp_path):
    alone, american = "x,y\n03/04/1970,a\n", "x,y\n03/04/1970,a\n03/25/1970,a\n"
    assert dates(table_of(tmp_path, alone), "x", "dmy")[0] == 92
    assert dates(table_of(tmp_path, american), "x")[0] == 62
    assert dates(table_of(tmp_path, american, date_order="mdy"), "x", "dmy")[0] == 62
    for content, known in [(alone, None), (american, "dmy")]:
        with pytest.raises(InputError, match=r"row 2, column 'x'.* give --date-order"):
            dates(table_of(tmp_path, content), "x", known)
    with pytest.raises(InputError, match=r"row 3, .* not a date in the order dmy"):
        dates(table_of(tmp_path, american, date_order="dmy"), "x")


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.floats(-1e15, 1e15))
def test_numbers_survive_every_notation(value):
    grouped = f"{value:,.4f}"
    for text, expected in {
        repr(value): value,
        f"{value:E}": float(f"{value:E}"),
        grouped: round(value, 4),
        grouped.translate(str.maketrans(".,", ",.")): round(value, 4),
        grouped.translate(str.maketrans(".,", ",\u202f")): round(value, 4),
    }.items():
        assert cells.number(text, cells.decimal_mark(text) or ".") == expected
