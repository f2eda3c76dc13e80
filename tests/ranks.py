"""Two gloo ranks on loopback, forked from one interpreter so that the imports run only once."""

import os
import runpy
import sys
from importlib import import_module


def run_on_two_ranks(script, *arguments, toolboxes, env=()):
    """Run the Python file `script` on two ranks, as torchrun would, and return their output."""
    from support import find_free_port, run_python

    environment = dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=find_free_port(), WORLD_SIZE="2")
    environment.update(env)
    return run_python(__file__, ",".join(toolboxes), script, *arguments, env=environment)


def run_rank(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    runpy.run_path(sys.argv[0])


def main():
    from torch.multiprocessing import start_processes

    import_module("mmveca")
    for toolbox in sys.argv[1].split(","):
        import_module(f"{toolbox}.models")
        import_module(f"{toolbox}.datasets")
    del sys.argv[:2]
    start_processes(run_rank, nprocs=2, start_method="fork")


if __name__ == "__main__":
    main()
