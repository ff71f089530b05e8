"""Taking the secrets out of a URL, and out of any text."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill.urls import fault_of, redact, without_secrets


@pytest.mark.parametrize(
    ("url", "stored"),
    [
        ("https://me:pw@example.com/a.txt?sig=1#top", "https://example.com/a.txt"),
        ("https://token@example.com?sig=a@b", "https://example.com"),
        ("http://me:p@w%2F@[::1]:80/data@v2/a.txt", "http://[::1]:80/data@v2/a.txt"),
        ("https://me:a b'c@example.com:8443/my a.txt?sig=1", "https://example.com:8443/my a.txt"),
        ("sftp://me:pw@server/part-?.bin", "sftp://server/part-?.bin"),
        ("http://127.0.0.1:8000/me@example.com/a.txt", None),
        ("https://example.com:8443/package@1.0/a.txt", None),
        ("s3://bucket/me@example.com/day=0?/lang=en", None),
        ("s3://bucket/a.txt?versionId=3", None),
        ("hf://datasets/org/name@refs/pr/1/a.txt", None),
        ("hf:org/name@main:config:train", None),
        ("me:pw@home/what?a=1", None),
        ("file:///data/a:b@c", None),
    ],
)
def test_an_ordinary_url_loses_its_secrets_and_nothing_else(url, stored):
    assert fault_of(url) is None
    assert without_secrets(url) == (stored or url)
    for text in ("{}: HTTP 404. Check it", "--out={}", 'a = ["{}", "b"]', "({}), line 3"):
        assert redact(text.format(url)) == text.format(stored or url)


def test_a_message_keeps_what_follows_its_url():
    text = "https://example.com:80/a.jsonl, line 3: 'me@example.com' is bad. Is it #3?"
    assert redact(text) == text


@settings(max_examples=300)
@given(
    scheme=st.sampled_from(["https://", "HTTP://", "https:/", "s3://", "git+ssh://"]),
    password=st.lists(st.sampled_from([*"/#?@ '\":[%=&\\", "hush", "7"]), max_size=6).map("".join),
    host=st.sampled_from(["example.com", "127.0.0.1:80", "server"]),
    text=st.sampled_from(["{}", "{!r}", "A={0},B={0}", "see {}: it failed\nagain", "/cwd/{}:-1"]),
)
def test_no_part_of_a_password_or_a_query_is_left(scheme, password, host, text):
    url = f"{scheme}me:{password}hush@{host}/a.txt?key=hush&a=hush"
    assert "hush" not in redact(text.format(url))
    assert "hush" not in (fault_of(url) or without_secrets(url))


def test_nor_where_the_url_is_cut_short():
    url = repr("https://me:hush/hush#hush@example.com/a.txt?key=hush")
    assert not any("hu" in redact(url[:length]) for length in range(len(url)))


@pytest.mark.parametrize("piece", ["https://", "a:/", "://a:", "@a.a", "?a", " @", "[", ":1", "a."])
def test_a_long_text_is_no_trouble(piece):
    """A search that began anew at each piece would not end."""
    assert "hush" not in redact(f"https://a.bc:1/{piece * 30_000} https://me:hush@example.com")
    assert "hush" not in redact(f"https://{piece * 30_000} https://me:hush@example.com")


@pytest.mark.parametrize(
    "text",
    [
        "http://nas:8000/a.jsonl: its fields are me@localhost, n",
        "cannot reach http://minio:9000: write to me@example.com",
        "s3://bucket: no such file. Mail me@example.com for it",
    ],
)
def test_a_later_address_in_a_message_is_no_password(text):
    assert redact(text) == text


@pytest.mark.parametrize(
    "location",
    [
        "s3://bucket/y=202?-m=01/b.jsonl",
        "s3://bucket/crawl/page?id=4.jsonl",
        "s3://arn:aws:s3:us-east-1:123456789012:accesspoint/corpus/data/",
    ],
)
def test_ordinary_names_in_a_bucket_are_taken_as_they_are(location):
    assert fault_of(location) is None and without_secrets(location) == location
