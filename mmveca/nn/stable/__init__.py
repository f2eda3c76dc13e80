"""The kernels of gathered attention that have passed on a GPU, and so run by default.

Delete this package once `nn/kernels.py`, which replaces it, has passed there too.
"""
