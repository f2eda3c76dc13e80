# A CPU-sized detection check that overfits a few images.
# It validates and tests on the training images.
_base_ = "mask_rcnn_veca_b_custom.py"

width = 64
model = dict(
    backbone=dict(arch="tiny", drop_path_rate=0.0, coord_shift=0, coord_rescale=1, init_cfg=None),
    neck=dict(in_channels=128, out_channels=width),
    rpn_head=dict(in_channels=width, feat_channels=width, anchor_generator=dict(scales=[4])),
    roi_head=dict(
        bbox_roi_extractor=dict(out_channels=width, finest_scale=28),
        bbox_head=dict(in_channels=width, fc_out_channels=256, reg_class_agnostic=True),
        mask_roi_extractor=dict(out_channels=width, finest_scale=28),
        mask_head=dict(
            in_channels=width, conv_out_channels=width, num_convs=2, class_agnostic=True
        ),
    ),
    train_cfg=dict(
        rpn_proposal=dict(nms_pre=300, max_per_img=200), rcnn=dict(sampler=dict(num=128))
    ),
    test_cfg=dict(rpn=dict(nms_pre=300, max_per_img=200)),
)

load_image = dict(type="LoadPhoto")
load_annotations = dict(type="LoadCroppedAnnotations", with_bbox=True, with_mask=True)
resize = dict(type="Resize", scale=(320, 320), keep_ratio=True)
train_pipeline = [load_image, load_annotations, resize, dict(type="PackDetInputs")]
test_pipeline = [load_image, resize, load_annotations, _base_.test_pipeline[-1]]
dataset = {**_base_.train_dataloader.dataset, "data_root": "data/coco"}
loader_options = dict(num_workers=0, persistent_workers=False)
train_dataloader = dict(loader_options, dataset=dict(dataset, pipeline=train_pipeline))
val_dataloader = test_dataloader = dict(
    loader_options, dataset=dict(dataset, pipeline=test_pipeline)
)

steps = 1500
recipe = dict(batch_size=2)
auto_scale_lr = dict(base_batch_size=2)
min_validations = None
train_cfg = dict(max_iters=steps, val_interval=steps)
optim_wrapper = dict(optimizer=dict(lr=1e-3), paramwise_cfg=dict(layer_decay_rate=1.0))
param_scheduler = [
    dict(type="LinearLR", start_factor=0.01, by_epoch=False, begin=0, end=50),
    dict(type="CosineAnnealingLR", by_epoch=False, begin=50, end=steps),
]
