"""Detection of near-duplicate images, by two perceptual hashes and by identical labels."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations

import cv2
import imagehash
import numpy as np
from PIL import Image

from mmveca.config_tree import Options
from mmveca.data.labels.coco import is_coco_file
from mmveca.data.labels.polygon_files import PolygonSelection, is_polygon_file, read_polygon_file
from mmveca.data.labels.voc import read_voc_file
from mmveca.data.labels.yolo import read_objects
from mmveca.data.pixels.opening import list_slice_suffixes, open_image
from mmveca.data.pixels.raster import Raster
from mmveca.data.pixels.reading_options import ReadingOptions

HASH_SIZE = 16  # This gives 256 bits. With the usual 64, similar but distinct images would collide.
HASH_BITS = HASH_SIZE**2
THUMBNAIL_SIZE = 4 * HASH_SIZE
# The Hamming distance between duplicates, for the plain and for the contrast-normalized hash.
# Unrelated images differ in about 128 bits.
MAX_DIFFERING_BITS = (36, 56)
CONTRAST_SIGMA = 3  # In pixels of the thumbnail.
# To keep the time linear, an image is compared with this many predecessors, and beyond those only
# with the latest images whose hash equals its own in a whole band.
MAX_PREDECESSORS = 2048
MAX_BAND_MATCHES = 64
BAND_BYTES = 2
MAX_PAIRS_PER_IMAGE = 64  # This suffices to connect a group of any number of duplicates.
MAX_LABEL_COPIES = 16  # Labels that more images share are a template, as from a fixed camera.
Pair = tuple[int, int]


def find_middle_slice(path: str, pages: str | None) -> str:
    """Return the suffix that selects the middle slice of a stack. It is empty for a plain image."""
    suffixes = list_slice_suffixes(path, pages)
    return suffixes[len(suffixes) // 2]


def compute_hashes(raster: Raster) -> np.ndarray:
    """Return `[2, 8, bytes]`: both hashes of the image's eight rotations and reflections."""
    size = (min(THUMBNAIL_SIZE, raster.height), min(THUMBNAIL_SIZE, raster.width))
    thumbnail = raster.read(raster.data_bands[:3], raster.full_window, size)
    gray = thumbnail.astype(float).mean(axis=0).filled(0)
    return np.stack([_hash_views(gray), _hash_views(_normalize_contrast(gray))])


def _normalize_contrast(gray: np.ndarray) -> np.ndarray:
    """High-pass filter `gray` and divide it by its local contrast, to cancel exposure and shade."""
    detail = gray - cv2.GaussianBlur(gray, (0, 0), CONTRAST_SIGMA)
    contrast = np.sqrt(cv2.GaussianBlur(detail**2, (0, 0), CONTRAST_SIGMA))
    return detail / (contrast + (0.1 * contrast.mean() or 1))


def _hash_views(gray: np.ndarray) -> np.ndarray:
    """Return the `[8, bytes]` perceptual hashes of all rotations and reflections of `gray`."""
    gray = (255 * (gray - gray.min()) / (np.ptp(gray) or 1)).astype(np.uint8)
    hashes = []
    for reflection in (gray, gray.T):
        for rotation_count in range(4):
            view = Image.fromarray(np.rot90(reflection, rotation_count))
            hashes.append(imagehash.phash(view, HASH_SIZE).hash.ravel())
    return np.packbits(hashes, axis=1)


def find_similar_pairs(hashes: np.ndarray) -> list[Pair]:
    """Return the index pairs that either hash matches. `hashes` is `[images, 2, 8, bytes]`."""
    pairs: set[Pair] = set()
    for hash_index, max_bits in enumerate(MAX_DIFFERING_BITS):
        pairs.update(_match_hashes(hashes[:, hash_index], max_bits))
    return sorted(pairs)


def _match_hashes(hashes: np.ndarray, max_bits: int) -> Iterator[Pair]:
    """Yield the pairs within `max_bits` in any view. `hashes` is `[images, 8, bytes]`."""
    signs = _convert_to_signs(hashes[:, 0])
    # A band's key is its bits, with its position in the hash above them.
    band_keys = np.ascontiguousarray(hashes).view(f"u{BAND_BYTES}").astype(np.int64)
    band_keys += np.arange(band_keys.shape[2]) << (8 * BAND_BYTES)
    indices_by_key: dict[int, list[int]] = defaultdict(list)
    for index, view_keys in enumerate(band_keys):
        start = max(index - MAX_PREDECESSORS, 0)
        band_matches: set[int] = set()
        for key in view_keys.ravel().tolist():
            band_matches.update(indices_by_key.get(key, [])[-MAX_BAND_MATCHES:])
        distant_indices = sorted(other for other in band_matches if other < start)

        view_signs = _convert_to_signs(hashes[index]).T
        products = np.concatenate(
            [signs[distant_indices] @ view_signs, signs[start:index] @ view_signs]
        )
        candidates = np.r_[distant_indices, start:index].astype(int)
        matches = candidates[products.max(axis=1) >= HASH_BITS - 2 * max_bits]
        for other in matches[:MAX_PAIRS_PER_IMAGE].tolist():
            yield other, index
        for key in view_keys[0].tolist():
            indices_by_key[key].append(index)


def _convert_to_signs(hashes: np.ndarray) -> np.ndarray:
    """Return the bits as -1 and 1, so that a dot product is `HASH_BITS - 2 * distance`."""
    return 2 * np.unpackbits(hashes, axis=-1).astype(np.float32) - 1


def find_equal_label_pairs(label_paths: Sequence[str], options: Options) -> list[Pair]:
    """Return the index pairs whose labels are identical, and neither blank nor a template."""
    reading = ReadingOptions.from_config(options)
    digests = {path: _digest_labels(path, reading) for path in set(label_paths)}
    indices_by_digest = defaultdict(list)
    for index, path in enumerate(label_paths):
        if digests[path] is not None:
            indices_by_digest[digests[path]].append(index)
    max_copies = min(MAX_LABEL_COPIES, len(label_paths) / 2)
    pairs: list[Pair] = []
    for indices in indices_by_digest.values():
        if len(indices) <= max_copies:
            pairs += combinations(indices, 2)
    return pairs


def _digest_labels(path: str, reading: ReadingOptions) -> bytes | None:
    if is_coco_file(path):  # It labels many images.
        return None
    if path.lower().endswith(".xml"):
        return _digest_parts([repr(item).encode() for item in read_voc_file(path).objects])
    if path.lower().endswith(".txt"):
        outlines = [
            item.box if item.polygon is None else item.polygon for item in read_objects(path)
        ]
        return _digest_parts([outline.tobytes() for outline in outlines])
    if is_polygon_file(path):
        return _digest_polygons(path, reading)
    return _digest_mask(path, reading)


def _digest_polygons(path: str, reading: ReadingOptions) -> bytes | None:
    """Return a digest of the geometry, or None unless the file has polygons of a single image."""
    polygons = read_polygon_file(path, PolygonSelection.from_options(reading))
    if polygons.images is not None or polygons.units != "pixels":
        return None
    return _digest_parts([shape.wkb for shape in polygons.shapes if shape is not None])


def _digest_parts(parts: Sequence[bytes]) -> bytes | None:
    if not parts:
        return None
    return hashlib.sha256(b"".join(parts)).digest()


def _digest_mask(path: str, reading: ReadingOptions) -> bytes | None:
    """Return a digest of the stored values, or None if the mask is blank."""
    digest = hashlib.sha256()
    is_blank = True
    with open_image(path + find_middle_slice(path, reading.image_pages), indices=True) as mask:
        for window in mask.sample_windows():
            values = mask.read_raw(mask.data_bands, window)
            digest.update(repr(window).encode() + values.tobytes())
            is_blank &= bool((values == values[:, :1, :1]).all())
    if is_blank:
        return None
    return digest.digest()
