"""Curation is choosing documents: passes choose, and one job writes what they chose.

`sources` cuts the shards into *blocks*, each a task. A `table` has a row for each document of a
block, with its *verdict*: kept, or why not. Each *stage* reads the tables and writes new ones:
`filters`, `exact` and `near` copies, `contamination`, then `sampling`. The last tables give the
`report`, and tell `writing` what to copy or shuffle. Rows lie on the disk, and the driver has only
their counts.

Text is compared as `words`. Near copies go by their `similarity`. Contamination reads `testsets`,
indexes their `items`, and finds `leaks` of them. The `kernels` have the inner loops.
"""
