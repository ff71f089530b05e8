"""No command prints or writes a URL's password or signed query."""

import base64
import contextlib
import json
import logging
import os
import shutil
import tempfile
import traceback
from pathlib import Path
from unittest import mock

import pytest

import shardmill
from shardmill.cli import dispatch
from shardmill.cli.parser import Parser
from shardmill.errors import ShardmillError
from tests.commands import attempt, refused, run, write_jsonl
from tests.marks import soak
from tests.references import prose
from tests.servers import FileHandler, Server, serving

pytestmark = pytest.mark.usefixtures("inline_workers")

# Each part of a secret has this word, so that half a password is found too.
WORD = "hush"
PASSWORD, QUERY = f"{WORD}1 {WORD}'2@{WORD}3", f"?Expires=9&Signature={WORD}4"
TINY = "--layers 1 --width 16 --heads 1 --seq-len 16 --batch-size 2 --steps 1 --val-tokens 32"

# A line that works, for each command. {name} is a file or folder of the site.
STUDY = f"--out out --seeds 1 --keep-val-copies {TINY}"
LINES = {
    "prep": "{text.jsonl} --out out --tokenizer {fitted.json}",
    "retokenize": "{shards} out {fitted.json}",
    "score": "{shards} language",
    "curate": "{shards} --out out",
    "convert": "{shards} out --to raw",
    "fit-tokenizer": "{text.jsonl} --vocab-size 260 --out out.json",
    "fit-classifier": "--good {good.jsonl} --bad {text.jsonl} --out out.model --json",
    "info": "{shards} --json",
    "show": "{shards}",
    "report": "{shards} --out out.html --json",
    "search": "{shards} mill --json",
    "verify": "{shards}",
    "train": f"--shards {{shards}} --out out {TINY}",
    "generate": "{run} --max-tokens 1",
    "evaluate": "{run} --shards {shards} --limit 1 --json",
    "export": "{run} out",
    "trace": "{run} --step 1 --json",
    "compare": "{run}",
    "ablate": f"{{shards}} --val-set {{good.jsonl}} {STUDY}",
    "tune-mix": f"{{shards}} {{others}} --val-set {{good.jsonl}} --trials 4 {STUDY}",
}
# The arguments that need another line to be read at all.
OTHER_LINES = {
    (
        "prep",
        "--input",
    ): "tinyshakespeare --input {text.txt} --tokenizer {fitted.json} --val-tokens 99",
    ("prep", "--chat-template"): LINES["prep"] + " --chat",
    ("curate", "--decontaminate"): LINES["curate"] + " --decontaminate {test.jsonl}",
    ("train", "--text"): f"--text {{text.jsonl}} --tokenizer {{fitted.json}} {TINY}",
}
# These are the user's own text, which stays exact, and a cluster's address. All others are tried.
NO_PATHS = {"TEXT", "--prompt", "--stop", "--sample-prompt", "--template", "--separator", "--ray"}
# These take a URL. The rest refuse it.
READ_FROM_THE_WEB = {
    "prep": {"SOURCE", "--input"},
    "retokenize": {"SRC"},
    "curate": {"SRC", "--decontaminate"},
    "convert": {"SRC"},
    "fit-tokenizer": {"SOURCE"},
    "fit-classifier": {"--good", "--bad"},
    "train": {"--shards", "--text", "--val-set"},
    "ablate": {"NAME=DATA", "--val-set"},
    "tune-mix": {"DATA", "--val-set"},
    "evaluate": {"--shards", "--val-set", "--task"},
    "report": {"DATA"},
    **{command: {"PATH"} for command in ("info", "show", "search", "verify")},
}


class Guarded(FileHandler):
    def route(self, path, query):
        login = "Basic " + base64.b64encode(f"me:{PASSWORD}".encode()).decode()
        if self.headers.get("Authorization") == login and query.get("Signature") == [f"{WORD}4"]:
            super().route(path, query)
        else:
            self.reply(403)


@pytest.fixture(scope="module")
def files(tmp_path_factory, fitted):
    folder = tmp_path_factory.mktemp("site")
    shutil.copy(fitted, folder / "fitted.json")
    texts = [f"{text} See https://a:b@example.com/?page={n}." for n, text in enumerate(prose(30))]
    write_jsonl(folder / "text.jsonl", texts)
    write_jsonl(folder / "test.jsonl", texts[:1])
    write_jsonl(folder / "good.jsonl", texts[:5])
    (folder / "text.txt").write_text("\n\n".join(texts))
    with contextlib.chdir(folder):
        run("prep", "text.jsonl", "--out", "shards", "--tokenizer", fitted, "--val-fraction", 0.2)
        run("prep", "text.txt", "--out", "others", "--tokenizer", fitted, "--separator", "\n\n")
        run("train", "--shards", "shards", "--out", "run", *TINY.split())
    return folder


@pytest.fixture
def site(files, tmp_path, monkeypatch):
    """A server of `files` that wants the secrets. All that a command writes is below `tmp_path`."""
    for name in ("cwd", "cache", "tmp"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    monkeypatch.setenv("SHARDMILL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setattr(tempfile, "tempdir", None)
    with serving(Server(files), Guarded) as server:
        yield server


def url_of(site, name, password=PASSWORD):
    return f"{site.url.replace('//', f'//me:{password}@')}/{name}{QUERY}"


def leaks_below(folder):
    def leaks(path):
        is_in_file = path.is_file() and WORD.encode() in path.read_bytes()
        return is_in_file or WORD in str(path.relative_to(folder))

    return list(filter(leaks, folder.rglob("*")))


def arguments_of(command):
    """The arguments of a command's real parser that take a value."""
    with mock.patch.object(Parser, "print_help", autospec=True) as print_help:
        attempt("shardmill", command, "--help")
    return [action for action in print_help.call_args.args[0]._actions if action.nargs != 0]


def test_every_command_has_a_line():
    assert LINES.keys() == dispatch.COMMANDS.keys()


@pytest.mark.usefixtures("inline_studies")
def test_a_study_keeps_no_secret_of_its_arms_or_sets(site, tmp_path):
    arm, val_set = f"a={url_of(site, 'shards')}", f"b={url_of(site, 'good.jsonl')}"
    ended = run("shardmill", "ablate", arm, "--val-set", val_set, *STUDY.split())
    wrong = refused("shardmill", "ablate", f"{arm},{WORD}", "--val-set", val_set, *STUDY.split())
    assert WORD not in ended.out + ended.err + wrong and not leaks_below(tmp_path)


@pytest.mark.usefixtures("inline_studies")
@pytest.mark.parametrize("command", [soak(c) if STUDY in line else c for c, line in LINES.items()])
def test_no_argument_gives_a_secret_away(command, site, tmp_path, monkeypatch):
    monkeypatch.setattr("shardmill.runs.plots._png", lambda figure: b"")  # to save time
    actions, accepted = arguments_of(command), set()
    positionals = [action for action in actions if not action.option_strings]
    for action in actions:
        name = action.option_strings[0] if action.option_strings else action.metavar
        if name in NO_PATHS:
            continue
        words = OTHER_LINES.get((command, name), LINES[command]).split()
        if action.option_strings and name not in words:
            words += [name, "text.jsonl"]
        at = words.index(name) + 1 if action.option_strings else positionals.index(action)
        file = words[at].strip("{}")
        words = [site.folder / word[1:-1] if word[0] == "{" else word for word in words]

        served = url_of(site, file)
        for url in (
            served,
            url_of(site, file, f"{WORD}-wrong"),
            url_of(site, file, f"{WORD}/5#{WORD}?6"),
            served + ":-1",
            served.replace("://", ":/"),
        ):
            ended = attempt("shardmill", command, *words[:at], url, *words[at + 1 :])
            assert WORD not in ended.out + ended.err, (name, url)
            assert not leaks_below(tmp_path), (name, url)
            for made in Path().iterdir():
                shutil.rmtree(made) if made.is_dir() else made.unlink()
            if url == served and ended.status == 0 and site.requests:
                accepted.add(name)
            site.requests.clear()
            if url == served and ended.status == 2 and "URL" not in ended.err:
                break  # it takes no path
    assert accepted == READ_FROM_THE_WEB.get(command, set())


@pytest.mark.parametrize(
    "line",
    [
        "{url}",
        "prep a.txt --unknown={url}",
        "info --json={url}",
        "train --config {toml}",
        "prep {text} --tokenizer {fitted} --out name={url}",
        "prep {text} --tokenizer {fitted} --out s3://bucket/out?X-Amz-Signature=hush",
        "prep {text} --tokenizer {fitted} --out s3://KEY:hush@bucket/out",
        "prep s3://KEY:hush/hush+hush@bucket/a.txt",
        "prep zip://a.txt::{url}",
        "info hf://me:hush@datasets/org/name",
    ],
)
def test_a_url_in_an_odd_place_is_refused_with_no_request(line, site, tmp_path, tmp_path_factory):
    toml, url = tmp_path_factory.mktemp("config") / "run.toml", url_of(site, "text.jsonl")
    toml.write_text(f"[data]\nshards = '{site.folder}/shards'\ntask = [{json.dumps(url)}]")
    paths = {"text": site.folder / "text.jsonl", "fitted": site.folder / "fitted.json"}
    words = [word.format(url=url, toml=toml, **paths) for word in line.split()]
    assert WORD not in refused("shardmill", *words)
    assert not site.requests and not leaks_below(tmp_path)


@pytest.mark.parametrize("rest", ["/hush", "#hush", "?hush", "@hush/hush", "@hush.org/hush"])
def test_a_password_that_could_be_read_as_a_host_is_sent_nowhere(rest, site, monkeypatch):
    monkeypatch.setattr("socket.getaddrinfo", mock.Mock(side_effect=AssertionError))
    for start in ("hush", "123"):
        message = refused("shardmill", "info", url_of(site, "shards", start + rest))
        assert "percent-encode" in message and WORD not in message and "me:" not in message


@pytest.mark.parametrize("name", ["HF_ENDPOINT", "http_proxy", "ALL_PROXY"])
def test_nor_is_one_in_the_environment(name, site, monkeypatch):
    monkeypatch.setenv(name, site.url.replace("//", "//me:hush@hush.org#hush@"))
    monkeypatch.setattr("socket.getaddrinfo", mock.Mock(side_effect=AssertionError))
    for line in (f"info {site.url}/shards", "info hf://datasets/org/name", "generate org/name"):
        message = refused("shardmill", *line.split())
        assert name in message and "percent-encode" in message and WORD not in message


def test_nor_do_a_librarys_logs_and_exceptions(site, monkeypatch, caplog):
    def fail(*_):
        logging.getLogger("library").warning("retrying %s", url)
        try:
            raise OSError(5, f"cannot reach {url}", url)
        except OSError as error:
            raise KeyError(url) from error

    url = url_of(site, "shards")
    monkeypatch.setattr("shardmill.ops.inspect.verify._find_faults", fail)
    with pytest.raises(KeyError) as raised:
        attempt("shardmill", "verify", url)
    printed = caplog.text + "".join(traceback.format_exception(raised.value))
    assert printed.count(f"{site.url}/shards") == 4 and WORD not in printed


def test_nor_do_the_python_calls(site, tmp_path):
    shards, text, fitted = (site.folder / name for name in ("shards", "text.jsonl", "fitted.json"))
    trained = shardmill.Run(site.folder / "run")
    calls = [
        shardmill.open,
        shardmill.load_tokenizer,
        shardmill.Run,
        trained.export,
        lambda url: trained.evaluate(task=url),
        lambda url: shardmill.prepare(url, "out", tokenizer=fitted),
        lambda url: shardmill.prepare(text, url, tokenizer=fitted),
        lambda url: shardmill.curate({url: -1}, "out"),
        lambda url: shardmill.train(shards, out=url),
        lambda url: shardmill.Loader(url, seq_len=8, batch_size=1),
        lambda url: shardmill.Loader(shards, seq_len=8, batch_size=1, cache_dir=url),
        lambda url: list(shardmill.stream.read(url)),
    ]
    url = url_of(site, "absent.jsonl")
    for call in calls:
        for given in (url, Path(url)):
            with pytest.raises(ShardmillError) as raised:
                call(given)
            assert WORD not in "".join(traceback.format_exception(raised.value))
    assert not leaks_below(tmp_path)


def test_urls_in_documents_and_odd_local_names_stay_exact(site):
    shards, link = site.folder / "shards", "https://a:b@example.com/?page="
    assert link in run("shardmill", "show", shards).out
    assert link in run("shardmill", "search", shards, link, "--json").out
    sampled = run("train", "--shards", shards, *TINY.split(), "--sample-prompt", link)
    assert link in sampled.err

    text = write_jsonl(Path("me:pw@home?a=1.jsonl"), [link] * 2)
    prepared = run("prep", text, "--out", "a@b?c=d", "--tokenizer", site.folder / "fitted.json")
    assert "a@b?c=d" in prepared.out and os.path.isdir("a@b?c=d")
    assert link in run("shardmill", "curate", "a@b?c=d", "--dedup", "exact", "--dry-run").out
