"""Loading and resolving of configs. `loading.py` and `resolver.py` are the entry points."""
