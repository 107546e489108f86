import csv
import gzip
import io
import json
from contextlib import suppress
from unittest.mock import patch
from uuid import UUID

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from gpuemb import hash_ids
from gpuemb.data.errors import DataError
from gpuemb.data.layout import FORMATS, Layout, make_layout
from gpuemb.data.readers import text as text_files
from tests.data.helpers import read, write

LAYOUT = Layout("rating>=3.5", ["userId", "item"], ["price"], time="time")
HEADER = "userId,item,price,rating,time\n"
ROWS = "18446744073709551615,00001e10,1.5,4.0,1700000000\n2,,,2,1700000001\n3,7,-2,3.5,1700000002\n"
CLEAN = HEADER + ROWS
EXPECTED = {
    "label": [True, False, True],
    "time": [1700000000, 1700000001, 1700000002],
    "dense0": [1.5, None, -2],
    "ids0": [[-1], [2], [3]],
    "ids1": [hash_ids(["00001e10"]).tolist(), [], [7]],
}
TYPED = {
    "userId": pa.array([2**64 - 1, 2, 3], pa.uint64()),
    "item": pa.array(["00001e10", None, "7"]),
    "price": pa.array([1.5, None, -2]),
    "rating": pa.array([4, 2, 3.5], pa.float32()),
    "time": pa.array([1700000000, 1700000001, 1700000002]),
}
JSON_LINES = "".join(json.dumps(row) + "\n" for row in pa.table(TYPED).to_pylist())
SAVED_FORMS = {
    "clean": CLEAN,
    **{f"separator {separator!r}": CLEAN.replace(",", separator) for separator in ["\t", ";", "|", "::", ", "]},
    "gzip": gzip.compress(CLEAN.encode()),
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "letter case": "USER_ID,Item ,Price,RATING,Time\n" + ROWS,
    "title": "Ratings, by time\n\nsep=,\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n  \n,,,,\n,,\n"),
    "extra column": CLEAN.replace("\n", ',"a, ""b""\nc"\n').replace('"a, ""b""\nc"', "note", 1),
    "all quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "floats and NA": CLEAN.replace("2,,,2", "2.0,,NA,2e0"),
    "json lines": JSON_LINES,
    "json lines, gzip": gzip.compress(JSON_LINES.encode()),
    "json lines, keys left out": JSON_LINES.replace('"item": null, "price": null, ', "") + "\n \n",
}


def parquet(folder, columns):
    pq.write_table(pa.table(columns), folder / "log.parquet")
    return folder / "log.parquet"


@pytest.fixture(params=[1, 1 << 20], ids=["many chunks", "one chunk"])
def chunk_size(request, monkeypatch):
    monkeypatch.setattr(text_files, "CHUNK_CHARACTERS", request.param)


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_every_saved_form_reads_the_same(tmp_path, form, chunk_size):
    assert read(LAYOUT, write(tmp_path, SAVED_FORMS[form], "it's [a] *.dat")) == EXPECTED


@pytest.mark.parametrize(
    "changed",
    [
        {},
        {"item": TYPED["item"].dictionary_encode()},
        {"item": TYPED["item"].cast(pa.large_string())},
        {"item": pa.array([["00001e10"], None, ["", "7", None]])},
        {"userId": pa.array([-1.0, 2.0, 3.0])},
        {"time": TYPED["time"].cast(pa.timestamp("s"))},
    ],
)
def test_parquet_reads_the_same(tmp_path, changed):
    assert read(LAYOUT, parquet(tmp_path, TYPED | changed)) == EXPECTED


def test_files_of_different_formats_follow_one_another(tmp_path):
    paths = write(tmp_path, CLEAN), write(tmp_path, JSON_LINES, "b"), parquet(tmp_path, TYPED)
    assert read(LAYOUT, *paths) == {name: 3 * cells for name, cells in EXPECTED.items()}


def test_json_cells_may_mix_lists_numbers_and_text(tmp_path, chunk_size):
    cells = [[1, "2", 2**64 - 1], [], 5, "6", None, [None, ""], [7, 7]]
    path = write(tmp_path, "".join(json.dumps({"y": True, "bag": cell}) + "\n" for cell in cells))
    assert read(Layout("y", ["bag"]), path)["ids0"] == [[1, 2, -1], [], [5], [6], [], [], [7, 7]]


def test_parquet_uuids_match_their_text(tmp_path):
    text = "123e4567-e89b-12d3-a456-426614174000"
    path = parquet(tmp_path, {"y": [0, 1], "id": pa.array([UUID(text).bytes, None], pa.uuid())})
    assert read(Layout("y", ["id"]), path)["ids0"] == [hash_ids([text]).tolist(), []]


def test_float_ids_match_their_text(tmp_path):
    path = parquet(tmp_path, {"y": [0, 1, 0, 1], "id": [2.5, float("nan"), 3.0, None]})
    assert read(Layout("y", ["id"]), path)["ids0"] == [hash_ids(["2.5"]).tolist(), [], [3], []]


@pytest.mark.parametrize("header", ["", "userId,movieId,rating,timestamp\n", "user_id,movie_id,rating,timestamp\n"])
@pytest.mark.parametrize("separator", [",", "\t", "::"])
def test_movielens_forms(tmp_path, header, separator):
    path = write(tmp_path, (header + "1,10,3.5,964982703\n2,20,3,964982704\n").replace(",", separator))
    expected = {
        "label": [True, False],
        "time": [964982703, 964982704],
        "ids0": [[1], [2]],
        "ids1": [[10], [20]],
    }
    assert read(FORMATS["movielens"], path) == expected


def test_criteo_forms(tmp_path):
    layout = FORMATS["criteo"]
    rows = [[1, *range(-2, 11), *["00001e10"] * 25, "12345678"], [0, *[None] * 39]]

    def lines(separator, rows):
        return "".join(separator.join("" if cell is None else str(cell) for cell in row) + "\n" for row in rows)

    result = read(layout, write(tmp_path, lines("\t", rows)))
    assert (result["label"], result["dense0"], result["ids25"]) == (
        [True, False],
        [-2, None],
        [[12345678], []],
    )
    with_id = [["Id", *layout.columns], [8, 1, *map(float, rows[0][1:14]), *rows[0][14:]], [9, *rows[1]]]
    assert read(layout, write(tmp_path, gzip.compress(lines(",", with_id).encode()))) == result
    columns = {name.lower(): cells for name, *cells in zip(layout.columns, *rows, strict=True)}
    assert read(layout, parquet(tmp_path, columns)) == result


def test_columns_names_a_headerless_file(tmp_path):
    layout = Layout("rating>=3.5", ["userId", "item"], ["price"], "time", columns=HEADER.strip().split(","))
    assert read(layout, write(tmp_path, ROWS)) == EXPECTED
    with pytest.raises(DataError, match="line 1: expected 5 cells"):
        read(layout, write(tmp_path, "1,2\n" + ROWS))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("item", "sku"), "no column 'item'; its columns are 'userId', 'sku'"),
        (JSON_LINES.replace("item", "sku"), "no column 'item'"),
        ("user_id,USERID" + CLEAN[6:], "columns 1 and 2 could each be 'userId'"),
        (ROWS, "name its columns with --columns"),
        (CLEAN + "\n4,5,6\n" + ROWS, "line 6: expected 5 cells separated by ',', found 3"),
        (CLEAN + "1,2,3,4,5,6\n", "line 5: expected 5 cells.*found 6"),
        (
            CLEAN + '1,"a\nb",1,1,1\n,,,,\n \n1,2,"1,5",4,5\n',
            "line 9: in column 'price', '1,5' is not a number",
        ),
        (CLEAN + "1,2,inf,4,5\n", "line 5: in column 'price', 'inf' is too large"),
        (CLEAN + "1,2,3,,5\n", "line 5: in column 'rating', an empty cell gives no label"),
        (CLEAN + '1,2,3,4,"5\n' + ROWS, "line 5: a cell starts with a quote"),
        (CLEAN + '1,"a,3,4,5\n1,"b",3,4,5\n', "line 5: a cell starts with a quote"),
        (CLEAN + CLEAN, "line 5: in column 'rating', 'rating' is not a number"),
        (CLEAN.encode() + b"1,caf\xe9,3,4,5\n", "line 5: not UTF-8"),
        (CLEAN.encode("utf-16"), "line 1: not UTF-8"),
        (gzip.compress(CLEAN.encode())[:-12], "damaged gzip"),
        (b"PAR1 and no more", "cannot be read as Parquet"),
        (JSON_LINES + '\n{"rating": 1,\n', "line 5: not valid JSON"),
        (JSON_LINES + "[1]\n", "line 4: not a JSON object"),
        (JSON_LINES + '{"item": [{"a": 1}]}\n', "line 4: in column 'item', the value is nested"),
        (
            JSON_LINES + '{"rating": 1, "time": 1, "price": [1]}\n',
            "line 4: in column 'price', the value is nested",
        ),
        ('[\n  {"rating": 1}\n]', "one JSON array"),
        ("\n", "is empty"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_fault_is_named(tmp_path, content, message, chunk_size):
    with pytest.raises(DataError, match=f"log.csv.*{message}"):
        read(LAYOUT, write(tmp_path, content))


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"userId": [1.0, 2.0**60, 3.0]}, "row 2: in column 'userId', .* lost digits"),
        ({"userId": [[1.0, 2.0], [], [2.0**60]]}, "row 3: in column 'userId', .* lost digits"),
        ({"item": [{"a": 1}] * 3}, "row 1: in column 'item', .* not a single value"),
    ],
)
def test_a_parquet_fault_is_named(tmp_path, changed, message):
    with pytest.raises(DataError, match=message):
        read(LAYOUT, parquet(tmp_path, TYPED | changed))


def test_an_endless_line_is_refused(tmp_path):
    with pytest.raises(DataError, match="line 5: longer than"):
        read(LAYOUT, write(tmp_path, CLEAN + "x" * (text_files.LONGEST_RECORD + (1 << 17))))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "y"}, "give --features"),
        ({"label": "y", "features": ["a", "a"]}, "lists 'a' twice"),
        ({"label": "y>3", "features": ["a"], "dense": ["Y"]}, "both the label and an input"),
    ],
)
def test_bad_layouts(options, message):
    with pytest.raises(DataError, match=message):
        make_layout(**options)


@seed(0)
@settings(deadline=None)
@given(
    cells=st.lists(st.text('a1,;\t"\n é', max_size=6), min_size=1, max_size=8),
    separator=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    chunk=st.integers(1, 40),
)
def test_reads_back_what_the_csv_module_writes(tmp_path_factory, cells, separator, quoting, chunk):
    content = io.StringIO()
    csv.writer(content, delimiter=separator, quoting=quoting).writerows([["id", "y"], *([cell, 1] for cell in cells)])
    folder, layout = tmp_path_factory.getbasetemp(), Layout("y", ["id"])
    expected = [hash_ids([cell.strip(" ")]).tolist() if cell.strip(" ") else [] for cell in cells]
    last_line = content.getvalue().count("\n") + 1
    with patch.object(text_files, "CHUNK_CHARACTERS", chunk):
        assert read(layout, write(folder, content.getvalue()))["ids0"] == expected
        with pytest.raises(DataError, match=f"line {last_line}: in column 'y'"):
            read(layout, write(folder, f"{content.getvalue()}a{separator}b\n"))


@seed(0)
@settings(deadline=None, max_examples=300)
@given(
    clean=st.sampled_from([CLEAN, CLEAN.replace(",", "::"), JSON_LINES]),
    edits=st.lists(
        st.tuples(st.integers(0, 300), st.integers(0, 4), st.sampled_from(b'",:\n\r []{}\\\0\x1f\xffe-')),
        max_size=4,
    ),
)
def test_a_damaged_file_is_read_or_refused(tmp_path_factory, clean, edits):
    content = bytearray(clean.encode())
    for position, removed, byte in edits:
        start = position % len(content)
        content[start : start + removed] = [byte]
    with suppress(DataError):
        assert len(read(LAYOUT, write(tmp_path_factory.getbasetemp(), bytes(content)))["label"]) <= 3


RATED = "note,user,rating\n,1,4\n,2,2.5\n,3,5\n"
BY_USER = Layout("rating>=3.5", ["user"])


@pytest.mark.parametrize("last", ["Total,6,11.5", ',"Grand total:",11.5\n,,\n', "AVERAGE,,3.8", ",,11.5"])
@pytest.mark.parametrize("separator", [",", "\t"])
def test_a_closing_row_of_totals_is_refused(tmp_path, last, separator, chunk_size):
    with pytest.raises(DataError, match=r"line 5: .* looks like a row of totals"):
        read(BY_USER, write(tmp_path, (RATED + last).replace(",", separator)))


@pytest.mark.parametrize("rest", [",total,4\n,4,4", ",4,4\n,totally,4", ",4,4\n,,4", ',4,4\n"a\ntotal",4,4'])
def test_rows_that_only_resemble_totals_are_data(tmp_path, rest, chunk_size):
    assert len(read(BY_USER, write(tmp_path, RATED + rest))["label"]) == 5


BY_PAIR = Layout("rating>=3.5", ["user", "item"])
PAIRS = "month,user,item,rating\nMay,1,7,4\nMay,1,8,2.5\n{}\nJune,2,7,5\n"


@pytest.mark.parametrize("row", ["May Total,,,6.5", ",1 Total,,6.5", '"Sub-total:",,,6.5', ",,SUBTOTAL,6.5"])
def test_a_subtotal_in_the_middle_is_refused(tmp_path, row, chunk_size):
    with pytest.raises(DataError, match=r"line 4: .* looks like a row of totals"):
        read(BY_PAIR, write(tmp_path, PAIRS.format(row)))


@pytest.mark.parametrize("row", [",total,7,4", "Total,1,,4", ",Total Recall,,4", "May,,total,4"])
def test_rows_that_only_resemble_subtotals_are_data(tmp_path, row, chunk_size):
    assert len(read(BY_PAIR, write(tmp_path, PAIRS.format(row)))["label"]) == 4


def test_without_a_header_a_closing_separator_is_dropped_and_a_title_is_named(tmp_path):
    rows = "1,10,3.5,964982703,\n2,20,3,964982704,\n"
    assert read(FORMATS["movielens"], write(tmp_path, rows))["time"] == [964982703, 964982704]
    with pytest.raises(DataError, match=r"line 1: .* remove 'Ratings' if it is a title"):
        read(FORMATS["movielens"], write(tmp_path, "Ratings\n" + rows))


@pytest.mark.parametrize("other", ["980", "0.125", "1.5", "1200"])
def test_points_that_may_separate_thousands_are_refused(tmp_path, other):
    path, layout = (
        write(tmp_path, "y;id;price\n" + "1;1;1.224\n" * 5 + f"0;2;{other}\n"),
        Layout("y", ["id"], ["price"]),
    )
    if other == "980":
        with pytest.raises(DataError, match=r"is '1\.224' a fraction"):
            read(layout, path)
    else:
        assert read(layout, path)["dense0"][0] == pytest.approx(1.224)
