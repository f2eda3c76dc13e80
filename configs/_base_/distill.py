# Distillation from a frozen teacher, on any directory of unlabeled images.
_base_ = ["mmpretrain::_base_/default_runtime.py", "plugin.py"]

randomness = dict(seed=0)
model = dict(
    type="VECADistiller",
    data_preprocessor=dict(
        type="ClsDataPreprocessor",
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
        to_rgb=True,
    ),
    backbone=dict(type="VECA", arch="base", active_cores=None),
    teacher="facebook/dinov3-vitb16-pretrain-lvd1689m",
    teacher_dims=768,
)

load = [
    dict(type="LoadPhoto"),
    dict(type="ResizeEdge", scale=288, backend="pillow", interpolation="bicubic"),
]
train_pipeline = [
    *load,
    dict(type="RandomCrop", crop_size=256),
    dict(type="RandomFlip", prob=0.5),
    dict(type="NumpyToPIL", to_rgb=True),
    dict(type="torchvision/TrivialAugmentWide"),
    dict(type="PILToNumpy", to_bgr=True),
    dict(type="PackInputs"),
]
test_pipeline = [*load, dict(type="CenterCrop", crop_size=256), dict(type="PackInputs")]


def loader(split, pipeline):
    return dict(
        batch_size=128,
        num_workers=8,
        collate_fn=dict(type="default_collate"),
        pin_memory=True,
        persistent_workers=True,
        sampler=dict(type="DefaultSampler", shuffle=split == "train"),
        dataset=dict(
            type="UnlabelledImages", data_root="data/imagenet", split=split, pipeline=pipeline
        ),
    )


train_dataloader = loader("train", train_pipeline)
val_dataloader = test_dataloader = loader("val", test_pipeline)
val_evaluator = test_evaluator = dict(type="DistillationLoss")
val_cfg = dict(type="VECAValLoop")
test_cfg = dict(type="VECATestLoop")

optim_wrapper = dict(constructor="VECAOptimConstructor", optimizer=dict(type="MuonAdamW"))
default_hooks = dict(
    checkpoint=dict(
        type="SafeCheckpointHook", max_keep_ckpts=3, save_best="distill/loss", rule="less"
    )
)
