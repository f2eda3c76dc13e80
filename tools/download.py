#!/usr/bin/env python
from mmveca.cli import run_script

if __name__ == "__main__":
    run_script("download")
