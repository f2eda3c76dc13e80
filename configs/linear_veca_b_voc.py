# Linear probe of a frozen VECA-B on Pascal VOC 2012.
# It also trains on SBD's masks, as mmseg prepares them.
_base_ = "linear_veca_b_ade20k.py"

model = dict(decode_head=dict(num_classes=21))

# mmseg's dataset runs with mmseg's loaders.
load_image = dict(type="LoadImageFromFile")
load_mask = dict(type="LoadAnnotations")
train_pipeline = [load_image, load_mask, *_base_.train_pipeline[2:]]
test_pipeline = [load_image, _base_.test_pipeline[1], load_mask, dict(type="PackSegInputs")]
tta_pipeline = [load_image, _base_.tta_pipeline[1]]
tta_pipeline[1].transforms[2] = [load_mask]


def make_dataset(split, mask_directory, pipeline):
    return dict(
        type="PascalVOCDataset",
        data_root="data/VOCdevkit/VOC2012",
        data_prefix=dict(img_path="JPEGImages", seg_map_path=mask_directory),
        ann_file=f"ImageSets/Segmentation/{split}.txt",
        pipeline=pipeline,
    )


train_datasets = [
    make_dataset("train", "SegmentationClass", train_pipeline),
    make_dataset("aug", "SegmentationClassAug", train_pipeline),
]
train_dataloader = dict(dataset=dict(_delete_=True, type="ConcatDataset", datasets=train_datasets))
val_dataloader = test_dataloader = dict(
    dataset=make_dataset("val", "SegmentationClass", test_pipeline)
)
