# Image classification on your own classes.
# The layout is data/custom/{train,val}/CLASS/*. See docs/own-data.md.
_base_ = "veca_b_in1k.py"

class_names = None  # None uses the names of the training subdirectories

min_validations = 5  # the minimum number of validations in a run of any length

# The resolver derives each None: arch from the weights, and the widths from arch.
model = dict(
    backbone=dict(arch=None, init_cfg=dict(type="Pretrained", checkpoint=None)),
    head=dict(in_channels=None, num_classes=None),
)
data_preprocessor = dict(num_classes=None)
default_hooks = dict(checkpoint=dict(save_best="accuracy/top1"))

train_dataloader = dict(
    batch_size=32, dataset=dict(type="CheckedImageFolder", data_root="data/custom")
)
val_dataloader = test_dataloader = dict(dataset=train_dataloader["dataset"])

recipe = dict(_delete_=True, batch_size=32)
auto_scale_lr = dict(base_batch_size=32)
train_cfg = dict(max_epochs=30, val_interval=None)
optim_wrapper = dict(optimizer=dict(lr=1e-4), paramwise_cfg=dict(layer_decay_rate=0.75))
param_scheduler = [
    dict(type="LinearLR", start_factor=1e-3, end=3, convert_to_iter_based=True),
    dict(type="CosineAnnealingLR", begin=3, convert_to_iter_based=True),
]
custom_hooks = []  # DeiT's EMA momentum is too small for a short run
