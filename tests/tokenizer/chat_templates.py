"""Chat templates in the shapes that published ones have, and a small tokenizer for them."""

import tokenizers

SPECIAL = ["<|endoftext|>", "<s>", "<|u|>", "<|a|>", "<|t|>", "<|call|>", "<|/r|>", "<|end|>"]
THINK = ["<think>", "</think>"]

TOOLS = "{% if tools %}{{ tools | tojson(indent=1) }}{% endif %}"
PROMPT = "{% if add_generation_prompt %}<|a|>{% endif %}"
CALLS = (
    "{% for call in m.tool_calls %}<|call|>{{ call.function.name }}"
    "{% for key, value in call.function.arguments | items %} {{ key }}={{ value }}{% endfor %}"
    "{% endfor %}"
)
THOUGHT = "{{ '<think>' + m.reasoning_content + '</think>' if m.reasoning_content }}"
OTHERS = "{{ '<|t|>' if m.role == 'tool' else '<|u|>' }}{{ m.content }}"


def turn(reply):
    return "{% if m.role == 'assistant' %}<|a|>" + reply + "{% else %}" + OTHERS + "{% endif %}"


def template(reply, prompt=PROMPT):
    return TOOLS + "{% for m in messages %}" + turn(reply) + "{% endfor %}" + prompt


PLAIN = template("{{ m.content }}<|end|>")
REPLY = THOUGHT + "{{ m.content }}" + CALLS + "<|/r|><|end|>"
FULL = template(REPLY)
# Each shape is a function of the text of a reply, so that it can be had with and without tags.
SHAPES = {
    "one loop": template,
    "own BOS, and a last token": lambda reply: (
        "{{ bos_token }}"
        + template(reply + "{{ '\\n' }}", "{{ '<|a|>' if add_generation_prompt else eos_token }}")
    ),
    "prompt inside the loop": lambda reply: (
        TOOLS + "{% for m in messages %}" + turn(reply)
        + "{{ '<|a|>' if loop.last and add_generation_prompt }}{% endfor %}"
    ),
    "header in the user's turn": lambda reply: (
        TOOLS + "{% for m in messages %}{% if m.role == 'assistant' %}" + reply
        + "{% else %}" + OTHERS + "<|a|>{% endif %}{% endfor %}"
    ),
    "by index": lambda reply: (
        TOOLS + "{% for n in range(messages | length) %}{% set m = messages[n] %}" + turn(reply)
        + "{% endfor %}" + PROMPT
    ),
    "scans first, and skips": lambda reply: (
        TOOLS + "{% for m in messages[::-1] %} {% endfor %}{% for m in messages %}"
        "{% if m.role == 'system' %}{{ m.content }}{% continue %}{% endif %}" + turn(reply)
        + "{% endfor %}" + PROMPT
    ),
    "results inside the reply's turn": lambda reply: (
        TOOLS + "{% for m in messages %}{% if m.role != 'tool' %}" + turn(reply)
        + "{% for m in messages[loop.index:] %}{% if m.role != 'tool' %}{% break %}{% endif %}"
        + OTHERS + "{% endfor %}{% endif %}{% endfor %}" + PROMPT
    ),
    "copies the messages": lambda reply: (
        TOOLS + "{% for each in messages %}{% set m = dict(each) %}" + turn(reply)
        + "{% endfor %}" + PROMPT
    ),
}  # fmt: skip


def in_a_macro(reply):
    loop = "{% for m in messages %}" + turn(reply) + "{% endfor %}"
    return "{% macro all() %}" + loop + "{% endmacro %}{{ all() }}" + PROMPT


def small_tokenizer(special=SPECIAL, added=THINK, normalizer=None, **roles):
    """A tokenizer of transformers, with a token for each byte."""
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({c: n for n, c in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    if normalizer:
        core.normalizer = normalizer
    core.add_special_tokens(special)
    core.add_tokens(added)
    return PreTrainedTokenizerFast(tokenizer_object=core, **roles)
