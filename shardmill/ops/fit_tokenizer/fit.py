"""Fits a vocabulary to text, or to the text of some shards."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from shardmill.calls import Facts, operation
from shardmill.console import byte_size, plural, report, say
from shardmill.errors import ShardmillError
from shardmill.ops.fit_tokenizer.options import FitTokenizerOptions
from shardmill.ops.fitting import check_out, read_texts, write_out
from shardmill.shards.dataset import Dataset
from shardmill.tokenizer.engines import cut_long_runs
from shardmill.tokenizer.fitting.bpe import fit_bpe, fit_superbpe
from shardmill.urls import without_secrets


@dataclass(frozen=True)
class FittedTokenizer(Facts):
    """What `fit_tokenizer` wrote. It also works as the path of that file."""

    path: str
    vocab_size: int  # less than was asked for, if the text ran out of pairs to merge
    documents: int  # in the sample that it was fitted to
    text_bytes: int
    skipped_rows: int

    def __fspath__(self) -> str:
        return self.path

    __str__ = __fspath__


@operation(FitTokenizerOptions)
def fit_tokenizer(options: FitTokenizerOptions) -> FittedTokenizer:
    """Fit a byte-level BPE or SuperBPE to text, and write it as a tokenizer.json.

    `sources` is a path, a `Dataset`, or a list of them. A `Dataset` stands for the train split at
    its path. The result describes the tokenizer, and can be passed on as its path.

    >>> import shardmill
    >>> fitted = shardmill.fit_tokenizer("corpus", vocab_size=300, out="small.json")
    >>> fitted.vocab_size, shardmill.load_tokenizer(fitted).vocab_size
    (300, 300)
    """
    check_out(options.out)
    tally: Counter[str] = Counter()
    texts = read_texts(options.sources, options, options.out, tally)
    texts = _sample(texts, options.max_bytes, tally)
    if options.superword_from is None:
        tokenizer = fit_bpe(texts, options.vocab_size)
    else:
        tokenizer = fit_superbpe(texts, options.vocab_size, options.superword_from)
    if not tally["documents"]:
        paths = [each.address if isinstance(each, Dataset) else each for each in options.sources]
        raise ShardmillError(f"no documents in {', '.join(paths)}")

    write_out(options.out, tokenizer.to_str().encode(), options.overwrite)
    fitted = FittedTokenizer(
        path=without_secrets(options.out),
        vocab_size=tokenizer.get_vocab_size(),
        documents=tally["documents"],
        text_bytes=tally["bytes"],
        skipped_rows=tally["skipped"],
    )
    _summarize(fitted, options.vocab_size)
    return fitted


def _summarize(fitted: FittedTokenizer, wanted_size: int) -> None:
    sample = f"{plural(fitted.documents, 'document')}, {byte_size(fitted.text_bytes)}"
    report(f"{fitted.path}: {fitted.vocab_size:,} ids, fitted to {sample}")
    if fitted.skipped_rows:
        say(f"skipped {plural(fitted.skipped_rows, 'row')}")
    if fitted.vocab_size < wanted_size:
        say(f"that is fewer than {wanted_size:,}: the text has no more pairs to merge")


def _sample(texts: Iterator[str], max_bytes: int, tally: Counter[str]) -> Iterator[str]:
    """Yield texts until they come to `max_bytes`, and count them in `tally`."""
    for text in texts:
        tally.update(documents=1, bytes=len(text.encode()))
        yield from cut_long_runs(text)
        if tally["bytes"] >= max_bytes:
            return
