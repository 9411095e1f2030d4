"""Tables with no header, or with an escape character, are read rightly or refused."""

import csv
import io

import pytest
from helpers import cli, dataset, documents
from hypothesis import given, settings
from hypothesis import strategies as st

from streampack import DataError
from streampack.formats.csv_rows import escaped_rows

SPARKS_NAME = "part-00000-0f3a-c000"


def last_cell(record):
    return {"text": list(record.values())[-1]}


@pytest.mark.parametrize("separator", ",;\t|")
def test_columns_name_a_table_with_or_without_its_header(saved, tmp_path, separator):
    rows = '1_"a, b"\n2_text\n'.replace("_", separator)
    saved("in/a.csv", rows.encode()), saved("in/b.csv", f"ID{separator}Text\n{rows}".encode())
    assert cli("shard", tmp_path / "in", "-o", tmp_path / "out", "--workers", 1, "--columns", "id,text") == 0
    assert documents(tmp_path / "in", columns=["id", "text"]) == ["a, b", "text"] * 2
    assert sorted(documents(tmp_path / "out")) == ["a, b", "a, b", "text", "text"]


@pytest.mark.parametrize(
    ("data", "transform"),
    [
        (b"1,red\n2,green\n", None),
        (b"1,red\n2,green\n", last_cell),
        (b"ham,hello\nspam,win\nham,bye\n", last_cell),
        (b"ham,See you soon.\nspam,win\n", last_cell),
        (b"noun,word\nnoun,text\nverb,go\n", None),
        (b"word\ntext\ngo\n", None),
        (b"7,text,Hello there.\n8,image,A cat.\n", None),
    ],
)
def test_a_row_of_data_is_not_taken_for_the_header(saved, data, transform):
    with pytest.raises(DataError, match=r"no header.*`columns`"):
        documents(saved("a.csv", data), transform=transform, on_error="skip")


def test_a_doubtful_header_can_be_vouched_for(saved):
    assert documents(saved("a.csv", b"text,2020,2021\na,1,2\n"), columns="header") == ["a"]


def test_the_settings_that_keep_the_old_reading_keep_the_state(saved):
    path = saved("a.csv", b"id,text\n1,a\n")
    dataset(path, columns="header", escape='"').load_state_dict(dataset(path).state_dict())


@pytest.mark.parametrize("extension", ["csv", "tsv"])
@pytest.mark.parametrize("text", ['say "no", twice', '5"', '"', 'a",b', 'two "\nlines', 'c:\\ "d"\\'])
def test_escaped_quotes_are_refused_until_escape_is_set(saved, extension, text):
    cell = text.replace("\\", "\\\\").replace('"', '\\"')
    table = f'id_text\n1_"{cell}"\n2_\\\\host\\\n'.replace("_", "," if extension == "csv" else "\t")
    path = saved(f"{SPARKS_NAME}.{extension}", table.encode())
    with pytest.raises(DataError, match="`escape`"):
        documents(path, on_error="skip")
    assert documents(path, escape="\\") == [text, "\\\\host\\"]


def test_backslashes_in_an_ordinary_table_stay(saved):
    texts = ['print("a \\"b\\"")', "c:\\, d:\\", "\\\\"]
    csv.writer(file := io.StringIO()).writerows([[text] for text in ["text", *texts]])
    assert documents(saved("a.csv", file.getvalue().encode())) == texts
    assert documents(saved("a.tsv", b'text\tid\na \\"b\\"\t1\n'), escape='"') == ['a \\"b\\"']


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.lists(st.text('a",\\\n é', max_size=6), min_size=2, max_size=3), max_size=5),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONE]),
    st.booleans(),
)
def test_escaped_rows_are_those_that_python_wrote(rows, quoting, doublequote):
    csv.writer(file := io.StringIO(), escapechar="\\", quoting=quoting, doublequote=doublequote).writerows(rows)
    pieces = iter(io.BytesIO(file.getvalue().encode()))
    assert list(escaped_rows(pieces, ",", "\\", only_in_quotes=False)) == rows


def test_a_cut_table_with_escapes(saved):
    with pytest.raises(DataError, match=r"row 3.*not closed"):
        documents(saved("a.csv", b'text\na\n"b\\"\n'), escape="\\")
