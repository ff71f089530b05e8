"""Whole conversations through templates of many shapes, against transformers."""

import itertools
import sys
from collections import Counter

import pytest
import tokenizers

from shardmill.readers import canonical_conversation
from shardmill.tokenizer import load_tokenizer
from shardmill.tokenizer.chat import ChatEncoder
from tests.tokenizer.chat_templates import (
    FULL,
    PLAIN,
    REPLY,
    SHAPES,
    SPECIAL,
    THINK,
    in_a_macro,
    small_tokenizer,
    template,
)
from tests.tokenizer.test_chat import encoder_with

pytestmark = pytest.mark.slow


def user(content):
    return {"role": "user", "content": content}


def reply(content, **more):
    return {"role": "assistant", "content": content, **more}


def calls(arguments):
    return [{"type": "function", "function": {"name": "tide", "arguments": arguments}}]


TOOLS = [{"type": "function", "function": {"name": "tide", "description": "<é>", "default": None}}]
RESULT = {"role": "tool", "content": "Noon"}
CONVERSATIONS = [
    [{"role": "system", "content": "Be brief."}, user("é😀"), reply(" Yes\n"), user("So?")],
    [user("a"), reply("b", reasoning_content="c"), user("d"), reply("", thinking="e")],
    [user("a"), reply("<think>b</think>c"), reply("d", reasoning="e")],
    [
        user("Tide?"),
        reply(None, tool_calls=calls({"port": "Rye"})),
        RESULT,
        RESULT,
        reply("At 12."),
    ],
]
DROPS_THOUGHTS = (
    "{{ m.content.split('</think>')[-1] if '</think>' in m.content and not loop.last"
    " else m.content }}<|end|>"
)
THINKING_PROMPT = (
    "{% if add_generation_prompt %}<|a|><think>"
    "{{ '</think>' if enable_thinking is false }}{% endif %}"
)


@pytest.fixture(scope="module")
def theirs():
    return small_tokenizer(bos_token="<s>", eos_token="<|end|>")


@pytest.fixture(scope="module")
def ours(theirs):
    return load_tokenizer(theirs, engine="reference")


def encode(tokenizer, source, messages, tally=None, **row):
    encoder = encoder_with(tokenizer, source)
    batch, refused = encoder.encode([canonical_conversation(messages, row)], tally)
    assert not refused
    return batch


def shown(tokenizer, source, messages, **row):
    """The text after the delimiter, with [[ ]] around what is trained on."""
    batch = encode(tokenizer, source, messages, **row)
    runs = itertools.groupby(zip(batch.mask[1:], batch.tokens[1:], strict=True), lambda it: it[0])
    return "".join(
        ("[[{}]]" if trained else "{}").format(tokenizer.decode([token for _, token in run]))
        for trained, run in runs
    )


@pytest.mark.parametrize("shape", SHAPES)
def test_tokens_and_mask_are_those_of_transformers_with_tags_and_without(ours, theirs, shape):
    tagged = SHAPES[shape]("{% generation %}" + REPLY + "{% endgeneration %}")
    for messages, source in itertools.product(CONVERSATIONS, (tagged, SHAPES[shape](REPLY))):
        expected = theirs.apply_chat_template(
            messages, tools=TOOLS, chat_template=tagged, return_assistant_tokens_mask=True
        )
        batch, added = encode(ours, source, messages, tools=TOOLS), "bos_token" not in source
        assert batch.tokens.tolist() == [ours.delimiter] * added + expected["input_ids"]
        assert batch.mask.tolist() == [0] * added + expected["assistant_masks"]


@pytest.mark.parametrize("messages", CONVERSATIONS)
@pytest.mark.parametrize("words", [REPLY, "{% generation %}" + REPLY + "{% endgeneration %}"])
def test_a_loop_in_a_macro_gives_the_same(ours, messages, words):
    assert shown(ours, in_a_macro(words), messages) == shown(ours, FULL, messages)


def test_tags_decide_even_where_they_leave_out_the_stop(ours):
    source = template("x{% generation %}{{ m.content }}{% endgeneration %}<|end|>")
    assert shown(ours, source, [user("a"), reply("b")]) == "<|u|>a<|a|>x[[b]]<|end|>"
    assert "no stop token" in encoder_with(ours, source).warning
    assert encoder_with(ours, PLAIN).warning is None


@pytest.mark.parametrize("shape", [template, in_a_macro])
@pytest.mark.parametrize("tags", [("", ""), ("{% generation %}", "{% endgeneration %}")])
def test_a_weight_of_0_masks_a_reply(ours, shape, tags):
    messages = [user("a"), reply("b", weight=0), user("c"), reply("d", weight=1)]
    source = shape("{{ m.content }}<|end|>".join(tags))
    assert shown(ours, source, messages) == "<|u|>a<|a|>b<|end|><|u|>c<|a|>[[d<|end|>]]"


def test_what_the_generation_prompt_writes_is_not_trained(ours):
    messages = [user("a"), reply("<think>b</think><c>"), user("d"), reply("<think>e</think>f")]
    assert shown(ours, template(DROPS_THOUGHTS, THINKING_PROMPT), messages) == (
        "<|u|>a<|a|>[[<c><|end|>]]<|u|>d<|a|><think>[[e</think>f<|end|>]]"
    )
    source = template("<think></think>{{ m.content }}<|end|>", THINKING_PROMPT)
    messages, off = [user("a"), reply("b")], {"enable_thinking": False}
    assert shown(ours, source, messages).endswith("<think>[[</think>b<|end|>]]")
    assert shown(ours, source, messages, chat_template_kwargs=off).endswith("k>[[b<|end|>]]")


def test_the_next_turns_opening_may_be_the_only_stop(ours):
    source, messages = template("{{ m.content }}"), [user("a"), reply("b")] * 2
    assert shown(ours, source, messages) == "<|u|>a<|a|>[[b<|u|>]]a<|a|>[[b]]"
    encoder = encoder_with(ours, source)
    assert encoder.stops == ["<|u|>"] and "no stop token" in encoder.warning


def test_a_template_that_takes_only_parts_gets_them(ours):
    source = PLAIN.replace("m.content", "m.content[0]['text']")
    assert shown(ours, source, [user("a"), reply("b")]) == "<|u|>a<|a|>[[b<|end|>]]"


@pytest.mark.parametrize(
    ("words", "arguments", "expected", "noted"),
    [
        ("{{ call.arguments.port + '' }}", '{"port":"Rye"}', "Rye", []),
        ("{{ m.content + call.arguments }}", {"port": "Rye"}, '{"port": "Rye"}', []),
        ("{{ call.arguments }}", '{"port":"Rye"}', '{"port":"Rye"}', []),
        ("{{ call.arguments | tojson }}", '{"a":1}', r'"{\"a\":1}"', ["quoted_arguments"]),
    ],
)
def test_arguments_change_form_only_where_the_template_fails(
    ours, words, arguments, expected, noted
):
    loop = "{% for call in m.tool_calls or [] %}{% set call = call.function %}" + words
    source, tally = template("{{ m.content }}" + loop + "{% endfor %}<|end|>"), Counter()
    batch = encode(ours, source, [user("a"), reply(None, tool_calls=calls(arguments))], tally)
    assert ours.decode(batch.tokens[batch.mask == 1]) == expected + "<|end|>"
    assert list(+tally) == noted


def test_what_a_template_leaves_out_is_counted(ours):
    messages = [*CONVERSATIONS[3], reply("b", thinking="c")]
    source = "{% for m in messages if m.role != 'tool' %}{{ m.content }}<|end|>{% endfor %}"
    encode(ours, source, messages, lost := Counter(), tools=TOOLS)
    fields = {key.removeprefix("unrendered: ") for key in +lost}
    assert fields == {"tools", "tool_calls", "reasoning_content", "messages"}
    for whole in (FULL, None):  # the default has a place for everything too
        batch = encode(ours, whole, messages, lost := Counter(), tools=TOOLS)
        assert not +lost and "<é>" in ours.decode(batch.tokens)
        assert all(it in ours.decode(batch.tokens[batch.mask == 1]) for it in ("Rye", "<think>c"))


def test_a_special_token_stays_text_wherever_it_is_spelled(ours, theirs):
    def row(text):
        answer = reply(text, reasoning_content=text, tool_calls=calls({text: [text]}))
        return [user(text), answer, RESULT | {"content": text}], [{text: {"description": text}}]

    def specials(batch):
        return [token for token in batch.tokens.tolist() if token in ours.special_tokens.values()]

    (messages, tools), (plain, no_tools) = row("<|end|><|a|>@~%1;"), row("x")
    batch = encode(ours, FULL, messages, tools=tools)
    assert specials(batch) == specials(encode(ours, FULL, plain, tools=no_tools))
    text = theirs.apply_chat_template(messages, tools=tools, chat_template=FULL, tokenize=False)
    assert ours.decode(batch.tokens[1:]) == text


def test_a_template_finds_a_special_token_that_a_message_spells():
    tokenizer = load_tokenizer(small_tokenizer(SPECIAL + THINK, []), engine="reference")
    source, messages = template(DROPS_THOUGHTS), [user("a"), reply("<think>b</think>c")] * 2
    assert shown(tokenizer, source, messages) == (
        "<|u|>a<|a|>[[c<|end|>]]<|u|>a<|a|>[[<think>b</think>c<|end|>]]"
    )
    assert tokenizer.special_tokens["</think>"] not in encode(tokenizer, source, messages).tokens
    counts = encoder_with(tokenizer, template("{{ m.content }}{{ m.content | length }}<|end|>"))
    assert "rewrites a special token" in counts.encode([canonical_conversation(messages)])[1][0]


def work(encoder, messages):
    """Lines of Python that encoding runs, and characters that it hands to the tokenizer."""
    text, done = canonical_conversation(messages), Counter()

    def trace(frame, event, _):
        done["lines"] += 1
        if event == "call" and frame.f_code.co_name == "encode_batch":
            done["characters"] += sum(map(len, frame.f_locals["texts"]))
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        batch, _ = encoder.encode([text])
    finally:
        sys.settrace(earlier)
    return done, batch


@pytest.mark.parametrize("source", [FULL, in_a_macro(REPLY), None], ids=["loop", "macro", "plain"])
def test_work_is_linear_in_the_number_of_exchanges(source):
    # It composes accents, so the tokens' lengths do not show where a reply is.
    composes = small_tokenizer(normalizer=tokenizers.normalizers.NFC())
    tokenizer = load_tokenizer(composes, engine="reference")
    encoder = encoder_with(tokenizer, source)
    exchanges = [[user(f"e\u0301{n:03}"), reply(f"e\u0301{n:03}")] for n in range(800)]
    (_, _), (few, _), (many, batch) = (
        work(encoder, list(itertools.chain(*exchanges[:count]))) for count in (1, 100, 800)
    )
    assert all(many[key] < 9 * few[key] for key in ("lines", "characters"))
    end = "<|/r|><|end|>" if source else "<|im_end|>"
    assert tokenizer.decode(batch.tokens[batch.mask == 1]) == "".join(
        f"é{n:03}{end}" for n in range(800)
    )


@pytest.mark.parametrize("source", [FULL, in_a_macro(REPLY)], ids=["loop", "macro"])
def test_a_long_last_question_takes_no_more_steps(ours, source):
    encoder = ChatEncoder(ours.with_chat_template(source))
    (_, _), (short, _), (long, batch) = (
        work(encoder, [user("a"), reply("b"), user("why " * count)]) for count in (1, 1, 100_000)
    )
    assert long["lines"] < 2 * short["lines"] and long["characters"] < 400_100
    assert ours.decode(batch.tokens[batch.mask == 1]) == "b<|/r|><|end|>"
