"""The command line, which knows nothing of any one command.

`table.py` lists each command's options, call and printer. `main.py` is the entry point,
`dispatch.py` finds the command in the table and runs it, and `parser.py` makes its flags.
"""
