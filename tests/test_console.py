"""Progress, as a log shows it."""

from shardmill import console


def test_a_line_of_progress_counts_one_in_the_singular(monkeypatch, capsys):
    monkeypatch.setattr(console, "_SECONDS_BETWEEN_PLAIN_LINES", 0)
    with console.Progress("rules", 2, "tasks") as progress:
        progress.advance(1)
        progress.advance(1)
    lines = capsys.readouterr().err.splitlines()
    assert [line.split(",")[0] for line in lines] == ["rules: 1 task", "rules: 2 tasks"]
