"""Shortens the start and the exit of each interpreter that a test spawns."""

import atexit
import gc
import os
import sys

gc.set_threshold(50_000)  # By default, a fifth of the toolboxes' import time is garbage collection.
atexit.register(gc.freeze)
for package in os.environ.get("MMVECA_TEST_HIDDEN_PACKAGES", "").split():
    sys.modules[package] = None  # It then appears not to be installed.
