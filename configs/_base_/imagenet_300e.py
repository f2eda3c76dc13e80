# ImageNet with mmpretrain's DeiT-B recipe and a VECA backbone.
_base_ = ["mmpretrain::deit/deit-base_16xb64_in1k.py", "plugin.py"]

recipe = dict(batch_size=1024, steps_per_epoch=1281167 // 1024)  # 8 GPUs x 128
randomness = dict(seed=0)

model = dict(
    backbone=dict(
        _delete_=True,
        type="VECA",
        arch="base",
        active_cores=None,
        out_type="cls_token",
        drop_path_rate=0.1,
    )
)

train_pipeline = [dict(type="LoadPhoto"), *_base_.train_pipeline[1:]]
test_pipeline = [dict(type="LoadPhoto"), *_base_.test_pipeline[1:]]

# mmpretrain's train.py adds these to every loader, so that each batch is stacked and pinned.
loader_options = dict(
    collate_fn=dict(type="default_collate"), pin_memory=True, persistent_workers=True
)
auto_workers = dict(default=5)  # num_workers is chosen per machine while it has this value
train_dataloader = dict(
    loader_options, batch_size=128, dataset=dict(type="CheckedImageNet", pipeline=train_pipeline)
)
val_dataloader = test_dataloader = dict(
    loader_options, dataset=dict(type="CheckedImageNet", pipeline=test_pipeline)
)
val_evaluator = test_evaluator = dict(type="ImageAccuracy")

train_cfg = dict(_delete_=True, type="ResumableEpochLoop", max_epochs=300, val_interval=1)
val_cfg = dict(type="VECAValLoop")
test_cfg = dict(type="VECATestLoop")
default_hooks = dict(checkpoint=dict(type="SafeCheckpointHook", max_keep_ckpts=3))

optim_wrapper = dict(
    constructor="VECAOptimConstructor", paramwise_cfg=dict(_delete_=True, layer_decay_rate=1.0)
)
