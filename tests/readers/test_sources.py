"""Which files a source stands for."""

import gzip
import os
import subprocess

import pytest

from shardmill.errors import ShardmillError
from shardmill.readers import find_inputs
from tests.readers.reading import jsonl, read, write

ROWS = jsonl(["a", "b"])


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def found(*sources):
    return [os.path.relpath(file.path) for file in find_inputs(sources)]


@pytest.mark.parametrize(
    ("data", "others"),
    [
        (
            ["a.jsonl", "b/c.PARQUET", "d.csv.gz"],
            ["README.md", "LICENSE", "dataset_info.json", "a.jsonl.bak", "make.py", "_SUCCESS"],
        ),
        (["a.txt", "b.md"], [".DS_Store", ".git/config", "__MACOSX/a.txt", "README.md"]),
        (["a.md", "guide/README.md"], ["README.md"]),
        ([f"{n}.py" for n in range(10)], ["fixture.json", "tsconfig.json", "README.md"]),
        (["a.txt"], ["out/web_train_000001.bin", "out/manifest.json", "out/tokenizer.json"]),
        (
            ["authors-of-rome.md", "license_plates.txt", "notice_2020.txt", "readme_first.txt"],
            ["LICENSE-MIT", "NOTICE", "README.zh.md", "requirements.txt"],
        ),
        (["a.py", "secrets.py"], ["id_rsa", "prod.env", "secrets.yaml", "tls.pem", "env.local"]),
    ],
    ids=["dataset", "hidden", "pages", "repository", "our own output", "paperwork", "secrets"],
)
def test_a_folder_gives_its_data_and_names_the_rest(tmp_path, capsys, data, others):
    for name in data + others:
        write(tmp_path / name, "some words")
    assert found(".") == data
    assert ("passed over" in capsys.readouterr().err) == bool(others)


@pytest.mark.parametrize("name", ["c4.json.gz", "a.csv"])
@pytest.mark.parametrize("suffix", ["py", "md"])
def test_one_large_table_outweighs_many_small_files(tmp_path, name, suffix):
    write(tmp_path / name, ROWS * 100)
    for n in range(5):
        write(tmp_path / f"{n}.{suffix}", "some words")
    assert name in found(".")


def test_a_file_with_no_extension_is_looked_into(tmp_path):
    write(tmp_path / "part-00000", gzip.compress(ROWS.encode()))
    write(tmp_path / "image", b"\x89PNG\r\n")
    assert found(".") == ["part-00000"]


def test_sources_keep_their_order_and_repeats_are_read_once(tmp_path, capsys):
    for name in ("z.jsonl", "d/b.jsonl", "d/e/a.jsonl", "d/README.md", "x[1].txt"):
        write(tmp_path / name, ROWS)
    assert found("z.jsonl", "**/*.jsonl") == ["z.jsonl", "d/b.jsonl", "d/e/a.jsonl"]
    assert "1 repeat" in capsys.readouterr().err
    assert found("d/*") == ["d/b.jsonl", "d/e/a.jsonl"]
    assert found("d/*.md", "x[1].txt") == ["d/README.md", "x[1].txt"]
    assert found(f"file://{tmp_path}/z.jsonl") == ["z.jsonl"]


def test_links_are_followed_but_not_in_circles(tmp_path):
    write(tmp_path / "d/a.jsonl", ROWS)
    (tmp_path / "d/loop").symlink_to(tmp_path / "d")
    assert found("d") == ["d/a.jsonl"]
    (tmp_path / "d/b.jsonl").symlink_to("gone")
    with pytest.raises(ShardmillError, match=r"b\.jsonl is a link to a file that is gone"):
        found("d")


def test_a_file_is_read_once_however_many_links_lead_to_it(tmp_path, capsys):
    original = write(tmp_path / "d/a.jsonl", ROWS)
    write(tmp_path / "d/copy.jsonl", ROWS)
    (tmp_path / "d/hard.jsonl").hardlink_to(original)
    (tmp_path / "d/soft.jsonl").symlink_to(original)
    (tmp_path / "d/0123abc").symlink_to(original)
    (tmp_path / "e").symlink_to("d")
    assert found("d") == ["d/a.jsonl", "d/copy.jsonl"]
    assert "3 repeats" in capsys.readouterr().err
    assert found("e/soft.jsonl", "d", "e", "*/*.jsonl") == ["e/soft.jsonl", "d/copy.jsonl"]


@pytest.mark.parametrize("source", ["cache", "cache/*", "cache/**"])
@pytest.mark.parametrize("name", ["train.jsonl", "train.csv", "train.txt"])
def test_a_folder_of_the_hubs_cache(tmp_path, name, source):
    snapshot = tmp_path / "cache/snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    write(tmp_path / "cache/refs/main", snapshot.name)
    for n, link in enumerate([name, "README.md", ".gitattributes"]):
        (snapshot / link).symlink_to(write(tmp_path / f"cache/blobs/{n}f", ROWS))
    assert found(source) == [os.path.relpath(snapshot / name)]


def test_dolmas_attributes_are_not_documents(tmp_path):
    write(tmp_path / "v1/documents/0.jsonl", ROWS)
    write(tmp_path / "v1/attributes/lang/0.jsonl", '{"id": "a", "attributes": {}}')
    write(tmp_path / "attributes/0.jsonl", ROWS)
    assert found(".") == ["attributes/0.jsonl", "v1/documents/0.jsonl"]


@pytest.mark.parametrize("name", ["corpus.jsonl", "corpus.csv", "corpus.json"])
def test_a_corpus_beside_longer_scripts_is_in_doubt(tmp_path, name):
    write(tmp_path / "d" / name, ROWS)
    for script in ("clean.py", "fetch.py"):
        write(tmp_path / "d" / script, "print(1)\n" * 100)
    with pytest.raises(ShardmillError, match=f"for {name}, or .* for clean.py") as refusal:
        found("d")
    for_data, for_code = str(refusal.value).split("'")[1::2]
    assert (found(for_data), found(for_code)) == ([f"d/{name}"], ["d/clean.py", "d/fetch.py"])


@pytest.mark.parametrize("pages", ["pages.jsonl", "page.txt"])
@pytest.mark.parametrize("name", ["labels.csv", "z.jsonl"])
def test_a_table_of_labels_is_not_text(tmp_path, pages, name):
    write(tmp_path / pages, ROWS if pages.endswith("jsonl") else "words")
    labels = jsonl(["positive"], "sentiment") if name == "z.jsonl" else "id,sentiment\n1,positive\n"
    write(tmp_path / name, labels)
    with pytest.raises(ShardmillError, match=f"{name} is unlike the other files.*'sentiment'"):
        read(".")
    assert "positive" in read(".", text_field="sentiment,text").texts


def test_files_that_agree_on_their_only_string_field(tmp_path):
    write(tmp_path / "books.csv", "id,review\n1,a\n")
    write(tmp_path / "films.jsonl", jsonl(["b"], "review"))
    assert read(".").texts == ["a", "b"]


@pytest.mark.parametrize("names", ["x.jsonl x.jsonl.gz", "x.csv x.parquet", "x.txt x.txt.gz"])
def test_one_name_in_two_forms_is_in_doubt(tmp_path, names):
    for name in names.split():
        write(tmp_path / name, "some words")
    with pytest.raises(ShardmillError, match=" and ".join(names.split())):
        read(".")
    assert found(*names.split()) == names.split()


def test_several_revisions_in_the_hubs_cache_are_in_doubt(tmp_path):
    for commit in "ab":
        write(tmp_path / "snapshots" / (commit * 40) / "a.jsonl", ROWS)
    with pytest.raises(ShardmillError, match="several revisions"):
        found(".")


KEY = "-----BEGIN OPENSSH PRIVATE KEY-----\nabc\n-----END OPENSSH PRIVATE KEY-----\n"


def test_keys_stay_out_unless_they_are_named(tmp_path):
    for name in ("deploy", "deploy.txt"):
        write(tmp_path / name, KEY)
    write(tmp_path / "keys.txt", "About keys, such as\n" + KEY)
    assert found(".") == found("*") == found("*.txt") == ["keys.txt"]
    assert found("deploy") == ["deploy"]


@pytest.mark.parametrize("source", [".", "src", "**/*", "**/*.py"])
def test_what_git_ignores_stays_out(tmp_path, source):
    write(tmp_path / ".gitignore", "local*\n/top.py\nbuild/\n!build/a.py\n*.yml\n!keep.yml\n")
    write(tmp_path / "src/.gitignore", "!local_ok.py\r\ndeep/**/x.py\r\n")
    names = "a.py local.py local_ok.py top.py build/a.py a.yml keep.yml deep/e/x.py mine.py"
    for folder in ("", "src/"):
        for name in names.split():
            write(tmp_path / (folder + name), "some words")
    subprocess.run(["git", "init", "-q"], check=True)
    write(tmp_path / ".git/info/exclude", "mine.py\n")
    pattern = {"**/*": ".", "**/*.py": "*.py"}.get(source, source)
    listing = ["git", "-c", "core.excludesFile=", "ls-files", "-o", "--exclude-standard", pattern]
    by_git = subprocess.check_output(listing, text=True).split()
    assert found(source) == [name for name in by_git if ".gitignore" not in name]
    assert found("local.py") == ["local.py"]


@pytest.mark.parametrize("rule", ["data/", "data/*", "*.jsonl"])
def test_a_corpus_that_its_project_ignores_is_read_when_its_folder_is_named(tmp_path, rule):
    os.mkdir(".git")
    write(tmp_path / ".gitignore", rule)
    write(tmp_path / "data/a.jsonl", ROWS)
    write(tmp_path / "data/README.md", "About")
    assert found("data") == found("data/*.jsonl") == ["data/a.jsonl"]


@pytest.mark.parametrize(("folder", "copies"), [(".", 1), ("data", 500)])
def test_an_ignored_corpus_beside_a_tracked_script_is_in_doubt(tmp_path, folder, copies):
    write(tmp_path / (".git/HEAD" if folder == "." else "data/.git/HEAD"), "")
    write(tmp_path / folder / ".gitignore", "*.jsonl")
    write(tmp_path / "data/a.jsonl", ROWS * copies)
    write(tmp_path / "data/fetch.py", "pass")
    with pytest.raises(ShardmillError, match=r"git ignores.*for a\.jsonl"):
        found("data")


POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0f' * 32}\nsize 52000000\n"


@pytest.mark.parametrize("suffix", ["", ".txt", ".csv", ".json", ".jsonl.zst", ".parquet", ".xyz"])
@pytest.mark.parametrize("beside", ["a.jsonl", "a.txt", "download.py"])
def test_an_lfs_pointer_is_refused(tmp_path, suffix, beside):
    write(tmp_path / beside, ROWS * 50 if beside == "a.jsonl" else "some words " * 50)
    path = write(tmp_path / f"train{suffix}", POINTER)
    for source, options in ((".", {}), (path, {"plain_text": True, "encoding": "cp1252"})):
        with pytest.raises(ShardmillError, match=f"train{suffix}.*`git lfs pull`"):
            read(source, **options)


def test_pointers_to_pictures_and_pages_about_pointers_are_no_obstacle(tmp_path):
    write(tmp_path / "logo.png", POINTER)
    write(tmp_path / "a.md", POINTER + "is what a pointer looks like.")
    assert len(read(".").texts) == 1


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("nothing.txt", "no such file"),
        ("", "no such file"),
        ("someone/web", "write hf:someone/web"),
        ("*.parquet", "no file matches"),
        ("empty", "has no files to read"),
        ("about", "It has only README.md"),
        ("pipe", "cannot be read twice"),
        ("shards", "use `shardmill retokenize`"),
    ],
)
def test_mistakes(tmp_path, source, problem):
    os.mkdir("empty")
    os.mkfifo("pipe")
    write(tmp_path / "about/README.md", "About")
    write(tmp_path / "shards/web_val_000000.bin", "")
    with pytest.raises(ShardmillError, match=problem):
        found(source)
