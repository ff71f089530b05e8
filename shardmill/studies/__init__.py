"""Studies find out which data is better, by training on each and scoring all on the same text.

An *arm* is one thing to try: a dataset or a mix, and perhaps settings of its own (arms.py). A
*study* (study.py) trains each arm once for each seed:

1. plan.py chooses the model and the length once for all arms, and estimates the cost.
2. held_out.py takes from the held-out sets whatever an arm trains on, which leaks.py finds.
3. worker.py trains and scores each run, on the cores, GPUs or cluster of machines.py.
4. `runs/verdicts.py` compares each arm's scores with the first arm's.

record.py keeps what a later start of the study must agree with, and progress.py shows the bar.

ablate.py is the command for arms that the user gives. tune_mix.py makes its own arms, with the
mathematics in mixes/. options.py has the options of both.
"""
