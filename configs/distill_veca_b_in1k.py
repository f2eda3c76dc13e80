# The authors' pretraining of VECA-B, stage 1: distillation at 256 px.
_base_ = "_base_/distill.py"

recipe = dict(batch_size=768, steps_per_epoch=1281167 // 768)  # 6 GPUs x 128

peak, final = 4e-4, 5e-5
train_cfg = dict(type="ResumableEpochLoop", max_epochs=135, val_interval=1)
optim_wrapper = dict(optimizer=dict(lr=peak, weight_decay=0.015))
param_scheduler = [
    dict(type="LinearLR", start_factor=final / peak, end=25, convert_to_iter_based=True),
    dict(type="CosineAnnealingLR", eta_min=final, begin=25, end=135, convert_to_iter_based=True),
]
