"""The DPT of segmentation_models_pytorch on a VECA backbone. It finds its encoder through timm."""

import segmentation_models_pytorch as smp
import timm

import mmveca


@timm.models.register_model
def veca(source, **_timm_options):
    return mmveca.load_backbone(source)


def build_dpt(source="facebook/dinov2-small", class_count=2, **options):
    return smp.DPT("tu-veca", source=source, classes=class_count, **options).train()
