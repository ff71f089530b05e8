"""The job behind prep, retokenize and convert: tasks to parts, parts to shards, then a manifest."""
