"""Whole conversations through templates of many shapes, against transformers."""

import itertools
import sys
from collections import Counter

import pytest
import tokenizers

from shardmill import ShardmillError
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
    THOUGHT,
    in_a_macro,
    small_tokenizer,
    template,
)
from tests.tokenizer.test_chat import encoder_with

pytestmark = pytest.mark.slow  # importing transformers takes seconds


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


def encode(tokenizer, source, messages, **row):
    encoder = encoder_with(tokenizer, source)
    batch, refused = encoder.encode([canonical_conversation(messages, row)])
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
    with pytest.raises(ShardmillError, match=r"no stop token.*allow_lossy=True"):
        encode(ours, source, [user("a"), reply("b")])
    allowed = load_tokenizer(ours, allow_lossy=True)
    assert shown(allowed, source, [user("a"), reply("b")]) == "<|u|>a<|a|>x[[b]]<|end|>"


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
    allowed = load_tokenizer(ours, allow_lossy=True)
    assert shown(allowed, source, messages) == "<|u|>a<|a|>[[b<|u|>]]a<|a|>[[b]]"
    encoder = encoder_with(ours, source)  # for prompts it serves as it is
    assert encoder.stops == ["<|u|>"]
    assert ours.decode(encoder.prompt([user("a")])[1:]) == "<|u|>a<|a|>"


def test_a_template_that_takes_only_parts_gets_them(ours):
    source = PLAIN.replace("m.content", "m.content[0]['text']")
    assert shown(ours, source, [user("a"), reply("b")]) == "<|u|>a<|a|>[[b<|end|>]]"


@pytest.mark.parametrize(
    ("words", "arguments", "expected"),
    [
        ("{{ call.arguments.port + '' }}", '{"port":"Rye"}', "Rye"),
        ("{{ call.arguments.port }}", '{"port":"Rye"}', "Rye"),
        ("{{ m.content + call.arguments }}", {"port": "Rye"}, '{"port": "Rye"}'),
        ("{{ call.arguments }}", '{"port":"Rye"}', '{"port":"Rye"}'),
        ("{{ call.arguments }}", {"late": True}, '{"late": true}'),
        ("{{ call.arguments | tojson }}", '{"é":1}', '{"é": 1}'),
        ("{{ call.arguments | tojson }}", "{}", "{}"),
        ("{{ call.arguments | tojson }}", "ls -l", '"ls -l"'),
    ],
)
def test_arguments_take_the_form_that_the_template_writes_well(ours, words, arguments, expected):
    loop = "{% for call in m.tool_calls or [] %}{% set call = call.function %}{{ call.name }}"
    source = template("{{ m.content }}" + loop + words + "{% endfor %}<|end|>")
    batch = encode(ours, source, [user("a"), reply(None, tool_calls=calls(arguments))])
    assert ours.decode(batch.tokens[batch.mask == 1]) == f"tide{expected}<|end|>"


CALL, TWO_CALLS = (reply("", tool_calls=calls({"port": "Rye", "days": 2}) * n) for n in (1, 2))
SYSTEM, EXCHANGE = {"role": "system", "content": "a"}, [user("a"), reply("a")]
# What is lost also stands elsewhere in each conversation, where a search would find it.
OMISSIONS = {
    "leaves out a tool call of message 2": (PLAIN, [user("tide Rye 2"), CALL], {"tools": TOOLS}),
    "leaves out a tool call": (
        FULL.replace("m.tool_calls", "(m.tool_calls or [])[:1]"),
        [user("a"), TWO_CALLS],
        {},
    ),
    "leaves out the arguments": (
        FULL.replace("| items", "| items if value is string"),
        [user("2 days"), CALL],
        {},
    ),
    "garbles the arguments": (
        FULL.replace("{{ key }}={{ value }}", "{{ call.function.arguments }}"),
        [user("a"), CALL],
        {},
    ),
    "leaves out the tools": (FULL.replace("tools | ", "1 | "), [user("a"), CALL], {"tools": TOOLS}),
    "leaves out the documents": (
        "{% for each in documents or [] %}{{ each.title }}{% endfor %}" + FULL,
        EXCHANGE,
        {"documents": [{"title": "a", "text": "a a"}]},
    ),
    "leaves out the words of message 4": (
        FULL.replace("in messages", "in messages if m.role != 'system' or m is sameas messages[0]"),
        [SYSTEM, *EXCHANGE, SYSTEM, *EXCHANGE],
        {},
    ),
    "leaves out the words of message 2": (
        FULL.replace(THOUGHT + "{{ m.content }}", "{{ m.content if not m.tool_calls }}"),
        [user("a"), CALL | {"content": "a"}, RESULT, reply("a")],
        {},
    ),
    "leaves out the words of message 1": (
        FULL.replace("m.content", "m.content[:9]"),
        [user("a" * 10), reply("a")],
        {},
    ),
    "leaves out the reasoning of message 2": (
        PLAIN,
        [user("a"), reply("a", thinking="a"), *EXCHANGE],
        {},
    ),
    "leaves out the reasoning": (
        template("{{ m.content.split('</think>')[-1] }}<|end|>"),
        [user("a"), reply("<think>a</think>a")],
        {},
    ),
}


@pytest.mark.parametrize("problem", OMISSIONS)
def test_what_a_template_leaves_out_makes_a_bad_row(ours, problem):
    source, messages, row = OMISSIONS[problem]
    texts = [canonical_conversation(messages, row), canonical_conversation(EXCHANGE)]
    batch, refused = encoder_with(ours, source).encode(texts)
    assert len(batch) == 1 and problem in refused[0] and "--chat-template" in refused[0]


def test_the_default_template_has_a_place_for_all_of_a_message(ours):
    messages = [*CONVERSATIONS[3], reply("b", thinking="c")]
    batch = encode(ours, None, messages, tools=TOOLS)
    assert "<é>" in ours.decode(batch.tokens)
    assert all(it in ours.decode(batch.tokens[batch.mask == 1]) for it in ("Rye", "<think>c"))


def test_a_template_may_drop_the_reasoning_of_earlier_replies(ours):
    source = FULL.replace("if m.reasoning_content", "if m.reasoning_content and loop.last")
    messages = [user("a"), reply("b", thinking="c"), user("d"), reply("e", thinking="f")]
    assert shown(ours, source, messages) == (
        "<|u|>a<|a|>[[b<|/r|><|end|>]]<|u|>d<|a|>[[<think>f</think>e<|/r|><|end|>]]"
    )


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
