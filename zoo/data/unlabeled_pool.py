"""The pool of unlabeled images that a run may train on, which has no held-out image and no copy of one."""

from itertools import chain, compress

import numpy as np

from zoo.data.near_duplicates import match_signatures
from zoo.data.preprocessing import Preprocessing
from zoo.data.samples import Sample
from zoo.data.scan import ScannedImages, get_signatures, mark_duplicates, scan_splits
from zoo.data.splits import ValidatedSplits, is_in_groups, warn_unreadable
from zoo.utils.console import log


def build_pool(samples: list[Sample], splits: ValidatedSplits, preprocessing: Preprocessing) -> ScannedImages:
    """Scan the unlabeled `samples`, and return those that may be trained on. All ranks must call this.

    It removes the validation and test images of `splits`, their near-duplicates and the members of their groups;
    files that are repeated or are labeled training images; and images that `preprocessing` cannot read.
    """
    if not samples:
        return []
    held_out = [*splits.images.get("val", ()), *splits.images.get("test", ()), *chain(*splits.excluded.values())]
    # The search needs thumbnails, which the first scan has discarded. Without labels, no class limits a group's size.
    sources = {"pool": samples, "held_out": [sample._replace(label=None) for sample, _ in held_out]}
    scanned = mark_duplicates(scan_splits(sources, decode=True))
    reasons = [m.unreadable or (m.info and preprocessing.describe_mismatch(m.info)) for _, m in scanned["pool"]]
    warn_unreadable({sample.name: reason for sample, reason in zip(samples, reasons, strict=True) if reason})
    pool = [image for image, reason in zip(scanned["pool"], reasons, strict=True) if not reason]

    # Many copies in the pool shrink the radii of the joint search, so the radii of the first scan are tested too.
    is_held_out = is_in_groups(pool, scanned["held_out"])
    is_held_out |= match_signatures(get_signatures(pool), get_signatures(held_out))
    is_held_out |= is_in_groups(pool, list(compress(pool, is_held_out)))
    if count := np.count_nonzero(is_held_out):
        log.info("Excluded %d unlabeled images that are held out, or are copies or group members of such.", count)
    labeled_digests = {metadata.digest for _, metadata in splits.images["train"]}
    by_digest = {image.metadata.digest: image for image in compress(pool, ~is_held_out)}
    return [image for digest, image in by_digest.items() if digest not in labeled_digests]
