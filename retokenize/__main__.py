"""`python -m retokenize` is `shardmill retokenize`.

This folder has no __init__.py, which would hide a user's own folder of the same name.
"""

from shardmill.cli.main import main

if __name__ == "__main__":
    main("retokenize", "python -m retokenize")
