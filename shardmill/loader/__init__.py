"""From tokens to batches.

A *source* is a sequence of rows, and a small *cursor* decides all the rows that follow it.
`shard_source` and `text_source` make the rows, shuffled by `order` and filled by `packing`.
`conversations` keeps each reply in a row with its prompt. `mixing` *plans* each batch by the shares
that `schedule` gives: which rows of which source, and which of them are one rank's. Only then does
`reading` fetch the tokens, into a `Batch`. So a loader's `state` is its cursors and a few counts.
"""
