# Mask2Former with VECA-B on ADE20K.
# The head, augmentation and schedule are mmseg's, which follow Cheng et al., arXiv:2112.01527.
# The neck and the test protocol are those of upernet_veca_b_ade20k.py.
_base_ = "mmseg::mask2former/mask2former_r50_8xb2-160k_ade20k-512x512.py"

custom_imports = dict(imports=["mmveca"])
runner_type = "VECARunner"
recipe = dict(batch_size=16)  # 8 GPUs x 2
randomness = dict(seed=0)
auto_workers = dict(default=4)  # num_workers is chosen per machine while it has this value

width = 768
data_preprocessor = dict(_delete_=True)  # a child config's values here go to the model's
model = dict(
    type="VECASegmentor",
    backbone=dict(
        _delete_=True,
        type="VECA",
        arch="base",
        active_cores=None,
        out_indices=(3, 5, 7, 11),
        drop_path_rate=0.3,  # as in mmseg's Mask2Former on Swin
        init_cfg=dict(type="Pretrained", checkpoint="pretrain/veca_b.pt"),
    ),
    neck=dict(type="Feature2Pyramid", embed_dim=width, rescales=[4, 2, 1, 0.5]),
    decode_head=dict(in_channels=[width] * 4),
    test_cfg=dict(mode="slide", crop_size=(512, 512), stride=(341, 341)),
)

load_mask = dict(type="LoadMask", reduce_zero_label=True)
train_pipeline = [dict(type="LoadPhoto"), load_mask, *_base_.train_pipeline[2:]]
test_pipeline = _base_.test_pipeline
test_pipeline[0] = dict(type="LoadPhoto")
test_pipeline[2] = load_mask
train_dataloader = dict(dataset=dict(type="CheckedADE20KDataset", pipeline=train_pipeline))
val_dataloader = test_dataloader = dict(
    dataset=dict(type="CheckedADE20KDataset", pipeline=test_pipeline)
)
val_evaluator = test_evaluator = dict(type="SceneIoU")

tta_model = dict(type="SegmentationTTA")
tta_pipeline = [dict(type="LoadPhoto"), _base_.tta_pipeline[1]]
tta_pipeline[1].transforms[0] = [
    dict(type="Resize", scale=(int(2048 * ratio), int(512 * ratio)), keep_ratio=True)
    for ratio in _base_.img_ratios
]
tta_pipeline[1].transforms[2] = [dict(type="LoadMask")]

train_cfg = dict(type="ResumableIterLoop")
val_cfg = dict(type="VECAValLoop")
test_cfg = dict(type="VECATestLoop")
default_hooks = dict(checkpoint=dict(type="SafeCheckpointHook"))

embeddings = {name: dict(decay_mult=0.0) for name in ("query_embed", "query_feat", "level_embed")}
optim_wrapper = dict(
    constructor="VECAOptimConstructor",
    paramwise_cfg=dict(_delete_=True, backbone_lr=1e-5, custom_keys=embeddings),
)
