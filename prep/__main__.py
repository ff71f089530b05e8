"""`python -m prep` is `shardmill prep`.

This folder has no __init__.py, which would hide a user's own folder of the same name.
"""

from shardmill.cli.main import main

if __name__ == "__main__":
    main("prep", "python -m prep")
