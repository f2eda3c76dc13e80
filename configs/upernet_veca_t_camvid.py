# UperNet on VECA-Tiny for CamVid at 320 x 240, sized for a CPU.
_base_ = "_base_/upernet_tiny.py"

class_names = "sky building pole road pavement tree sign fence car pedestrian bicyclist".split()

# The inverse square root of each class's frequency in the training pixels, scaled to a mean of 1.
weights = [0.34, 0.29, 1.42, 0.25, 0.66, 0.45, 1.3, 1.33, 0.58, 1.76, 2.61]
loss = dict(_delete_=True, type="WeightedCrossEntropy", class_weight=weights)
head = dict(num_classes=len(class_names), dropout_ratio=0)
frame = (240, 320)
model = dict(
    data_preprocessor=dict(size=frame, test_cfg=dict(size_divisor=16)),
    # The coordinate augmentation is off, for comparison with ViTs that have none.
    backbone=dict(patch_size=16, coord_shift=0, coord_rescale=1),
    decode_head=dict(head, loss_decode=loss),
    auxiliary_head=dict(head, loss_decode=dict(loss, loss_weight=0.4), in_index=1),
)
load = [dict(type="LoadPhoto"), dict(type="LoadMask")]
test_pipeline = [*load, dict(type="PackSegInputs")]
train_pipeline = [
    *load,
    dict(type="RandomResize", scale=(320, 240), ratio_range=(1.0, 1.3), keep_ratio=True),
    dict(type="RandomCrop", crop_size=frame),
    dict(type="RandomFlip", prob=0.5),
    dict(type="PackSegInputs"),
]

recipe = dict(batch_size=4)
train_dataloader = dict(
    batch_size=4, dataset=dict(data_root="data/camvid", pipeline=train_pipeline)
)
val_dataloader = test_dataloader = dict(
    dataset=dict(data_root="data/camvid", pipeline=test_pipeline)
)

steps = 1000
train_cfg = dict(max_iters=steps, val_interval=steps)
optim_wrapper = dict(optimizer=dict(type="MuonAdamW", lr=2e-3))
default_hooks = dict(checkpoint=dict(interval=200, max_keep_ckpts=1))
param_scheduler = [
    dict(type="LinearLR", start_factor=0.01, by_epoch=False, begin=0, end=50),
    dict(type="PolyLR", power=1.0, by_epoch=False, begin=50, end=steps),
]
