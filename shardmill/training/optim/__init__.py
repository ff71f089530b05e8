"""Our optimizers, and the schedule of their learning rates.

`groups.py` sorts the parameters into roles, each with its own rate and weight decay. `muon.py` and
`adamw.py` each have a `build` that makes the optimizers for those groups. `schedule.py` scales
every group's rate at each step. `plan/learning.py` chooses the numbers.
"""
