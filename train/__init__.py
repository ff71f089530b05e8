"""Train a GPT on token shards or text, and use the result."""
