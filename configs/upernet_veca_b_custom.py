# UperNet on your own segmentation masks.
# The layout is data/custom/{images,annotations}/{train,val}. See docs/own-data.md.
_base_ = "upernet_veca_b_ade20k.py"

class_names = None  # in the order of the masks' values, such as ["background", "cat", "dog"]

reduce_zero_label = None  # True if 0 means unlabeled and the classes start at 1
min_validations = 5  # the minimum number of validations in a run of any length

# The resolver derives each None: arch from the weights, the widths from arch, and the crop sizes
# from data_preprocessor.size.
model = dict(
    data_preprocessor=dict(size=None),  # None means 512 x 512
    backbone=dict(arch=None, out_indices=None, init_cfg=dict(checkpoint=None)),
    neck=dict(embed_dim=None),
    decode_head=dict(in_channels=[None] * 4, num_classes=None),
    auxiliary_head=dict(in_channels=None, num_classes=None),
    test_cfg=dict(crop_size=None, stride=None),
)
recipe = dict(val_interval=16000)
train_cfg = dict(val_interval=None)
default_hooks = dict(checkpoint=dict(save_best="mIoU"))

train_pipeline = [
    dict(type="LoadPhoto"),
    dict(type="LoadMask"),
    dict(type="RandomResize", scale=(2048, 512), ratio_range=(0.5, 2.0), keep_ratio=True),
    dict(type="RandomCrop", crop_size=None, cat_max_ratio=0.75),
    dict(type="RandomFlip", prob=0.5),
    dict(type="PhotoMetricDistortion"),
    dict(type="PackSegInputs"),
]
test_pipeline = [
    dict(type="LoadPhoto"),
    dict(type="Resize", scale=(2048, 512), keep_ratio=True),
    dict(type="LoadMask"),
    dict(type="PackSegInputs"),
]


def make_dataset(split, pipeline):
    return dict(
        type="CheckedSegDataset",
        data_root="data/custom",
        data_prefix=dict(img_path=f"images/{split}", seg_map_path=f"annotations/{split}"),
        pipeline=pipeline,
    )


train_dataloader = dict(dataset=make_dataset("train", train_pipeline))
val_dataloader = test_dataloader = dict(dataset=make_dataset("val", test_pipeline))
