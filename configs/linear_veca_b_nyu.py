# Linear depth probe of a frozen VECA-B on NYUv2.
# The dataset is as mmseg prepares it. The protocol is DINOv3's, without its random rotation and
# gamma augmentation.
_base_ = "linear_veca_b_ade20k.py"

crop_size = (416, 544)
image_size = (480, 640)
model = dict(
    type="DepthEstimator",
    data_preprocessor=dict(size=crop_size, seg_pad_val=0),  # depth 0 means unknown
    decode_head=dict(_delete_=True, type="LinearDepthHead", in_channels=None),
    # One window covers the image, and its prediction is averaged with the flipped image's.
    test_cfg=dict(mode="slide_flip", crop_size=image_size, stride=image_size),
)

load = [dict(type="LoadImageFromFile"), dict(type="LoadDepthAnnotation", depth_rescale_factor=1e-3)]
test_pipeline = [*load, dict(type="PackSegInputs")]
train_pipeline = [
    *load,
    dict(type="NYUFrame"),
    dict(type="RandomCrop", crop_size=crop_size),
    dict(type="RandomFlip", prob=0.5),
    dict(type="PackSegInputs"),
]
tta_pipeline = tta_model = None


def make_dataset(split, pipeline):
    return dict(
        _delete_=True,
        type="NYUDataset",
        data_root="data/nyu",
        data_prefix=dict(img_path=f"images/{split}", depth_map_path=f"annotations/{split}"),
        pipeline=pipeline,
    )


train_dataloader = dict(dataset=make_dataset("train", train_pipeline))
val_dataloader = test_dataloader = dict(dataset=make_dataset("test", test_pipeline))
val_evaluator = test_evaluator = dict(
    _delete_=True, type="DepthMetric", min_depth_eval=1e-3, max_depth_eval=10, crop_type="nyu_crop"
)

steps = 38400
warmup_steps = 12800
train_cfg = dict(max_iters=steps, val_interval=steps // 10)
default_hooks = dict(checkpoint=dict(interval=steps // 10))
optim_wrapper = dict(
    optimizer=dict(lr=2.25e-4, betas=(0.9, 0.99), weight_decay=1e-4), clip_grad=dict(max_norm=35)
)
param_scheduler = [  # one cycle, which peaks at DINOv3's learning rate
    dict(type="LinearLR", start_factor=0.04, by_epoch=False, begin=0, end=warmup_steps),
    dict(type="CosineAnnealingLR", eta_min=0.0, by_epoch=False, begin=warmup_steps, end=steps),
]
