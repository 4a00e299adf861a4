"""The `ModelSpec` of a manifest entry. It is apart from the manifest, which must not import torch."""

from zoo.data.labels import get_pretrained_labels
from zoo.data.preprocessing import Preprocessing
from zoo.weights import manifest
from zoo.weights.licenses import is_custom_license
from zoo.weights.manifest import ManifestEntry
from zoo.weights.spec import ModelSpec


def build_spec(entry: ManifestEntry) -> ModelSpec:
    """Build the spec of the pretrained model that `entry` describes."""
    is_custom = not entry.is_pinned and is_custom_license(entry.license)
    return ModelSpec(
        entry.architecture,
        tuple(manifest.load_label_sets()[entry.label_set]) if entry.label_set else get_pretrained_labels(entry.classes),
        Preprocessing(**entry.preprocessing),
        entry.options,
        provenance="pretrained",
        base_model=entry.repository or None,
        license="other" if is_custom else entry.license,
        base_license=entry.license if is_custom else None,
    )
