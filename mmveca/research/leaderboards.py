"""The benchmarks, and scores that others have published on them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Leaderboard:
    """A benchmark's config, protocol and published scores.

    Attributes:
        image_counts: The sizes of the official training and validation sets.
        published: The model, the score as quoted, and the source of each published row.
        scale: The factor from the evaluator's unit to percent.
        from_scratch: Whether the published models were trained without other data or a teacher.
        data_directory: A probe's data, relative to `--data-root`.
        alternative_image_counts: The sizes of the same sets as another tool prepares them.
        deviations: How the shipped config differs from the published protocol.
    """

    config: str
    image_counts: tuple[int, int]
    metrics: tuple[str, ...]
    protocol: str
    published: tuple[tuple[str, str, str], ...]
    scale: float = 1.0
    from_scratch: bool = False
    data_directory: str = ""
    alternative_image_counts: tuple[int, int] | None = None
    deviations: tuple[str, ...] = ()


SECOND_HAND = "a second-hand report, not checked against its source"
LEADERBOARDS = {
    "ade20k": Leaderboard(
        "upernet_veca_b_ade20k.py",
        (20_210, 2_000),
        ("mIoU",),
        "short side 512, sliding window 512 / 341; multi-scale is 0.5 to 1.75 of that, with flips",
        (
            ("DeiT-B", "45.36, multi-scale 47.16", "open-mmlab/mmsegmentation"),
            ("Swin-B", "47.99, multi-scale 49.57", "open-mmlab/mmsegmentation"),
            ("MAE-B", "48.13, multi-scale 48.70", "open-mmlab/mmsegmentation"),
            ("ViT-Adapter-B (DeiT)", "48.8, multi-scale 49.7", "czczup/ViT-Adapter"),
            ("VMamba-B", "51.0, multi-scale 51.6", "MzeroMiko/VMamba"),
            ("EVA-02-B (60k steps of 32)", "55.3", "baaivision/EVA"),
            ("Mask2Former on Swin-T", "48.7", "open-mmlab/mmsegmentation"),
            ("Mask2Former on Swin-B (ImageNet-22k, 640 px)", "53.9", "open-mmlab/mmsegmentation"),
            ("Mask2Former on Swin-L (ImageNet-22k, 640 px)", "56.0", "open-mmlab/mmsegmentation"),
            ("ViT-Split-S (frozen DINOv2, 40k steps)", "51.6", "JackYFL/ViT-Split"),
            ("ViT-Split-B (frozen DINOv2, 40k steps)", "55.7", "JackYFL/ViT-Split"),
            ("ViT-Split-L (frozen DINOv2, 40k steps)", "58.2", "JackYFL/ViT-Split"),
            ("EoMT-L (DINOv2, 39k steps)", "58.4", "tue-mps/eomt"),
            ("UperNet on DINOv2-B", "54.8", SECOND_HAND),
            ("UperNet on DINOv2-L", "57.1", SECOND_HAND),
        ),
    ),
    "coco": Leaderboard(
        "mask_rcnn_veca_b_coco.py",
        (118_287, 5_000),
        ("coco/bbox_mAP", "coco/segm_mAP"),
        "val2017, one scale, one image a batch, pycocotools",
        (
            ("Swin-B, 1x", "46.9 / 42.3", "MzeroMiko/VMamba"),
            ("VMamba-B, 1x", "49.2 / 44.1", "MzeroMiko/VMamba"),
            ("plain DeiT-B, 3x", "45.8 / 41.3", "czczup/ViT-Adapter"),
            ("ViTDet-B (MAE), 100 epochs", "51.6 / 45.9", "facebookresearch/detectron2"),
            ("ViT-Adapter-B (DINOv2), 3x", "54.1 / 47.8", "czczup/ViT-Adapter"),
            ("ViT-Split-B (frozen DINOv2), 1x", "51.8 / 45.4", "JackYFL/ViT-Split"),
        ),
        scale=100.0,
    ),
    "in1k": Leaderboard(
        "veca_b_in1k.py",
        (1_281_167, 50_000),
        ("accuracy/top1",),
        "short side 256, centre crop 224, averaged (EMA) weights",
        (
            ("DeiT-B", "81.79", "open-mmlab/mmpretrain"),
            ("Swin-B", "83.42", "open-mmlab/mmpretrain"),
            ("BiFormer-B", "84.3", "BiFormer's README"),
            ("MaxViT-B", "84.88", "huggingface/pytorch-image-models"),
        ),
        from_scratch=True,
    ),
}

PAPER_SOURCE = "summaries of the paper's first version, second-hand and not checked against it"


def _build_probe_leaderboard(
    name: str,
    image_counts: tuple[int, int],
    metric: str,
    data_directory: str,
    *quoted_scores: str,
    **fields: Any,
) -> Leaderboard:
    """Describe a linear probe. `quoted_scores` are DINOv3-B's, and VECA-B's at 64 and 8 cores."""
    models = ("DINOv3-B", "64", "8")
    published = tuple(
        (model, score, PAPER_SOURCE) for model, score in zip(models, quoted_scores, strict=False)
    )
    return Leaderboard(
        f"linear_veca_{name}.py",
        image_counts,
        (metric,),
        "a linear probe on the frozen backbone",
        published,
        data_directory=data_directory,
        **fields,
    )


PROBES = {
    "imagenet": _build_probe_leaderboard(
        "b_in1k",
        (1_281_167, 50_000),
        "accuracy/top1",
        "imagenet",
        "83.56",
        "81.93",
        "79.99",
        deviations=("the protocol is mmveca's own, 10 epochs of AdamW, and not the paper's",),
    ),
    "ade20k": _build_probe_leaderboard(
        "b_ade20k", (20_210, 2_000), "mIoU", "ade/ADEChallengeData2016"
    ),
    "context": _build_probe_leaderboard(
        "b_context",
        (4_998, 5_105),
        "mIoU",
        "VOCdevkit/VOC2010",
        "57.74",
        "57.46",
        "53.30",
        alternative_image_counts=(4_996, 5_104),  # by mmseg's converter
    ),
    "voc": _build_probe_leaderboard(
        "b_voc", (10_582, 1_449), "mIoU", "VOCdevkit/VOC2012", "87.50", "87.07"
    ),
    "nyu": _build_probe_leaderboard(
        "b_nyu",
        (24_231, 654),
        "rmse",
        "nyu",
        "0.3684",
        "0.3705",
        deviations=("DINOv3's protocol also rotates the images and varies their gamma",),
    ),
    # These two are small enough for a CPU. The paper does not report them.
    "camvid": _build_probe_leaderboard("s_camvid", (0, 0), "mIoU", "camvid"),
    "imagenette": _build_probe_leaderboard("s_imagenette", (0, 0), "accuracy/top1", "imagenette"),
}
