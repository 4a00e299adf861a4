"""Publishing of a model: the merge of its card with the edits in a saved directory and on the Hub, and the upload."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from zoo.utils.errors import ZooError
from zoo.utils.files import format_json
from zoo.weights import model_card
from zoo.weights.card_merge import Card, merge_cards
from zoo.weights.licenses import relicense_spec
from zoo.weights.serialization import CARD_FILE, CONFIG_FILE, read_matching_card, serialize_model
from zoo.weights.spec import ModelSpec
from zoo.weights.state_dict import Weights

_UPLOADED_KEYS = "uploaded_card"
"""The field of config.json's `zoo` section with the keys of the user's entries in the last card that was uploaded."""


@dataclass(frozen=True)
class UploadResult:
    """The result of `Classifier.push_to_hub`.

    Attributes:
        repository: The Hub repository, as `user/name`.
        commit: The commit hash, or None for a dry run.
        files: The content of each file of the commit, by file name.
    """

    repository: str
    commit: str | None
    files: dict[str, bytes] = field(repr=False)


class Release:
    """A serialized model with the user's card and license, for one Hub repository.

    Args:
        repository: The Hub repository, as `user/name`.
        spec: The model's description.
        weights: The weights, as `gather_weights` returns them.
        card: The text of the user's model card, or None for that of a saved copy of the model.
        directories: Where the model may be saved.
        license: A license identifier that overrides those of the cards, or None.

    Raises:
        ZooError: `card` is invalid, or `weights` do not match `spec`.
    """

    def __init__(
        self,
        repository: str,
        spec: ModelSpec,
        weights: Weights,
        card: str | None,
        directories: Iterable[Path],
        license: str | None,
    ) -> None:
        self.repository, self.spec, self.license = repository, spec, license
        self.files = serialize_model(spec, weights)
        if card is None:
            card = next(filter(None, (read_matching_card(path, self.files[CONFIG_FILE]) for path in directories)), "")
        self.local_card = _parse_valid_card(card, "The model card")

    def build_files(self, remote_files: dict[str, bytes]) -> dict[str, bytes]:
        """Return the files to commit, given the README.md and config.json that the repository has, if any.

        Raises:
            ZooError: The repository's card is invalid, or the license conflicts with that of the pretrained weights.
        """
        remote_text = remote_files.get(CARD_FILE, b"").decode(errors="surrogateescape")
        remote_card = _parse_valid_card(remote_text, f"The model card of {self.repository}")
        uploaded_keys = _read_uploaded_keys(remote_files) if remote_card.body.strip() else set()
        spec = relicense_spec(self.spec, *self._select_license(remote_card, uploaded_keys))
        generated = Card.parse(self.files[CARD_FILE].decode())
        published = model_card.set_reference(generated, self.repository)
        card = model_card.refresh_card(remote_card, published, spec.license)
        if model_card.is_edited(self.local_card):
            local_card = model_card.refresh_card(self.local_card, generated, spec.license)
            local_card = model_card.set_reference(local_card, self.repository)
            card = merge_cards(local_card, card, (card.state_keys or set()) | uploaded_keys)
            generated_keys = model_card.set_license_line(published, spec.license).keys
            card, uploaded_keys = card.set_state_keys(generated_keys), local_card.keys - generated_keys
            if self.license:  # It overrides the card's license for this push only.
                uploaded_keys -= local_card.get_items("license").keys()
        config = json.loads(self.files[CONFIG_FILE])
        config["zoo"] |= {"license": spec.license, "base_license": spec.base_license}
        config["zoo"][_UPLOADED_KEYS] = sorted(uploaded_keys)
        card_text = model_card.set_license(card, spec.license).format()
        return self.files | {CARD_FILE: card_text.encode(), CONFIG_FILE: format_json(config).encode()}

    def _select_license(self, remote_card: Card, uploaded_keys: set[str]) -> tuple[str | None, str]:
        """Return the license that the user chose last, or None, and a description of where it was set."""
        if self.license:
            return self.license, "the license argument"
        local, remote = map(model_card.get_chosen_license, (self.local_card, remote_card))
        if remote and (not local or self.local_card.get_items("license").keys() <= uploaded_keys):
            return remote, f"in the card of {self.repository} on the Hub"
        return local, "in your model card"


def _parse_valid_card(text: str, description: str) -> Card:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line_number = text.count("\n", 0, error.start) + 1
        raise ZooError(f"{description} is not valid UTF-8 on line {line_number}. Save it as UTF-8.") from None
    (card := Card.parse(text)).check_metadata(description)
    return card


def _read_uploaded_keys(remote_files: dict[str, bytes]) -> set[str]:
    with suppress(KeyError, TypeError, ValueError):  # The repository may hold another library's model.
        return set(map(str, json.loads(remote_files[CONFIG_FILE])["zoo"][_UPLOADED_KEYS]))
    return set()
