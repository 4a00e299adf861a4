"""The rows of a comparison: models with arguments, written as calls such as `se_resnet18(reduction=4)`."""

import ast
import hashlib
import re
from dataclasses import dataclass, field
from typing import Any

from zoo.classifier.factory import load_spec_and_weights
from zoo.networks import architectures
from zoo.utils.errors import ZooError
from zoo.weights import manifest, resolver
from zoo.weights.spec import MODEL_OPTIONS

_CALL_PATTERN = re.compile(r"(?P<model>.+?)\s*\((?P<arguments>\s*\w+\s*=.*)\)", re.DOTALL)
_MAX_ARGUMENTS_LENGTH, _MAX_SLUG_LENGTH = 1000, 100


@dataclass(frozen=True)
class Variant:
    """A model and the arguments that it is built with.

    Attributes:
        label: The row's name: `model`, followed by its options in a canonical form.
        model: A model name, a saved model directory or a Hub repository.
        options: Arguments of `zoo.load`.
        seeds: The number of runs, or None for the comparison's.
    """

    label: str
    model: str = field(compare=False)
    options: dict[str, Any] = field(default_factory=dict, compare=False)
    seeds: int | None = field(default=None, compare=False)

    @property
    def slug(self) -> str:
        """A directory name that is unique to `label`."""
        slug = re.sub(r"[^\w.=]+", "-", self.label).strip("-.")[-_MAX_SLUG_LENGTH:]
        return slug if slug == self.label else f"{slug}-{hashlib.sha256(self.label.encode()).hexdigest()[:6]}"


def parse_variant(text: str) -> Variant:
    """Parse a model with optional keyword arguments. An argument that is not a model option goes to the block.

    Raises:
        ZooError: If an argument is not a literal, or the model does not accept it.
    """
    match = _CALL_PATTERN.fullmatch(text)
    model, arguments = (match["model"], _parse_arguments(match["arguments"], text)) if match else (text, {})
    seeds = arguments.pop("seeds", None)
    if seeds is not None and (type(seeds) is not int or seeds < 1):
        raise ZooError(f"seeds must be 1 or more in {text}.")
    label = f"{model}({', '.join(f'{name}={arguments[name]!r}' for name in sorted(arguments))})" if arguments else model
    options = {name: arguments.pop(name) for name in MODEL_OPTIONS if name in arguments}
    if arguments:
        options["attention_args"] = options.get("attention_args", {}) | arguments
    spec = load_spec_and_weights(model, pretrained=False, options=options)[0]
    if "attention_args" in options and not architectures.get_architecture(spec.architecture).block:
        raise ZooError(f"{model} has no attention block to take {options['attention_args']}.")
    spec.build_meta_network()  # Fail before any other model has trained.
    return Variant(label, model, options, seeds)


def _parse_arguments(arguments: str, text: str) -> dict[str, Any]:
    """Parse the keyword `arguments` of the variant `text`, without evaluating any code."""
    if len(arguments) > _MAX_ARGUMENTS_LENGTH:
        raise ZooError(f"A model's arguments may have {_MAX_ARGUMENTS_LENGTH} characters, not {len(arguments)}.")
    try:
        call: Any = ast.parse(f"call({arguments})", mode="eval").body
        return {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (SyntaxError, ValueError, AttributeError) as error:
        raise ZooError(
            f"The arguments in {text} must be Python literals, as in se_resnet18(reduction=4, attention_stages=[3, 4])."
        ) from error


def find_default_baseline(variant: Variant) -> Variant:
    """Return the parent weights of a graft, or else the plain architecture with its default weights."""
    spec = load_spec_and_weights(variant.model, pretrained=False)[0]
    name = architectures.get_architecture(spec.architecture).parent
    if resolver.is_model_name(variant.model):
        entry = resolver.resolve_entry(variant.model)
        if entry.attention != "trained" and resolver.resolve_entry(name).repository != entry.repository:
            name = f"{name}.{entry.name.partition('.')[2].removeprefix(manifest.GRAFT_TAG_PREFIX)}"
    return Variant(name, name)
