# Faster R-CNN on your own boxes, without masks.
# The annotations are in COCO's format. See docs/own-data.md.
_base_ = "mask_rcnn_veca_b_custom.py"

model = dict(roi_head=dict(mask_roi_extractor=None, mask_head=None))

train_pipeline = _base_.train_pipeline
train_pipeline[1].with_mask = False  # LoadCroppedAnnotations
test_pipeline = _base_.test_pipeline
test_pipeline[2].with_mask = False
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
val_dataloader = test_dataloader = dict(dataset=dict(pipeline=test_pipeline))
val_evaluator = test_evaluator = dict(metric="bbox")
default_hooks = dict(checkpoint=dict(save_best="coco/bbox_mAP"))
