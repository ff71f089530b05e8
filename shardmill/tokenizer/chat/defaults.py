"""The chat templates for a tokenizer that has none."""

from shardmill.tokenizer.tokenizer import Tokenizer

_LLAMA3_MARKERS = {"<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"}
# Tools, calls and reasoning go in the tags that ChatML models commonly use for them.
_TURNS = r"""
{%- if tools %}
    {{- 'OPEN' + 'system' + 'BODY<tools>\n' }}
    {%- for tool in tools %}{{ tool | tojson + '\n' }}{% endfor %}
    {{- '</tools>CLOSE' }}
{%- endif %}
{%- for message in messages %}
    {{- 'OPEN' + message['role'] + 'BODY' }}
    {%- if message['reasoning_content'] %}
        {{- '<think>' + message['reasoning_content'] + '</think>' }}
    {%- endif %}
    {{- '' + message['content'] }}
    {%- for call in message['tool_calls'] %}
        {%- set call = call['function'] or call %}
        {%- set arguments = call['arguments'] or {} %}
        {{- '<tool_call>{"name": ' + call['name'] | tojson + ', "arguments": ' }}
        {{- (arguments if arguments is string else arguments | tojson) + '}</tool_call>' }}
    {%- endfor %}
    {{- 'CLOSE' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ 'OPEN' + 'assistant' + 'BODY' }}{% endif %}
"""


def default_template(tokenizer: Tokenizer) -> tuple[str, str]:
    """Return the default template for this tokenizer, and a description of it for messages."""
    if _LLAMA3_MARKERS.issubset(tokenizer.special_tokens):
        source = _with_markers("<|start_header_id|>", r"<|end_header_id|>\n\n", "<|eot_id|>")
        return source, "the default chat template for Llama-3's special tokens"
    source = _with_markers("<|im_start|>", r"\n", r"<|im_end|>\n")
    return source, f"the default chat template, ChatML ({tokenizer.name} has none of its own)"


def _with_markers(before_role: str, after_role: str, end: str) -> str:
    source = _TURNS.strip().replace("OPEN", before_role)
    return source.replace("BODY", after_role).replace("CLOSE", end)
