# Mask2Former with VECA-B on COCO instances.
# The head, large-scale jitter and 50 epochs are mmdet's, which follow Cheng et al.,
# arXiv:2112.01527. The neck is that of mask_rcnn_veca_b_coco.py.
_base_ = "mmdet::mask2former/mask2former_r50_8xb2-lsj-50e_coco.py"

custom_imports = dict(imports=["mmveca"])
runner_type = "VECARunner"
recipe = dict(batch_size=16)  # 8 GPUs x 2
randomness = dict(seed=0)

data_preprocessor = dict(_delete_=True)  # a child config's values here go to the model's
model = dict(
    data_preprocessor=dict(pad_size_divisor=1024),  # one input size in training and testing
    backbone=dict(
        _delete_=True,
        type="VECA",
        arch="base",
        active_cores=None,
        drop_path_rate=0.3,  # as in mmdet's Mask2Former on Swin
        init_cfg=dict(type="Pretrained", checkpoint="pretrain/veca_b.pt"),
    ),
    neck=dict(type="SimplePyramid", in_channels=768, out_channels=256, num_outs=4),
    panoptic_head=dict(in_channels=[256] * 4),
)

load_image = dict(type="LoadPhoto", to_float32=True)
train_pipeline = [load_image, *_base_.train_pipeline[1:]]
test_pipeline = [load_image, *_base_.test_pipeline[1:]]
# VECA's coordinates span the padded input, so the test size must equal the training size.
test_pipeline[1].scale = _base_.image_size
train_dataloader = dict(dataset=dict(type="CheckedCocoDataset", pipeline=train_pipeline))
val_dataloader = test_dataloader = dict(
    batch_size=1, dataset=dict(type="CheckedCocoDataset", pipeline=test_pipeline)
)
val_evaluator = test_evaluator = dict(type="CheckedCocoMetric", ann_file=None)

train_cfg = dict(type="ResumableIterLoop")
val_cfg = dict(type="VECAValLoop")
test_cfg = dict(type="VECATestLoop")
default_hooks = dict(checkpoint=dict(type="SafeCheckpointHook"))

embeddings = {name: dict(decay_mult=0.0) for name in ("query_embed", "query_feat", "level_embed")}
optim_wrapper = dict(
    constructor="VECAOptimConstructor",
    paramwise_cfg=dict(_delete_=True, backbone_lr=1e-5, custom_keys=embeddings),
)
