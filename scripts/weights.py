"""Maintain weights_manifest.json and the README table that is generated from it."""

import argparse
import json
import re
import sys
from dataclasses import asdict
from fnmatch import fnmatchcase
from itertools import product
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

import zoo
from zoo.attention import BLOCKS
from zoo.data.labels import get_imagenet_labels
from zoo.networks import architectures
from zoo.networks.cifar import CifarResNetFamily
from zoo.networks.cost import count_multiply_adds, count_parameters
from zoo.training.config_file import read_config
from zoo.utils import files
from zoo.weights import hub, manifest
from zoo.weights.entry_spec import build_spec
from zoo.weights.serialization import WEIGHTS_FILE, compute_sha256
from zoo.weights.spec import DROP_RATE_OPTIONS
from zoo.weights.state_dict import are_finite, gather_weights

Entries = dict[str, dict[str, Any]]
README_BLOCKS = ("se", "cbam", "triplet", "dca_se", "dca_cbam", "dca_triplet", "eca")
PREPROCESSING_FIELDS = ("size", "crop_pct", "interpolation", "resize", "mean", "std")


def pin_or_verify(entries: Entries, arguments: argparse.Namespace) -> bool:
    """Download and hash the Hub's pinned files (`verify`), or its unpinned ones to pin them. Return success."""
    succeeded = True
    for name, fields in entries.items():
        is_selected = "repository" in fields and (fields["sha256"] is None) == (arguments.command == "pin")
        names = (name, *(f"{block}_{name}" for block in fields.get("grafts", ())))
        patterns = (arguments.pattern, f"{arguments.pattern}.*")
        if not (is_selected and any(fnmatchcase(*pair) for pair in product(names, patterns))):
            continue
        options = hub.DownloadOptions(fields["revision"])
        try:
            path, content = hub.download_file(fields["repository"], WEIGHTS_FILE, options, fields["sha256"])
        except zoo.ZooError as error:
            print(error, file=sys.stderr)
            succeeded = False
            continue
        fields.update(revision=path.parent.name, sha256=compute_sha256(content))
        print(f"{fields['repository']}@{path.parent.name}")
    return succeeded


def compute_sizes(architecture: str, fields: dict[str, Any]) -> list[int]:
    """Return the parameter count, and the multiply-adds of the convolutions and linear layers for one image."""
    options = {"num_classes": fields.get("classes", 1000)} | fields.get("options", {})
    net = architectures.get_architecture(architecture).build_on_meta(**options).eval()
    shape = zoo.Preprocessing(**fields["preprocessing"]).shape
    return [count_parameters(net), count_multiply_adds(net, torch.empty(1, 3, *shape, device="meta"))]


def add_graft_sizes(entries: Entries, arguments: argparse.Namespace) -> bool:
    """Add the missing sizes of each entry and of the grafts of each parent on the Hub to `entries`. Return True."""
    for name in [name for name, fields in entries.items() if fields["attention"] == "neutral"]:
        del entries[name]  # Schema 1 listed grafts as entries.
    for name, fields in entries.items():
        architecture = name.partition(".")[0]
        if not fields.get("multiply_adds"):
            fields["parameters"], fields["multiply_adds"] = compute_sizes(architecture, fields)
        for block in BLOCKS if fields["attention"] == "none" and "repository" in fields else ():
            if block not in fields.setdefault("grafts", {}):
                fields["grafts"][block] = compute_sizes(f"{block}_{architecture}", fields)
    return True


def format_readme_table(entries: Entries) -> str:
    """Format the ImageNet parents in `entries` as the README's Markdown table."""
    rows = [["Parent", "Top-1", "Plain", *(f"`{block}_`" for block in README_BLOCKS)]]
    rows.append(["---"] * len(rows[0]))
    for name, fields in entries.items():
        if "grafts" in fields:
            sizes = [(fields["parameters"], fields["multiply_adds"]), *map(fields["grafts"].get, README_BLOCKS)]
            cells = [f"{p / 1e6:.1f}, {m / 1e9:.2f}" for p, m in sizes]
            rows.append([f"`{name.partition('.')[0]}`", f"{fields['accuracy']['top1']:.1f}%", *cells])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def format_manifest(entries: Entries, label_sets: dict[str, list[str]]) -> str:
    """Format `entries` and `label_sets` as the manifest's JSON, with one line per field."""
    blocks = (
        f'    "{name}": {{\n'
        + ",\n".join(f'      "{key}": {json.dumps(value)}' for key, value in fields.items())
        + "\n    }"
        for name, fields in entries.items()
    )
    weights = ",\n".join(blocks)
    version = f'"schema_version": {manifest.SCHEMA_VERSION}'
    labels = ",\n".join(f'    "{name}": {json.dumps(names)}' for name, names in label_sets.items())
    return f'{{\n  {version},\n  "label_sets": {{\n{labels}\n  }},\n  "weights": {{\n{weights}\n  }}\n}}\n'


def publish_run(entries: Entries, arguments: argparse.Namespace) -> bool:
    """Push a run to a public Hub repository, and add its pinned entry to `entries`. Return True."""
    model = zoo.load(arguments.run)
    spec = model.spec
    name = f"{spec.architecture}.{arguments.tag}"
    if name in entries:
        raise zoo.ZooError(f"{name} is already in the manifest. Choose another tag.")
    if spec.labels != get_imagenet_labels() or "val" not in spec.metrics or model.attention == "neutral":
        raise zoo.ZooError("The manifest accepts only finished runs on the 1,000 ImageNet classes.")
    if spec.options.keys() - DROP_RATE_OPTIONS:
        raise zoo.ZooError(f"The manifest accepts only default architecture options, not {spec.options}.")
    upload = model.push_to_hub(arguments.repository, private=False, license=arguments.license)
    assert upload is not None
    entry = {
        "attention": "none" if model.attention == "none" else "trained",
        "repository": arguments.repository,
        "revision": upload.commit,
        "sha256": compute_sha256(upload.files[WEIGHTS_FILE]),
        "license": arguments.license,
        "parameters": None,
        "preprocessing": asdict(spec.preprocessing),
        "accuracy": {
            "top1": spec.metrics["val"]["top1"],
            "dataset": arguments.dataset,
            "measured_by": arguments.measured_by,
            "measured_model": name,
        },
    }
    entry["parameters"], entry["multiply_adds"] = compute_sizes(spec.architecture, entry)
    entries[name] = entry
    print(f"Added {name}.")
    return True


def bundle_run(entries: Entries, arguments: argparse.Namespace) -> bool:
    """Write a run's weights into the package in float16, and add or replace its entry in `entries`. Return True."""
    model, config = zoo.load(arguments.run), read_config(Path(arguments.run, "config.yaml"))
    spec, name = model.spec, f"{model.spec.architecture}.{arguments.tag}"
    if entries.get(name, {"source": "package"}).get("source") != "package":
        raise zoo.ZooError(f"{name} is already in the manifest. Choose another tag.")
    if not Path(arguments.run, "metrics.json").is_file() or model.attention not in ("none", "trained"):
        raise zoo.ZooError(f"{arguments.run} is not a finished run of a plain network or of trained attention.")
    label_set = next((key for key, names in manifest.load_label_sets().items() if names == model.labels), None)
    if label_set is None or spec.task_name != "single":
        raise zoo.ZooError(f"The classes of {arguments.run} match none of the manifest's label_sets. Add them there.")
    if spec.options.get("small_stem") and not isinstance(spec.family, CifarResNetFamily):
        raise zoo.ZooError(f"The manifest does not accept {spec.architecture} with small_stem=True.")
    weights = {
        key: value.half() if value.is_floating_point() else value for key, value in gather_weights(model).items()
    }
    if not are_finite(weights.values()):
        raise zoo.ZooError(f"The weights of {arguments.run} are not finite in float16.")
    content = safetensors.torch.save(weights, {"format": "pt"})
    training_options = (*DROP_RATE_OPTIONS, "zero_init_last", "small_stem")
    fields: dict[str, Any] = {
        "attention": model.attention,
        "source": "package",
        "file": f"{name}.safetensors",
        "sha256": compute_sha256(content),
        "license": arguments.license,
        "classes": len(spec.labels),
        "label_set": label_set,
        "options": {key: value for key, value in spec.options.items() if key not in training_options},
        "preprocessing": {key: getattr(spec.preprocessing, key) for key in PREPROCESSING_FIELDS},
        "training": {"config": arguments.config, "seed": config.seed},
        "parameters": None,
        "accuracy": {},
    }
    # The packaged model has no training record, so unlike the run's it is scored on near-duplicates too.
    packaged = zoo.Classifier.from_weights(build_spec(manifest.ManifestEntry(name, **fields)), weights)
    metrics = zoo.evaluate(arguments.data or config.data.source, packaged, "test", device="cpu")
    fields["accuracy"] = {
        "top1": round(metrics["top1"], 2),
        "dataset": f"{arguments.dataset}, {spec.preprocessing.size_label}",
        "measured_by": "this project",
        "measured_model": name,
    }
    files.write_atomic(manifest.BUNDLED_DIRECTORY / fields["file"], content)
    entries[name] = fields
    print(f"Added {name}: {metrics['top1']:.2f}% top-1 on {metrics['samples']} test images.")
    return add_graft_sizes({name: fields}, arguments)


def main() -> None:
    """Run the subcommand, and rewrite the manifest and the README table unless it is `verify`."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--manifest", type=Path, default=manifest.MANIFEST_PATH)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in (("pin", "pin unpinned entries"), ("verify", "check pinned entries")):
        commands.add_parser(name, help=summary).add_argument("pattern", nargs="?", default="*")
    commands.add_parser("grafts", help="add missing parameter and multiply-add counts")
    publish_parser = commands.add_parser("publish", help="push a run publicly and add its entry")
    publish_parser.add_argument("run")
    publish_parser.add_argument("repository")
    for option in ("--tag", "--license", "--measured-by"):
        publish_parser.add_argument(option, required=True)
    publish_parser.add_argument("--dataset", default="ImageNet-1k validation, 224 px")
    bundle_parser = commands.add_parser("bundle", help="write a run's float16 weights into the package")
    bundle_parser.add_argument("run")
    bundle_parser.add_argument("--tag", required=True)
    bundle_parser.add_argument("--config", default="cifar_resnet", help="the name of the run's recipe in configs/")
    bundle_parser.add_argument("--data", help="the images, with a test split; by default the run's")
    bundle_parser.add_argument("--dataset", default="CIFAR-100 test")
    bundle_parser.add_argument("--license", default="apache-2.0")
    arguments = parser.parse_args()
    content = json.loads(arguments.manifest.read_bytes())
    actions = {"pin": pin_or_verify, "verify": pin_or_verify, "grafts": add_graft_sizes}
    actions |= {"publish": publish_run, "bundle": bundle_run}
    try:
        succeeded = actions[arguments.command](content["weights"], arguments)
    except zoo.ZooError as error:
        sys.exit(str(error))
    if arguments.command != "verify":
        files.write_atomic(arguments.manifest, format_manifest(content["weights"], content.get("label_sets", {})))
        if (readme := arguments.manifest.with_name("README.md")).exists():
            before, _, after = re.split(r"(?m)(^\| Parent \|.*\n(?:\|.*\n)*)", readme.read_text("utf-8"))
            files.write_atomic(readme, before + format_readme_table(content["weights"]) + after)
    sys.exit(0 if succeeded else 1)


if __name__ == "__main__":
    main()
