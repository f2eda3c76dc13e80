"""Detection by slices, and the merging of objects that several slices see."""

from itertools import product
from pathlib import Path

import numpy as np
import pytest
from convergence import IMAGE_SIZE, TRIANGLE_COLORS, draw_triangles
from PIL import Image, ImageDraw
from pycocotools.mask import decode
from support import STORED_FILES, one_stack, read_json, run_command, save_image

from mmveca.data.pixels.raster import Window
from mmveca.inference.instance_merging import DetectedInstance, merge_instances
from mmveca.inference.sliced_detection import encode_mask
from mmveca.inference.tiling import compute_window_grid


def detect_with_oracle(object_masks, slice_size, *, has_masks=True, draw_score=lambda: 0.9):
    """Merge what a perfect detector sees of the `[H, W]` masks, in slices that overlap by 25%."""
    image_size = object_masks[0].shape
    grid = compute_window_grid(image_size, [slice_size] * 2, [slice_size * 3 // 4] * 2)
    slices = {}
    detections = {}
    for row_index, row in enumerate(grid):
        for column_index, window in enumerate(row):
            slices[row_index, column_index] = window
            for object_mask in object_masks:
                visible = object_mask[window.slices]
                if not visible.any():
                    continue
                x1, y1, x2, y2 = Image.fromarray(visible).getbbox()
                box = np.array([x1, y1, x2, y2]) + (window.left, window.top) * 2
                mask = visible[y1:y2, x1:x2] if has_masks else None
                origin = (window.left + x1, window.top + y1)
                instance = DetectedInstance(box, draw_score(), 0, mask, origin)
                detections.setdefault((row_index, column_index), []).append(instance)
    return merge_instances(detections, slices, Window(0, 0, *image_size))


def draw_line_mask(*points):
    image = Image.new("1", (640, 640))
    ImageDraw.Draw(image).line(points, fill=1, width=7)
    return np.asarray(image)


@pytest.mark.parametrize("seed", range(5))
def test_merging_recovers_each_rectangle_exactly_once(seed):
    """The rectangles range from much smaller than the overlap to much larger than a slice."""
    rng = np.random.default_rng(seed)
    object_ids = np.zeros((400, 500), int)
    for object_id in range(1, 60):
        size = rng.integers(5, 250 if object_id < 6 else 40, 2)
        region = Window(*rng.integers(0, np.subtract(object_ids.shape, size)), *size).slices
        if not object_ids[region].any():
            object_ids[region] = object_id
    masks = [object_ids == object_id for object_id in np.unique(object_ids)[1:]]
    instances = detect_with_oracle(masks, 100, draw_score=rng.random)
    actual = sorted(decode(encode_mask(instance, 400, 500)).tobytes() for instance in instances)
    assert actual == sorted(mask.astype(np.uint8).tobytes() for mask in masks)


@one_stack
@pytest.mark.parametrize("has_masks", [True, False])
def test_merging_recovers_thin_objects_at_any_offset(has_masks):
    bar = np.asarray(Image.open(STORED_FILES / "cases" / "rasters" / "diagonal_bar.png")) > 0
    for y, x in product(range(0, 96, 16), repeat=2):
        shifted_bar = np.pad(bar, ((y, 128 - y), (x, 128 - x)))
        masks = [
            shifted_bar,
            shifted_bar[::-1],
            draw_line_mask(x + 9, y + 20, 600, 300),
            draw_line_mask(x + 9, 600, 200, y),
        ]
        for mask in masks:
            (instance,) = detect_with_oracle([mask], 128, has_masks=has_masks)
            assert instance.box.tolist() == list(Image.fromarray(mask).getbbox())
            if has_masks:
                assert instance.mask.sum() == mask.sum()
        parallel_lines = [draw_line_mask(x, y + gap, 500 + x, y + 400 + gap) for gap in (0, 45)]
        assert len(detect_with_oracle(parallel_lines, 128, has_masks=has_masks)) == 2


def test_detector_finds_objects_across_slice_borders_and_keeps_its_score(converged_run):
    config, checkpoint, scores, _ = converged_run("detection")
    samples = [draw_triangles(index, [list(TRIANGLE_COLORS)[index % 3]]) for index in range(6)]
    save_image(np.hstack([image for image, _ in samples]), Path("a.png"))
    flags = ["--native", "--geojson", "--min-score", 0.5, "--out-dir", "out"]
    flags += ["--cfg-options", "model.test_cfg.rcnn.nms.iou_threshold=0.1"]  # within one slice
    run_command("infer", config, checkpoint, "a.png", *flags)

    objects = read_json("out/results.json")["results"][0]["objects"]
    objects.sort(key=lambda entry: entry["box"][0])
    assert [entry["label"] for entry in objects] == [0, 1, 2] * 2
    for index, entry in enumerate(objects):
        _, (annotation,) = samples[index]
        x, y, width, height = annotation["bbox"]
        x += index * IMAGE_SIZE
        assert np.abs(np.subtract(entry["box"], [x, y, x + width, y + height])).max() < 8
        assert max(entry["mask"]["size"]) < 40
        assert entry["mask_origin"] == pytest.approx(entry["box"][:2], abs=1.01)
    assert len(read_json("out/polygons/a.png.geojson")["features"]) == 6

    run_command("test", config, checkpoint, "--native", "--work-dir", "run", "--out", "scores.json")
    assert read_json("scores.json") == pytest.approx(scores, abs=0.002)
