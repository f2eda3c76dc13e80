# UperNet with VECA-B on ADE20K, always trained with 64 core tokens.
# This baseline measures what training with random core counts costs at the maximum count.
_base_ = "upernet_veca_b_ade20k.py"

model = dict(backbone=dict(train_cores=64))
