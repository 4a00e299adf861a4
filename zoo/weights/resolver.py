"""Resolution of a model reference (a name, a saved directory or a Hub repository) to a spec and weights."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import timm
from huggingface_hub import constants, errors, parse_hf_uri

from zoo.data.preprocessing import Preprocessing
from zoo.networks import architectures
from zoo.utils.console import log
from zoo.utils.errors import ZooError, format_suggestion, format_truncated_list
from zoo.utils.files import PathLike
from zoo.weights import hub, manifest, pretrained
from zoo.weights.entry_spec import build_spec
from zoo.weights.manifest import GRAFT_TAG_PREFIX, ManifestEntry
from zoo.weights.serialization import CARD_FILE, CONFIG_FILE, WEIGHTS_FILE, read_model
from zoo.weights.spec import ModelSpec
from zoo.weights.state_dict import Weights


def _is_known_architecture(name: str) -> bool:
    return architectures.find_any_architecture(name.partition(".")[0]) is not None


def resolve_entry(name: str) -> ManifestEntry:
    """Return the entry for `name` or `name.tag`, from the manifest or from timm's pretrained configs.

    An architecture without published weights gets an entry whose `repository` is empty.

    Raises:
        ZooError: The architecture or the tag is unknown.
    """
    if entry := manifest.get_entry(name) or _find_entry_by_timm_name(name):
        return entry
    untagged_name, _, tag = name.partition(".")
    if (architecture := architectures.find_any_architecture(untagged_name)) is None:
        if current_name := timm.models.get_deprecated_models().get(name):
            return resolve_entry(current_name)
        if (cfg := timm.get_pretrained_cfg(untagged_name)) and not (cfg.first_conv and cfg.classifier):
            raise ZooError(f"timm's {untagged_name} declares no first layer or no classifier. Choose another network.")
        architectures.check_family_supported(untagged_name)
        timm_names = timm.list_pretrained() if "." in name else timm.list_models()
        hint = format_suggestion(name.lower(), manifest.list_models(tags="." in name))
        hint = hint or format_suggestion(name.lower(), timm_names)
        raise ZooError(f"No model or directory is named '{name}'.{hint} `zoo list` shows every model.")
    parent_tag = tag.removeprefix(GRAFT_TAG_PREFIX) if architecture.block else tag
    parent_name = f"{architecture.parent}.{parent_tag}".rstrip(".")
    timm_names = timm.list_pretrained(f"{architecture.parent}.*")
    if tag and parent_name not in timm_names and not manifest.get_entry(parent_name):
        listed_names = [entry.name for entry in manifest.filter_entries(untagged_name)]
        choices = dict.fromkeys(listed_names + [f"{untagged_name}.{other.partition('.')[2]}" for other in timm_names])
        raise ZooError(f"No weights are named '{name}'. Available: {format_truncated_list(choices, 30) or 'none'}.")
    parent = manifest.get_entry(parent_name) or _build_timm_entry(architecture, parent_name if timm_names else None)
    if not architecture.block:
        return parent
    graft = parent.derive_graft(architecture.block)
    return manifest.load_entries().get(graft.name, graft)


def _find_entry_by_timm_name(name: str) -> ManifestEntry | None:
    """Return the manifest entry with trained attention that timm calls `name`, if any."""
    if not _is_known_architecture(name):
        return None
    if "." not in name and (cfg := timm.get_pretrained_cfg(name)):
        name = f"{name}.{cfg.tag}"
    return next((entry for entry in manifest.filter_entries(trained=True) if entry.repository == f"timm/{name}"), None)


def _build_timm_entry(architecture: architectures.Architecture, timm_name: str | None) -> ManifestEntry:
    """Build an unpinned entry for the parent of `architecture`, with timm's weights `timm_name` or with none."""
    cfg = timm.get_pretrained_cfg(timm_name) if timm_name else architecture.family.get_parent_cfg(architecture.parent)
    assert cfg is not None
    return ManifestEntry(
        f"{architecture.parent}.{cfg.tag}" if timm_name else architecture.parent,
        attention="none",
        repository=(timm_name and cfg.hf_hub_id) or "",
        revision=None,
        sha256=None,
        license=cfg.license,
        parameters=None,
        preprocessing=asdict(Preprocessing.from_timm(cfg.to_dict())),
        accuracy={},
        classes=cfg.num_classes,
    )


def is_model_name(ref: object) -> bool:
    """Return whether `ref` is a model name, not a path. A saved model shadows any name not in the manifest."""
    if not isinstance(ref, str) or Path(ref).name != ref or ref.startswith("~"):
        return False
    if manifest.get_entry(ref) or not Path(ref).exists():
        return True
    return _is_known_architecture(ref) and not Path(ref, CONFIG_FILE).exists()


def _normalize_reference(ref: PathLike) -> PathLike:
    """Convert timm's `hf-hub:` and `local-dir:` forms, and a Hub URL, to a name, a `Path` or `user/repo[@revision]`."""
    if not isinstance(ref, str) or Path(ref).exists():
        return ref
    source, _, name = ref.partition(":")
    if source == "local-dir":
        return Path(name)
    if source in ("hf", "http", "https"):
        try:
            uri = parse_hf_uri(ref, constants.ENDPOINT)
        except errors.HfUriError:
            uri = None
        if not uri or uri.type != "model" or uri.path_in_repo not in ("", WEIGHTS_FILE, CONFIG_FILE, CARD_FILE):
            raise ZooError(
                f"{ref.partition('?')[0]} is not the URL of a model repository on the Hub. "
                "For a checkpoint file, download it and import it with `zoo convert`."
            )
        ref = f"{uri.id}@{uri.revision}" if uri.revision else uri.id
    elif source in ("hf-hub", "hf_hub"):
        ref = name
    # timm's repositories are named after its weights.
    owner, _, name = ref.partition("/")
    return name if owner == "timm" and "@" not in name and timm.is_model(name) else ref


def find_model_directory(ref: PathLike) -> Path | None:
    """Return the absolute path of the directory that `ref` refers to. None for a model name or a Hub repository."""
    path = Path(ref := _normalize_reference(ref)).expanduser()
    return path.absolute() if not is_model_name(ref) and path.is_dir() else None


def resolve_model(
    ref: PathLike, download_options: hub.DownloadOptions, options: dict[str, Any], with_weights: bool
) -> tuple[ModelSpec, Weights | None]:
    """Resolve `ref` to a spec and weights.

    Args:
        ref: A model name, a saved model directory, `user/repo[@revision]`, or timm's or the Hub's form of these.
        download_options: The Hub's revision, token and cache settings.
        options: Network options that override the model's. They invalidate its stored metrics.
        with_weights: If false, return the spec of the same network, untrained, and None for the weights.

    Raises:
        ZooError: `ref` does not exist or cannot be loaded.
    """
    ref = _normalize_reference(ref)
    path, weights = Path(ref).expanduser(), None
    if is_model_name(ref):
        if (path / CONFIG_FILE).is_file():
            log.warning("'%s' is the zoo's model. To load the directory, pass ./%s", ref, ref)
        entry = resolve_entry(str(ref))
        if with_weights:
            return pretrained.load_pretrained(entry, download_options, options)
        spec = build_spec(entry)
    else:
        spec, weights = _read_directory_or_hub(ref, path, download_options)
    if options:
        spec = replace(spec, options=spec.options | options, metrics={})
    if with_weights:
        return spec, weights
    return ModelSpec(spec.architecture, spec.labels, spec.preprocessing, spec.options, task_name=spec.task_name), None


def _read_directory_or_hub(ref: PathLike, path: Path, options: hub.DownloadOptions) -> tuple[ModelSpec, Weights]:
    if path.is_dir():
        return read_model(path)
    if path.is_file() and path.suffix in (".onnx", ".xml"):
        raise ZooError(
            f"{ref} is an exported file. Open it with zoo.load_exported, or pass it to `zoo predict` or `zoo evaluate`."
        )
    if path.is_file():
        raise ZooError(f"{ref} is a file. Pass a model directory, or import it with `zoo convert`.")
    repository, _, revision = str(ref).partition("@")
    if not (isinstance(ref, str) and hub.REPOSITORY_PATTERN.fullmatch(repository)):
        raise ZooError(f"The directory {ref} does not exist.")
    if revision and options.revision not in (None, revision):
        raise ZooError(f"Conflicting revisions: {revision} and {options.revision}.")
    return hub.download_model(repository, replace(options, revision=revision or options.revision))
