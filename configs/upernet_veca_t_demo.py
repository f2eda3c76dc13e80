# The tiny UperNet that `make demo` trains on generated images.
# The data has ADE20K's layout.
_base_ = "_base_/upernet_tiny.py"

class_names = ["sky", "ground", "sun", "house", "tree", "pond"]
head = dict(num_classes=len(class_names))  # mmseg's init_model does not read class_names
model = dict(data_preprocessor=dict(size=(96, 96)), decode_head=head, auxiliary_head=head)

train_pipeline = [
    dict(type="LoadPhoto"),
    dict(type="LoadMask"),
    dict(type="Resize", scale=(96, 96), keep_ratio=True),
    dict(type="RandomFlip", prob=0.5),
    dict(type="PackSegInputs"),
]
test_pipeline = [
    dict(type="LoadPhoto"),
    dict(type="Resize", scale=(384, 96), keep_ratio=True),
    dict(type="LoadMask"),
    dict(type="PackSegInputs"),
]


def make_dataset(split, pipeline):
    return dict(
        data_root="data/demo",
        data_prefix=dict(img_path=f"images/{split}", seg_map_path=f"annotations/{split}"),
        reduce_zero_label=True,
        pipeline=pipeline,
    )


recipe = dict(batch_size=8)
train_dataloader = dict(batch_size=8, dataset=make_dataset("training", train_pipeline))
val_dataloader = test_dataloader = dict(dataset=make_dataset("validation", test_pipeline))

steps = 300
train_cfg = dict(max_iters=steps, val_interval=100)
# At lr=1e-2, the last layer's core token coordinates collapse into one corner of the image.
optim_wrapper = dict(optimizer=dict(lr=4e-3), paramwise_cfg=dict(layer_decay_rate=0.8))
default_hooks = dict(logger=dict(interval=25))
param_scheduler = [
    dict(type="LinearLR", start_factor=0.01, by_epoch=False, begin=0, end=20),
    dict(type="PolyLR", power=1.0, by_epoch=False, begin=20, end=steps),
]
