"""Which inputs the first release's jobs and loader states may carry on with."""

import pytest

from shardmill.readers import InputFile, ReadOptions, reads_as_first_release


def unchanged(*names, size=5000, **options):
    files = [InputFile(f"/nowhere/{name}", size, "1") for name in names]
    return reads_as_first_release(files, ReadOptions(**options))


def test_ordinary_files_are_read_as_they_were():
    assert unchanged("a.parquet", "b.jsonl.zst", "c4.json.gz", "d.arrow", "e.txt", "f.py")
    assert unchanged("a.jsonl", size=130, text_field="body", on_error="skip")


@pytest.mark.parametrize("name", ["a.csv", "a.TSV.gz", "a.json", "a.warc.wet.gz"])
def test_one_file_in_doubt_is_enough(name):
    assert not unchanged("a.parquet", name)


def test_conversations_templates_and_what_may_be_a_pointer_are_in_doubt():
    assert not unchanged("a.jsonl", chat=True)
    assert not unchanged("a.jsonl", template="{title}")
    assert not unchanged("a.txt", size=130)
