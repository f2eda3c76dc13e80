# VECA-B with up to 256 core tokens on ImageNet.
_base_ = "veca_b_in1k.py"

model = dict(backbone=dict(max_cores=256, train_cores=(64, 128, 256)))
