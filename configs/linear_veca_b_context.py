# Linear probe of a frozen VECA-B on Pascal Context's 59 classes.
# The dataset is as mmseg prepares it.
_base_ = "linear_veca_b_ade20k.py"

model = dict(decode_head=dict(num_classes=59))

# mmseg's dataset runs with mmseg's loaders.
load_image = dict(type="LoadImageFromFile")
load_mask = dict(type="LoadAnnotations", reduce_zero_label=True)
train_pipeline = [load_image, load_mask, *_base_.train_pipeline[2:]]
test_pipeline = [load_image, _base_.test_pipeline[1], load_mask, dict(type="PackSegInputs")]
tta_pipeline = [load_image, _base_.tta_pipeline[1]]
tta_pipeline[1].transforms[2] = [load_mask]


def make_dataset(split, pipeline):
    return dict(
        type="PascalContextDataset59",
        data_root="data/VOCdevkit/VOC2010",
        data_prefix=dict(img_path="JPEGImages", seg_map_path="SegmentationClassContext"),
        ann_file=f"ImageSets/SegmentationContext/{split}.txt",
        pipeline=pipeline,
    )


train_dataloader = dict(dataset=make_dataset("train", train_pipeline))
val_dataloader = test_dataloader = dict(dataset=make_dataset("val", test_pipeline))
