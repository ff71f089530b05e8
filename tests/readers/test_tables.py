"""A table gives the documents that were written into it, or a refusal, and never others."""

import csv
import gzip
import io
import random
import re

import pytest

from shardmill import prepare, stream
from shardmill.errors import SettingError, ShardmillError
from shardmill.readers import ReadOptions
from tests.commands import run
from tests.readers.reading import read, write

CELLS = [
    *("text", "Text", "content", "id", "story", "image", "null", "007", "1,000", "", " ", "\n"),
    *("short", "two words", "A sentence.", "Yes, and no", "So,", " padded ", "# note", "Date: now"),
    *('"', '""', '"Yes."', '"Stop, he said', 'and left."', 'He said "hi" twice', "it's", "a\\"),
    *("a;b", "a|b", "a\tb", "a,b", "id,text", "id;text", "id\ttext", "sep=;", "日本語"),
    *("one\ntwo", "one\r\ntwo", "A\n\nContent\nB", "x\n1,text\ny", "x\n2\ty", "end\n"),
]
DIALECTS = [
    {},
    {"dialect": "unix"},
    {"dialect": "excel-tab"},
    {"lineterminator": "\n"},
    {"lineterminator": "\r\r\n"},  # from a file opened on Windows without newline=""
    {"delimiter": ";"},
    {"delimiter": "|"},
    {"delimiter": "\t", "lineterminator": "\n"},
    {"delimiter": "\t", "quoting": csv.QUOTE_ALL},
    {"quoting": csv.QUOTE_NONNUMERIC},
]


def random_columns(rng, cells=CELLS):
    """The text's name, and the columns. Beside another column of strings it must be named."""
    name, count = rng.choice(["text", "content", "story", "body"]), rng.randint(1, 8)
    columns = [(name, rng.choices(cells, k=count))]
    columns += [("id", list(range(count)))] * rng.randint(0, 1)
    columns += [("type", rng.choices(cells, k=count))] * rng.randint(0, 1)
    rng.shuffle(columns)
    return name, dict(columns)


def by_csv(rng):
    (name, columns), dialect, out = random_columns(rng), rng.choice(DIALECTS), io.StringIO()
    writer = csv.writer(out, **dialect)
    for row in [list(columns), *zip(*columns.values(), strict=True)]:
        writer.writerows([row, *[[]] * (rng.random() < 0.2)])
    return name, columns, out.getvalue(), writer.dialect.delimiter, "csv"


def by_pandas(rng):
    import pandas as pd

    (name, columns), delimiter = random_columns(rng), rng.choice(",,;\t")
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    data = pd.DataFrame(columns).to_csv(sep=delimiter, index=rng.random() < 0.5, quoting=quoting)
    return name, columns, data, delimiter, "csv"


def by_joining_with_tabs(rng):
    # Doubled quotes are taken for the mark of a writer that quotes.
    cells = [cell for cell in CELLS if not re.search('[\t\n]|""', cell) and cell.strip()]
    name, columns = random_columns(rng, cells)
    rows = [list(columns), *zip(*columns.values(), strict=True)]
    return name, columns, "".join("\t".join(map(str, row)) + "\n" for row in rows), "\t", "none"


@pytest.mark.slow
@pytest.mark.parametrize("writer", [by_csv, by_pandas, by_joining_with_tabs])
def test_what_a_writer_wrote_comes_back_or_is_refused(tmp_path, writer):
    rng, tables, refused = random.Random(0), 400, 0
    for _ in range(tables):
        name, columns, data, delimiter, quoting = writer(rng)
        path = write(tmp_path / ("a.tsv" if delimiter == "\t" else "a.csv"), data)
        is_named = "type" in columns and name not in ("text", "content")
        field = name if is_named or rng.random() < 0.3 else None
        try:
            result = read(path, text_field=field)
        except ShardmillError:
            refused += 1
            if len(columns) == 1:  # whose delimiter nothing shows
                continue
            result = read(path, text_field=name, header=1, quoting=quoting)
        # In a table of one column, a line of spaces is an empty row.
        has_text = str.strip if len(columns) == 1 else None
        assert list(filter(has_text, result.texts)) == list(filter(has_text, columns[name])), data
        assert len(result.texts) + result.skipped.total() == len(columns[name]), data
    assert refused < tables / 6


@pytest.mark.parametrize(
    ("data", "texts", "titles"),
    [
        ("story\nfirst\nsecond\nthird\n\nContent\nfifth\n", "first second third Content fifth", 0),
        (",story\n0,a\n1,b\n", "a b", 0),
        ("text\ntext\n\ncontent\n", "text content", 0),
        ("My corpus\n\ntext\na\n", "a", 1),
        ("My corpus\n\nstory\na\n", "a", 1),
        ("My corpus, first draft\ntext\na\n", "a", 1),
        ('"Draft, of today\nid,text\n1,a\n', None, 0),
        ("Export\nid,story\n1,a\n2,b\n", "a b", 1),
        ("Export\nid;text\n1;a\n", "a", 1),
        ("My corpus,,\nMade today,,\n,,\nid,n,story\n1,2,a\n", "a", 3),
        ("Source,web\nRows,2\n\nid,text\n1,a\n2,b\n", "a b", 2),
        ("Rows,1\n\nid,text\n1,a\n", "a", 1),
        ("# Made today\n# Source: web\nstory\na\n", "a", 2),
        ("story\na\n   \nb\n", "a b", 0),
        ("Text\n\nid,story\n1,a\n2,b\n", "a b", 1),
        ("Source,web\n,text\n0,a\n1,b\n", "a b", 1),
        ("story,\na,\nb,\n", "a b", 0),
        ("sep=|\nid|story\n1|a\n", "a", 0),
    ],
    ids=range(18),
)
def test_the_header_is_the_first_row_that_can_be_one(tmp_path, data, texts, titles):
    path = write(tmp_path / "a.csv", data)
    if texts is None:
        line = data.splitlines().index("id,text") + 1
        assert read(path, header=line).texts == ["a"]
        return
    result = read(path)
    assert (result.texts, result.skipped["above the header"]) == (texts.split(), titles)


def test_a_cell_that_says_text_is_no_header(tmp_path):
    path = write(tmp_path / "a.csv", "id,type,body\r\r\n1,text,Hello\r\r\n2,image,Bye\r\r\n")
    assert read(path, text_field="body").texts == ["Hello", "Bye"]
    with pytest.raises(ShardmillError, match=r"--text-field.*id, type, body"):
        read(path)


@pytest.mark.parametrize(
    ("data", "readings"),
    [
        ("story\ntext\na\n", {1: ["text", "a"], 2: ["a"]}),
        ("Hello\nHow are you?\n", {1: ["How are you?"], "none": ["Hello", "How are you?"]}),
        ("id,story\n\nkey,text\nb,c\n", {3: ["c"]}),
        ("1,Once upon a time.\n2,The end.\n", {"none": ["Once upon a time.", "The end."]}),
        (
            "Yes, and no.\nSo, then.\nThe end.\n",
            {"none": ["Yes, and no.", "So, then.", "The end."]},
        ),
        ("Review text\na\n\nContent\nb\n", {1: ["a", "Content", "b"], 4: ["b"]}),
        ("A short story\nthe\n", {1: ["the"], "none": ["A short story", "the"]}),
        ("story\nid;text\na;b\n", {1: ["id;text", "a;b"], 2: ["b"]}),
        ("0\nOnce.\n", {1: ["Once."], "none": ["0", "Once."]}),
    ],
    ids=range(9),
)
def test_a_header_in_doubt_is_settled_by_its_flag(tmp_path, data, readings):
    path = write(tmp_path / "a.csv", data)
    with pytest.raises(ShardmillError) as refusal:
        read(path)
    for header, texts in readings.items():
        assert f"--header {header}" in str(refusal.value)
        assert read(path, header=header).texts == texts


@pytest.mark.parametrize("before", [0, 20_000], ids=["at the top", "far down"])
@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (['He said "hi"', '"Stop, he said', "a row", 'and left."', '"Yes."'], "as typed"),
        (['"Yes."', '5" disk'], "as typed"),
        (['"He said ""hi"""', '"Yes."'], ['He said "hi"', "Yes."]),
        (['"one\ntwo"'], ["one\ntwo"]),
        (['"Yes."'], None),
        (['"Stop, he said', "a row", 'and left."'], None),
    ],
    ids=range(6),
)
def test_the_quoting_of_tsv(tmp_path, before, cells, expected):
    data = "id\ttext\n" + "".join(f"1\t{cell}\n" for cell in ["a"] * before + cells)
    path = write(tmp_path / "a.tsv", data)
    if expected is not None:
        assert read(path).texts[before:] == (cells if expected == "as typed" else expected)
        return
    with pytest.raises(
        ShardmillError, match=f"line {before + 2}: .*--quoting csv or --quoting none"
    ):
        read(path, on_error="skip")
    if not before:
        assert read(path, quoting="none").texts == cells
        quoted = csv.DictReader(io.StringIO(data), delimiter="\t")
        assert read(path, quoting="csv").texts == [row["text"] for row in quoted]


def test_a_csv_that_was_joined_by_hand_does_not_swallow_rows(tmp_path):
    cells = ['He said "hi"', '"Stop', "a row", 'and left."']
    path = write(tmp_path / "a.csv", "id,text\n" + "".join(f"1,{cell}\n" for cell in cells))
    with pytest.raises(ShardmillError, match="--quoting none"):
        read(path)
    assert read(path, quoting="none").texts == cells


def test_damage_that_the_look_ahead_meets_costs_no_earlier_row(tmp_path):
    data = gzip.compress(("id,text\n" + '1,"a, b"\n' * 50_000).encode())
    result = read(write(tmp_path / "a.csv.gz", data[:-4]), on_error="skip")
    assert len(result.texts) > 20_000 and result.skipped == {"damaged file": 1}


def test_the_flags_are_checked_and_stored_only_if_set(tmp_path):
    assert not {"header", "quoting"} & set(ReadOptions().to_dict())
    assert ReadOptions(header="2").to_dict()["header"] == 2
    for wrong in ({"header": 0}, {"header": True}, {"header": "first"}, {"quoting": "all"}):
        with pytest.raises(SettingError, match=f"{min(wrong)}: "):
            ReadOptions(**wrong)
    with pytest.raises(ShardmillError, match="--header 9 names a line that holds no row"):
        read(write(tmp_path / "a.csv", "text\na\n"), header=9)


@pytest.mark.slow
def test_the_flags_reach_prepare_and_fit_tokenizer(tmp_path):
    path, tokenizer = write(tmp_path / "a.tsv", '1\t"Yes."\n'), str(tmp_path / "tok.json")
    flags = ["--header", "none", "--quoting", "none", "--vocab-size", "257", "--out", tokenizer]
    run("shardmill", "fit-tokenizer", path, *flags)
    settings = {"val_fraction": 0, "workers": 1, "header": "none"}
    with pytest.raises(ShardmillError, match='quoting="csv" or quoting="none"'):
        prepare(path, tmp_path / "refused", tokenizer, **settings)
    assert prepare(path, tmp_path / "out", tokenizer, quoting="csv", **settings).text(0) == "Yes."


def test_a_python_caller_reads_keywords(tmp_path):
    path = write(tmp_path / "a.tsv", '1\t"Yes."\n')
    with pytest.raises(ShardmillError, match=r'header="none", or .* header=1'):
        list(stream.read(path))
    with pytest.raises(ShardmillError, match='quoting="csv" or quoting="none"'):
        list(stream.read(path, header="none"))
    rows = stream.read(path, header="none", quoting="none")
    assert list(rows) == [{"column1": "1", "column2": '"Yes."'}]
