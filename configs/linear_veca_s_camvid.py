# Linear probe of a converted DINOv2-S on CamVid.
# The input has 32 x 24 patches. See docs/convert.md.
_base_ = "upernet_veca_t_camvid.py"

image_size = (384, 512)
model = dict(
    data_preprocessor=dict(size=image_size),
    backbone=dict(
        arch="small_plus",
        out_indices=-1,
        frozen_stages="all",
        init_cfg=dict(_delete_=True, type="Pretrained", checkpoint="facebook/dinov2-small"),
    ),
    neck=None,
    decode_head=dict(_base_.head, _delete_=True, type="LinearProbeHead", in_channels=384),
    auxiliary_head=None,
)
model["decode_head"]["loss_decode"] = dict(type="WeightedCrossEntropy", class_weight=_base_.weights)

load_image, load_mask, pack = _base_.test_pipeline
resize = dict(type="Resize", scale=image_size[::-1])
train_pipeline = [load_image, load_mask, resize, dict(type="RandomFlip", prob=0.5), pack]
test_pipeline = [load_image, resize, load_mask, pack]
recipe = dict(batch_size=2)
train_dataloader = dict(batch_size=2, dataset=dict(pipeline=train_pipeline))
val_dataloader = test_dataloader = dict(dataset=dict(pipeline=test_pipeline))

steps = 200
train_cfg = dict(max_iters=steps, val_interval=steps)
optim_wrapper = dict(optimizer=dict(type="AdamW", lr=1e-2))
param_scheduler = [
    dict(type="LinearLR", start_factor=0.05, by_epoch=False, begin=0, end=10),
    dict(type="PolyLR", power=1.0, by_epoch=False, begin=10, end=steps),
]
