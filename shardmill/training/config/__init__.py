"""The settings of a run, in three forms.

- `sections.py` declares each setting once, as a field of a small frozen dataclass: a *section*.
  `setting.py` has the record that such a field carries.
- `options.py` derives `Settings` and `TrainOptions` from those. They hold what is known so far.
- `run_config.py` has the `RunConfig`, which is every section filled in. `plan/` makes it.

`mix.py` holds the weights of a run's sources, from its first token to its last.
"""
