"""A long run of every kind of client against one daemon. `python -m soak --help` says how to start it."""
