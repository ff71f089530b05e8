"""The command line, which knows nothing of any one command.

`table.py` lists each command's options, call and printer. `main.py` is the entry point, and
`dispatch.py` finds the command in the table. `parser.py` makes its flags from its options, and
`command.py` turns an error into one line and an exit status.
"""
