"""Passes work out what a job should write, on the job's own workers, before it encodes anything.

A *pass* calls one function for each of many tasks (runner.py). A task returns only a little JSON,
which goes into a journal, so a resumed job skips the tasks that it has done.

Anything larger goes into *scratch* files (scratch.py), which a later pass reads.

An *exchange* (exchange.py) regroups rows between two passes, as the shuffle of MapReduce does. Any
task can send a row to any *partition*, and one task of the next pass gets all of a partition.
"""
