import gzip
import hashlib
import json
import re
import subprocess

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmill
from tests.commands import ROOT, finish, manifest, refused, run, start, stream, write_jsonl
from tests.hub import hub_server
from tests.references import expected, prose
from tests.servers import http_server


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_parquet(path, documents, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"text": documents}), path, **options)
    return path


def test_the_same_command_finds_its_folder_and_another_gets_its_own(tmp_path, fitted):
    write_jsonl(tmp_path / "web.jsonl", prose(20))
    run("prep", "web.jsonl", "--tokenizer", fitted)
    assert "nothing to do" in run("prep", "./web.jsonl", "--tokenizer", fitted).out
    run("prep", "web.jsonl", "--tokenizer", fitted, "--shard-size", "1k")
    names = [folder.name for folder in (tmp_path / "shards").iterdir()]
    assert len(names) == 2
    assert all(re.fullmatch("web-fitted-[0-9a-f]{6}", name) for name in names)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "repo", "path", "folder"),
    [
        ("fineweb", "HuggingFaceFW/fineweb", "sample/10BT/00{}.parquet", "fineweb10B"),
        ("fineweb-edu", "HuggingFaceFW/fineweb-edu", "sample/10BT/00{}.parquet", "edu_fineweb10B"),
        ("tinystories", "roneneldan/TinyStories", "data/train-{}.parquet", "tinystories"),
    ],
)
def test_recipes_download_from_the_hub(tmp_path, recipe, repo, path, folder):
    documents = prose(900)
    for number in range(3):
        part = documents[300 * number : 300 * (number + 1)]
        write_parquet(tmp_path / "hub" / path.format(number), part, row_group_size=50)
    write_parquet(tmp_path / "hub/sample/100BT/000.parquet", ["not this one"])
    flags = ["--val-fraction", 0] if recipe == "tinystories" else ["--shard-size", "10k"]
    shardmill.load_tokenizer("gpt2")
    with hub_server(repo, tmp_path / "hub") as server:
        ended = finish(start("prep", recipe, *flags, "--workers", 2, env=server.env))
    assert ended.status == 0, ended.err
    (out,) = (tmp_path / "shards").glob(f"{folder}-gpt2*")
    assert stream(out) == expected("gpt2", documents)
    assert len(stream(out, "val")) == (0 if recipe == "tinystories" else 10_000)
    hashes = {
        hashlib.sha256(file.read_bytes()).hexdigest() for file in tmp_path.glob("hub/**/*.parquet")
    }
    assert {entry["version"] for entry in manifest(out)["inputs"]} <= hashes


@pytest.mark.slow
def test_fineweb_has_its_plain_name_and_says_what_to_set_when_too_small(tmp_path):
    write_parquet(tmp_path / "hub/sample/10BT/000.parquet", prose(50))
    with hub_server("HuggingFaceFW/fineweb", tmp_path / "hub") as server:
        ended = finish(start("prep", "fineweb", "--tokenizer", "llama", env=server.env))
    assert ended.status == 1
    assert "Set --shard-size 100" in ended.err
    assert "shards/fineweb10B-llama3 " in ended.err
    assert not (tmp_path / "shards/fineweb10B-llama3").exists()


@pytest.mark.slow
def test_stdlib_is_this_pythons_source(tmp_path, fitted):
    run("prep", "stdlib", "--tokenizer", fitted, "--max-tokens", "300k", "--out", "out")
    data = shardmill.open("out")
    with open(data.origin(3).rpartition(", ")[0], newline="", encoding="utf-8") as file:
        assert data.text(3) == file.read()


@pytest.mark.parametrize("limit", [400, 30_000, 150_000, 10**7])
@pytest.mark.parametrize("form", ["jsonl", "jsonl.gz"])
def test_max_tokens_keeps_the_documents_that_fit(tmp_path, fitted, limit, form):
    documents = prose(4500)
    source = write_jsonl(tmp_path / f"text.{form}", documents)
    if form.endswith("gz"):
        source.write_bytes(gzip.compress(source.read_bytes(), 1))
    flags = ["--max-tokens", limit, "--val-fraction", 0, "--workers", 3]
    run("prep", source, "--out", "out", "--tokenizer", fitted, *flags)
    tokens, counts = stream(tmp_path / "out"), manifest(tmp_path / "out")["counts"]
    assert tokens == expected(fitted, documents[: counts["documents"]])
    one_more = expected(fitted, documents[: counts["documents"] + 1])
    assert len(tokens) <= limit and (len(one_more) > limit or one_more == tokens)
    assert counts["rows"] == counts["documents"] + sum(counts["skipped"].values())


def test_max_tokens_is_not_stopped_by_a_bad_file_past_its_end(tmp_path, fitted):
    write_jsonl(tmp_path / "in/a.jsonl", prose(100, words=20))
    (tmp_path / "in/b.jsonl").write_text('{"text": "a"}\n' * 9 + "{broken}\n" * 10_000)
    limit = len(expected(fitted, prose(100, words=20))) - 1
    run("prep", "in", "--tokenizer", fitted, "--max-tokens", limit, "--workers", 2)
    message = refused("prep", "in", "--tokenizer", fitted, "--max-tokens", "1M", "--workers", 2)
    assert "b.jsonl, line 10:" in message


@pytest.mark.slow
def test_max_tokens_fetches_little_more_than_it_needs(tmp_path, fitted):
    file = write_parquet(
        tmp_path / "www/big.parquet", prose(20_000), row_group_size=200, compression="none"
    )
    with http_server(tmp_path / "www") as server:
        flags = ["--tokenizer", fitted, "--max-tokens", "50k", "--workers", 2]
        run("prep", f"{server.url}/big.parquet", *flags)
    assert server.bytes_sent < file.stat().st_size / 5


@pytest.mark.slow
def test_a_server_that_drops_connections_changes_nothing(tmp_path, fitted):
    write_jsonl(tmp_path / "www/text.jsonl", prose(1500))
    with http_server(tmp_path / "www", drop_every=30_000) as server:
        url = f"{server.url}/text.jsonl?signature=secret"
        run("prep", url, "--out", "out", "--tokenizer", fitted, "--val-fraction", 0)
    assert server.drops > 3
    assert stream(tmp_path / "out") == expected(fitted, prose(1500))
    assert "secret" not in (tmp_path / "out/manifest.json").read_text()


def test_chat_stores_a_mask_on_the_replies(tmp_path, fitted):
    def row(question, answer, role="user"):
        turns = [{"role": role, "content": question}, {"role": "assistant", "content": answer}]
        return json.dumps({"messages": turns}) + "\n"

    rows = [row(f"question {n}", f"answer {n}") for n in range(40)] + [row("a", "b", "system")]
    (tmp_path / "chat.jsonl").write_text("".join(rows))
    (tmp_path / "own.jinja").write_text(
        "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no system') }}"
        "{% endif %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    )
    flags = ["--chat", "--chat-template", "own.jinja", "--tokenizer", fitted, "--out", "out"]
    flags += ["--shard-size", 100, "--val-fraction", 0]
    assert "trains no stop token" in refused("prep", "chat.jsonl", *flags)
    flags += ["--allow-lossy"]
    assert "chat.jsonl, line 41" in refused("prep", "chat.jsonl", *flags)
    assert "skipped 1 of 41 rows" in run("prep", "chat.jsonl", *flags, "--on-error", "skip").out
    data = shardmill.open("out")
    tokens, mask = (whole.read(0, data.num_tokens) for whole in (data.tokens, data.mask))
    trained = data.tokenizer.decode(tokens[mask == 1])
    assert trained.split() == " ".join(f"answer {n}" for n in range(40)).split()
    assert "no system" in data.tokenizer.chat_template
    assert "loss mask" in refused("retokenize", "out", "new", "gpt2")


@pytest.mark.slow
def test_a_200_mb_document_and_ten_million_spaces_go_through(tmp_path):
    line = "The miller grinds the grain, and the river turns the wheel of it.\n"
    copies = 200_000_000 // len(line) + 1
    (tmp_path / "book.txt").write_text(line * copies)
    (tmp_path / "spaces.txt").write_text("a" + " " * 10_000_000 + "b")
    run("prep", "book.txt", "spaces.txt", "--out", "out", "--val-fraction", 0)
    book, spaces = shardmill.open("out")
    assert (book[1:].reshape(copies, -1) == expected("gpt2", [line])[1:]).all()
    assert spaces.tolist() == [50256, 64, *[220] * 9_999_999, 275]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nothing.jsonl", "nothing.jsonl: no such file"),
        ("文章", "文章: no such file"),
        ("text.jsonl --on-error ignore", "--on-error: 'ignore' is not one of fail, skip"),
        ("text.jsonl --encoding klingon", "--encoding: 'klingon' is not"),
        ("empty.jsonl", "no documents in .*empty.jsonl.*2 empty"),
        ("text.jsonl --max-tokens 2", "first document alone"),
        ("text.jsonl --val-tokens 1M", "Set a smaller --val-tokens"),
        ("text.jsonl --val-fraction 0.9999", "Set --val-fraction 0"),
        ("text.jsonl --val-fraction 1", "not a number of 0 or more and below 1"),
        ("text.jsonl --val-fraction 0.1 --val-tokens 5", "not allowed with"),
        ("text.jsonl --shard-size 2B", "under 2 GiB"),
        ("text.jsonl --workers 0", "not a count above zero"),
        ("text.jsonl --input x", "--input goes with one recipe"),
        ("text.jsonl --text-field body", "no field.*text"),
        ("text.jsonl --out empty.jsonl", "is a file"),
        (". --out .", "is also a source"),
        ("fineweb --input text.jsonl --max-tokens 1M", "val is the first shard"),
    ],
)
def test_a_mistake_gets_one_line(tmp_path, fitted, arguments, message):
    write_jsonl(tmp_path / "text.jsonl", prose(5))
    write_jsonl(tmp_path / "empty.jsonl", ["", ""])
    assert re.search(message, refused("prep", *arguments.split(), "--tokenizer", fitted))


@pytest.mark.slow
def test_no_process_imports_torch_or_transformers(tmp_path, fitted):
    write_parquet(tmp_path / "text.parquet", prose(20))
    shardmill.load_tokenizer("gpt2")
    for command in ("prep text.parquet --out a", f"retokenize a b {fitted}", "shardmill info b"):
        ended = finish(start(*command.split(), env={"PYTHONPROFILEIMPORTTIME": "1"}))
        imported = set(re.findall(r"\| +(\w+)$", ended.err, re.MULTILINE))
        assert ended.status == 0 and "numpy" in imported
        assert not imported & {"torch", "transformers", "pandas", "datasets", "ray"}


def test_make_fineweb_passes_its_variables_on():
    variables = ["MODEL=llama", "TYPE=edu", "VERSION=100B", "INPUT=my files", "ARGS=--workers 3"]
    lines = subprocess.check_output(
        ["make", "-n", "--no-print-directory", "fineweb", *variables], cwd=ROOT, text=True
    )
    assert " ".join(lines.replace("\\\n", "").split()).endswith(
        "/shardmill prep fineweb-edu "
        "--tokenizer 'llama' --version '100B' --input 'my files' --workers 3"
    )
