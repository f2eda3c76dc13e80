"""The sizes that the kernels of gathered attention and their launcher share."""

HEAD_DIMS = 64  # those of DINOv2, DeiT and DINOv3 up to Huge
TILE = 64  # patches or cores that a program takes at once
GLOBAL_TILE = 16  # the same for global tokens
TABLE_WIDTH = 2 * HEAD_DIMS + 4
MAX_CHUNKS = 32  # of a sum over all patches
