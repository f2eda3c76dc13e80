# Mask R-CNN on your own instance masks.
# The annotations are in COCO's format. See docs/own-data.md.
_base_ = "mask_rcnn_veca_b_coco.py"

class_names = None  # a list such as ["cat", "dog"], or None to read the training annotations

min_validations = 5  # the minimum number of validations in a run of any length

# The resolver derives each None: arch from the weights, the widths from arch, and the limits on
# proposals and detections from the training image with the most objects.
model = dict(
    backbone=dict(arch=None, init_cfg=dict(checkpoint=None)),
    neck=dict(in_channels=None),
    roi_head=dict(bbox_head=dict(num_classes=None), mask_head=dict(num_classes=None)),
    train_cfg=dict(rpn_proposal=dict(nms_pre=None, max_per_img=None)),
    test_cfg=dict(rpn=dict(nms_pre=None, max_per_img=None), rcnn=dict(max_per_img=None)),
)


def make_dataset(split):
    return dict(
        data_root="data/custom",
        ann_file=f"annotations/instances_{split}.json",
        data_prefix=dict(img=f"{split}/"),
    )


train_dataloader = dict(
    dataset=dict(make_dataset("train2017"), filter_cfg=dict(filter_empty_gt=False, min_size=0))
)
val_dataloader = test_dataloader = dict(dataset=make_dataset("val2017"))
val_evaluator = test_evaluator = dict(
    proposal_nums=None,  # None scores every detection
    with_f1=True,  # adds the F1 and the error of the counts
)

# The schedule is in steps, so that the warm-up fraction does not depend on the dataset's size.
steps = 10000
train_cfg = dict(_delete_=True, type="ResumableIterLoop", max_iters=steps, val_interval=None)
recipe = dict(val_interval=1000)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.001, by_epoch=False, begin=0, end=500),
    dict(type="MultiStepLR", by_epoch=False, end=steps, milestones=[6667, 9167], gamma=0.1),
]
default_hooks = dict(
    checkpoint=dict(by_epoch=False, interval=1000, save_best="coco/segm_mAP"),
    logger=dict(log_metric_by_epoch=False),
)
log_processor = dict(by_epoch=False)
