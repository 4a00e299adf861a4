"""`zoo.convert`: import of a third-party checkpoint as a classifier."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from zoo.classifier.graft import add_attention
from zoo.classifier.model import Classifier
from zoo.networks import architectures
from zoo.utils.files import PathLike
from zoo.weights.importers.convert import import_checkpoint
from zoo.weights.state_dict import check_state_dict, split_added_weights


def convert(
    file: PathLike,
    attention: str | None = None,
    labels: Sequence[str] | None = None,
    architecture: str | None = None,
    **preprocessing: Any,
) -> Classifier:
    """Import a third-party checkpoint as exactly the network that it contains.

    Args:
        file: The checkpoint's path. No code in the file is executed.
        attention: The attention block to graft onto a plain network, such as "dca_se".
        labels: The class names, in output order.
        architecture: The network's name in its source library, if the file does not identify it; or the
            `name.tag` of a publisher's checkpoint that was downloaded by hand.
        preprocessing: Fields of `zoo.Preprocessing` that override the source library's defaults.

    Returns:
        A classifier on the CPU, in eval mode.

    Raises:
        ZooError: The file is unreadable, its network cannot be reproduced exactly, or an argument does not match it.
    """
    spec, weights = import_checkpoint(Path(file).expanduser(), architecture)
    check_state_dict(split_added_weights(weights)[0], spec.build_meta_network())
    if attention and attention != architectures.get_architecture(spec.architecture).block:
        spec, weights = add_attention(spec, weights, attention)
    spec = replace(spec, preprocessing=replace(spec.preprocessing, **preprocessing))
    model = Classifier.from_weights(spec, weights)
    if labels is not None:
        model.labels = list(labels)
    return model
