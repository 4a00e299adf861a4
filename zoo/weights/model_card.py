"""The model card (README.md) of a saved or published model: its generation, and its update after a user's edits."""

import hashlib
import json
import re
from dataclasses import replace
from importlib.metadata import distributions
from urllib.parse import urlsplit

from huggingface_hub import EvalResult, ModelCard, ModelCardData

from zoo.networks.architectures import FAMILIES, find_architecture
from zoo.tasks.metrics import METRIC_SPECS
from zoo.weights.card_merge import MODEL_NAME_FIELD, RESULTS_FIELD, STATE_COMMENT, Card, merge_cards
from zoo.weights.licenses import get_license_metadata
from zoo.weights.spec import UNKNOWN_LICENSE, ModelSpec

_PACKAGE, _DATASET_NAME = "attention-zoo", "The model's own data"
_LOCAL_REFERENCE = re.compile(
    r'(?:(?<=load\(")|(?<=from_pretrained\(")|(?<=hf-hub:))\.(?=")|(?<=zoo export )\.(?= )|path/to/this/folder'
)
"""Matches the model's directory in the usage example. Formats 1 to 3 have the last form."""
_DIGEST_COMMENT = re.compile(r"<!-- zoo card (\w+) -->\n?\Z")
"""Ends a card of formats 1 to 3, with a hash of the generated text."""
_SUMMARY = re.compile(
    r"An? (image|extractor|multi-label) .*\. (It is a plain network, without attention|Its attention is \*\*trained\*\*"
    r"|It is \*\*untrained\*\*: .* are random|Its attention is \*\*neutral\*\*: .* until it is fine-tuned)\."
)
_GENERATED_PATTERNS = (
    _SUMMARY.pattern,
    r"\*\*This model has failed: .* it\.\*\*",
    r"- (Base model|Licence|Licence of the pretrained weights): (none recorded|not stated|\S+)",
    r"- Input: \S+ px, \w+",
    r"With the `attention-zoo` package installed:",
    r'```python\nimport zoo\n\n(#.*\n)?model = .*\nprint\(model.*"photo\.jpg".*\n```',
    r"- .* on \d+ (validation|test) images(; .*)?\.",
    r"These are splits of .*(epoch|thresholds|chance|like that)\.",
    r"No accuracy has been recorded for these weights\.",
    r"## (Classes|Tags|Measurements|Regression targets)",
    r'```json\n\[(\n ".*)*\n?\]\n```',
    r"<!-- zoo card.*",
)
"""The generated text of a card that lists no keys: one of formats 1 to 3, or one whose state comment was deleted."""
_SPLIT_NAMES = {"val": "validation", "test": "test"}
_TASK_SUMMARIES = {
    "single": "An image classifier for {} classes.",
    "multi": "A multi-label image classifier with an independent probability for each of {} labels.",
    "regression": "An image regression model that predicts in the units of its targets. Target columns: {}.",
}
_EXTRACTOR_SUMMARY = "An extractor of image features."
_ATTENTION_SUMMARIES = {
    "none": "It is a plain network, without attention.",
    "trained": "Its attention is **trained**.",
    "untrained": "It is **untrained**: its weights, attention included, are random.",
    "neutral": "Its attention is **neutral**: it computes what its plain "
    "parent does, and its accuracy owes nothing to attention until it is fine-tuned.",
}
_TEMPLATE = """---
{{ card_data }}
---

# {{ spec.architecture }}

{{ summary }} {{ attention }}
{% if failure %}
**This model has failed: {{ failure }}. Do not rely on it.**
{% endif %}
- Base model: {{ spec.base_model or "none recorded" }}
- Licence: {{ license }}
{%- if base_license %}
- Licence of the pretrained weights: {{ base_license }}
{%- endif %}
- Input: {{ spec.preprocessing.size_label }}, {{ spec.preprocessing.resize }}

## Use

{% if source_url -%}
Install the package, with Python 3.14 or later:
{%- else -%}
The `attention-zoo` package is not on PyPI. Install it in a checkout of its source, with Python 3.14 or later:
{%- endif %}

```sh
pip install {{ '"git+%s"' % source_url if source_url else "." }}
```

```python
{{ "from matplotlib.cbook import get_sample_data" if takes_photos else "import numpy as np" }}

import zoo
{%- if block_module %}
import {{ block_module }}  # The author's code, which calls zoo.register_block. It is not in this repository.
{%- endif %}

{% if spec.forward_of -%}
# It was saved by a subclass of zoo.Classifier with its own `forward`, whose code you need.
model = TheSubclass.from_pretrained(".")
{% else -%}
model = zoo.load(".")  # A Hub repository, or the model's directory.
{% endif -%}
{% if takes_photos -%}
image = get_sample_data("grace_hopper.jpg", asfileobj=False)
{%- else -%}
image = np.zeros((64, 64, {{ spec.preprocessing.num_channels }}), np.uint8)
{%- endif %}  # Or the path of your image.
print(model.{{ "predict" if spec.labels else "embed" }}([image]))
```
{% if spec.detector_sha256 %}
Each prediction has an `ood_score`, and `is_ood` flags an image that is unlike the training images.
{% endif %}
{% if loads_in_timm -%}
timm loads the network without that package. It returns the logits, features or regression values only.
{%- if spec.thresholds %} The decision thresholds are in config.json.{% endif %}
{%- if has_intensity_scale %} Scale images of over 8 bits by `zoo.preprocessing` in config.json first.{% endif %}

```py
import timm

net = timm.create_model("local-dir:.", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(net))
labels = net.pretrained_cfg["label_names"]
```
{%- elif spec.forward_of or spec.block_module or has_intensity_scale -%}
timm alone cannot load this model. \
`zoo.export(model, "model.onnx"{{ "" if has_intensity_scale else ", standalone=True" }})` \
writes a file that needs only ONNX Runtime.
{%- else -%}
timm alone cannot load this model. To deploy it without the package, write a standalone file, which includes the \
preprocessing and needs only ONNX Runtime or OpenVINO. Install the package with its `onnx` extra, and run:

```sh
zoo export . --out model.onnx --standalone
```
{%- endif %}

## Accuracy

{% for line in lines -%}
- {{ line }}
{% endfor -%}
{% if lines %}
These are splits of the data that it was trained on. Validation images may have chosen the epoch.
{%- if is_inconclusive %} The images are too few to show that it is better than chance.{% endif %}
{%- if spec.calibration and spec.calibration.is_applied %} Its probabilities are calibrated for data like that.
{%- endif %}
{% else -%}
No accuracy has been recorded for these weights.
{% endif %}
## {{ spec.task.noun | capitalize }}

```json
{{ labels }}
```

{{ state_comment }}

"""


def render_card(spec: ModelSpec, attention: str, is_finite: bool, loads_in_timm: bool = False) -> str:
    """Render the model card of `spec` as Markdown. Its example loads the current directory.

    Args:
        spec: The model to describe.
        attention: The result of `get_attention_status`.
        is_finite: Whether all weights are finite. If not, the card warns that the model has failed.
        loads_in_timm: Whether timm alone can load the saved files.
    """
    # The metrics are read from config.json, so only known names and float values may reach the card.
    names = (*spec.task.reported_metrics, "samples")
    metrics = {
        title: {name: float(value) for name in names if (value := spec.metrics[split].get(name)) is not None}
        for split, title in _SPLIT_NAMES.items()
        if split in spec.metrics
    }
    results = [
        EvalResult(
            task_type="image-classification",
            dataset_type="custom",
            dataset_name=_DATASET_NAME,
            dataset_split=split,
            metric_type={"top1": "accuracy"}.get(name, name),
            metric_value=values[name],
        )
        for split, values in metrics.items()
        if (name := spec.task.primary_metric) in values
    ]
    metadata = ModelCardData(
        **get_license_metadata(spec),
        base_model=spec.base_model,
        library_name=_PACKAGE,
        pipeline_tag="image-classification" if spec.labels else "image-feature-extraction",
        tags=[spec.family.name, spec.architecture, f"attention-{attention}"],
        model_name=spec.architecture if results else None,
        eval_results=results or None,
    )
    # The reason is read from config.json, so characters that could form markup are removed.
    failure = spec.failure and re.sub(r"[^\w .%()]", "", spec.failure)
    card = ModelCard.from_template(
        metadata,
        template_str=_TEMPLATE,
        spec=spec,
        attention=_ATTENTION_SUMMARIES[attention],
        failure=failure if is_finite else "its weights are not finite numbers",
        is_inconclusive=all(values.get("inconclusive") for values in spec.metrics.values()),
        license=_format_license(spec.license),
        base_license=spec.pretrained_license and _format_license(spec.pretrained_license),
        source_url=_get_source_url(),
        block_module=spec.block_module and spec.block_module.replace("__main__", "the_block_module"),
        loads_in_timm=loads_in_timm,
        has_intensity_scale=bool(spec.preprocessing.integer_scale or spec.preprocessing.float_scale),
        takes_photos=spec.preprocessing.num_channels == 3,
        state_comment=STATE_COMMENT.format(""),
        summary=_TASK_SUMMARIES[spec.task_name].format(len(spec.labels)) if spec.labels else _EXTRACTOR_SUMMARY,
        lines=[_format_metrics(split, values) for split, values in metrics.items()],
        # One JSON string per line, so that no label can close the code fence and inject markup.
        labels=json.dumps(spec.labels, indent=1, ensure_ascii=False),
    )
    parsed = Card.parse(str(card).encode(errors="backslashreplace").decode())
    return parsed.set_state_keys(parsed.keys).format()


def _format_license(license: str | None) -> str:
    return license if license and license != UNKNOWN_LICENSE else "not stated"


def _get_source_url() -> str | None:
    """Return `URL@commit`, without credentials, if the package was installed from a Git repository over HTTPS."""
    record = next((package.read_text("direct_url.json") for package in distributions(name=_PACKAGE)), None)
    match json.loads(record or "{}"):
        case {"url": url, "vcs_info": {"vcs": "git", "commit_id": commit}} if url.startswith("https://"):
            parts = urlsplit(url)
            return f"https://{parts.netloc.rpartition('@')[2]}{parts.path}@{commit}"
    return None


def _format_metrics(split: str, values: dict[str, float]) -> str:
    primary, *others = [
        f"{METRIC_SPECS[name].format_with_unit(value, 2)} {METRIC_SPECS[name].title}"
        for name, value in values.items()
        if name in METRIC_SPECS
    ] or ["No score"]
    return "; ".join([f"{primary} on {values['samples']:.0f} {split} images", *others]) + "."


def get_generated_keys(card: Card) -> set[str]:
    """Return the keys of the entries that `render_card` wrote to `card`, including any that the user then deleted."""
    if keys := card.state_keys:
        return keys
    text = card.format().replace("\r\n", "\n")
    digest = _DIGEST_COMMENT.search(text)
    if digest and digest[1] == hashlib.sha256(text[: digest.start()].encode(errors="replace")).hexdigest()[:12]:
        return card.keys
    keys = set()
    if _has_generated_body(card):
        for key, (_, block) in card.blocks.items():
            is_title = block.startswith("# ") and find_architecture(block[2:])
            if is_title or any(re.fullmatch(pattern, block) for pattern in _GENERATED_PATTERNS):
                keys.add(key)
    if card.metadata.get("library_name") == _PACKAGE:
        keys |= {*card.get_items(MODEL_NAME_FIELD), *card.get_items("pipeline_tag")}
        keys |= {key for key, name in card.get_items("base_model").items() if f"- Base model: {name}\n" in card.body}
        keys |= {key for key, tag in card.get_items("tags").items() if _is_generated_tag(str(tag))}
        keys |= {key for key, result in card.get_items(RESULTS_FIELD).items() if _DATASET_NAME in str(result)}
    return keys


def _is_generated_tag(tag: str) -> bool:
    names = (*(family.name for family in FAMILIES), *(f"attention-{status}" for status in _ATTENTION_SUMMARIES))
    return tag in names or find_architecture(tag) is not None


def _has_generated_body(card: Card) -> bool:
    return card.state_keys is not None or any(_SUMMARY.fullmatch(block) for _, block in card.blocks.values())


def is_derived(card: Card) -> bool:
    """Return whether `card` started as a generated card, and so is updated by `refresh_card`."""
    return _has_generated_body(card) or card.metadata.get("library_name") == _PACKAGE


def is_edited(card: Card) -> bool:
    """Return whether the user wrote `card`, or added, changed or deleted an entry of it."""
    return card.keys != get_generated_keys(card)


def get_chosen_license(card: Card) -> str | None:
    """Return the license that the user set in the metadata of `card`. None if it has none, or the inherited one."""
    generated_keys = get_generated_keys(card)
    return next((str(name) for key, name in card.get_items("license").items() if key not in generated_keys), None)


def refresh_card(card: Card, generated: Card, license: str | None) -> Card:
    """Replace the generated entries of `card` with those of `generated`, and keep the user's edits.

    Args:
        card: The existing card. If the user wrote all of it, it is returned unchanged.
        generated: The result of `render_card` for the model that the card must now describe.
        license: The license to name in the text, or None for that of `generated`.
    """
    if card.blocks and not is_derived(card):
        return card
    generated, base = set_license_line(generated, license), get_generated_keys(card)
    if card.blocks and not _has_generated_body(card):  # The user kept only the metadata.
        base |= generated.blocks.keys()
    # Invalid metadata is not rewritten, so it keeps its keys until the user has corrected it.
    keys = (base - card.blocks.keys()) | generated.blocks.keys() if card.error else generated.keys
    return merge_cards(card, generated, base).set_state_keys(keys)


def set_license_line(generated: Card, license: str | None) -> Card:
    """Return `generated` with `license`, if any, in its text. The metadata keeps the inherited license."""
    line = f"- Licence: {_format_license(license)}"
    body = re.sub(r"^- Licence: .*", lambda _: line, generated.body, count=1, flags=re.MULTILINE)
    return replace(generated, body=body) if license else generated


def set_license(card: Card, license: str | None) -> Card:
    """Return `card` with `license`, if any, in its metadata."""
    if not license or license in card.get_items("license").values():
        return card
    replaced_fields = ("license_name", "license_link") if card.metadata.get("license") else ()
    metadata = {field: value for field, value in card.metadata.items() if field not in replaced_fields}
    return replace(card, metadata=metadata | {"license": license})


def set_reference(card: Card, repository: str) -> Card:
    """Return `card` with an example that loads `repository` instead of the model's directory."""
    return replace(card, body=_LOCAL_REFERENCE.sub(repository, card.body.replace('"local-dir:."', '"hf-hub:."')))
