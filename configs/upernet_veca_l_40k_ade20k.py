# UperNet on VECA-Large for ADE20K, in 40,000 steps.
_base_ = "upernet_veca_l_ade20k.py"

steps = 40000
train_cfg = dict(max_iters=steps, val_interval=4000)
default_hooks = dict(checkpoint=dict(interval=4000))
param_scheduler = [_base_.param_scheduler[0], dict(_base_.param_scheduler[1], end=steps)]
