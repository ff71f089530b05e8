"""Planning a run: from the settings that were given to a complete `RunConfig`. Nothing is written.

A setting's value is the first of these that has one:

1. a flag or keyword;
2. the TOML file of --config (`settings_file.py`);
3. the checkpoint that the run resumes from (`resume.py`);
4. what `resolve.py` chooses, with `model.py`, `length.py`, `learning.py`, `machine.py`,
   `output.py` and `mix.py`;
5. its default in `config/sections.py`.

In this folder, `typed` holds what the user typed at this start, and `known` also what came from 2
and 3, which includes the defaults of an earlier plan.

`setup.py` goes through these in order, and opens the data and the weights (`start.py`) on the way.
`folder_name.py` names a run that has no --out, and `describe.py` prints the plan.
"""
