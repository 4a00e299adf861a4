"""`zoo.compare`: train models and their baselines over several seeds, and test the differences."""

import json
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import yaml

from zoo.classifier.model import load_on_device
from zoo.classifier.recipe import Mode
from zoo.data.datamodule import ImageData
from zoo.data.preprocessing import Size
from zoo.data.samples import SourceOptions
from zoo.data.scan_cache import reuse_scans
from zoo.deploy.verification import make_probe_batch
from zoo.experiments.benchmark import measure_latency
from zoo.experiments.compare_report import check_comparison_overwrite, write_comparison_report
from zoo.experiments.compare_statistics import compare_results
from zoo.experiments.variants import Variant, find_default_baseline, parse_variant
from zoo.networks.cost import count_multiply_adds, count_parameters
from zoo.tasks import TASKS
from zoo.training import config_file
from zoo.training.config import Config
from zoo.training.finetune import finetune, get_device_settings
from zoo.training.run_directory import CHECKPOINT_FILE, METRICS_FILE
from zoo.training.train import train
from zoo.utils import files
from zoo.utils.atomic_directory import lock_directory
from zoo.utils.config_utils import apply_overrides, get_field_values
from zoo.utils.console import log
from zoo.utils.errors import ZooError
from zoo.utils.files import PathLike
from zoo.utils.global_state import preserve_global_state
from zoo.utils.overwrite_check import check_overwrite, define_file_type
from zoo.utils.redaction import redact_settings
from zoo.utils.signatures import accept_fields

_SETTINGS_FILE_TYPE = define_file_type("a comparison's settings", rb'"fast": \w+,\s+"epochs": ')
_ATTENTION_OPTIONS = ("attention_args", "attention_stages")


@preserve_global_state()
@reuse_scans()
@accept_fields(SourceOptions)
def compare(
    data: Any,
    models: Sequence[str],
    out: PathLike = "runs/compare",
    seeds: int = 3,
    modes: Sequence[Mode] | None = None,
    fast: bool = False,
    epochs: int | None = None,
    image_size: Size | None = None,
    *,
    baseline: str | None = None,
    config: PathLike | Config | None = None,
    overrides: dict[str, Any] | None = None,
    device: str | None = None,
    **source_options: Any,
) -> list[dict[str, Any]]:
    """Train models and their baselines on the same split, and test the differences for significance.

    Args:
        data: Any source that `zoo finetune` accepts.
        models: Model names, saved model directories or Hub repositories. Each can take model options, block arguments
            and seeds, as in 'se_resnet18(reduction=4, attention_stages=[3, 4])'.
        out: The output directory for the runs and results. Repeating the command resumes it.
        seeds: The number of runs per model.
        modes: The layers to train, with one set of runs for each. By default full, or the config's.
        fast: Use the fast fine-tuning recipe.
        epochs: The number of epochs. By default, the config's, or chosen from the dataset size.
        image_size: A side length, or height x width. By default, the config's, or chosen from the images.
        baseline: The model that all others are compared with. By default, each model's plain parent.
        config: A recipe name or YAML file of `zoo train` to use instead of fine-tuning; in Python also a `zoo.Config`.
        overrides: Any settings of `zoo train` for all runs, by dotted name.
        device: cpu, cuda, cuda:1 or mps. Defaults to the best available device.

    Returns:
        The rows of comparison.json, one per model and mode: `score` (the primary metric's name), that
        metric's mean and confidence interval, `by_seed`, `baseline`, `difference` from it, `verdict`,
        `split`, `samples`, `parameters`, `multiply_adds` and `milliseconds`.

    Raises:
        ZooError: A model or its arguments are invalid, no model has 2 seeds, the data is too small for a holdout, or
            `out` contains unrelated files or a comparison with other settings.
    """
    baselines = _assign_baselines([models] if isinstance(models, str) else models, baseline)
    seed_counts = {variant: variant.seeds or seeds for variant in baselines}
    if seeds < 1 or max(seed_counts.values()) < 2:
        raise ZooError(f"seeds must be 2 or more to estimate the variance between runs, not {seeds}.")
    if fast and config:
        raise ZooError("fast selects a fine-tuning recipe, and config another recipe. Choose one.")
    options, overrides = asdict(SourceOptions(**source_options)), overrides or {}
    settings = {"fast": fast, "epochs": epochs, "image_size": image_size, **options}
    shared = _build_shared_config(config, data, settings, overrides)
    run_training: Any = partial(train, shared) if config else partial(_run_finetune, data, settings, overrides)
    common = get_device_settings(device, 1) | {"resume": True, "data.split_seed": shared.data.split_seed or 0}
    out, rows = Path(out).expanduser(), []
    modes = list(dict.fromkeys(modes or [shared.recipe.mode]))
    with lock_directory(out):
        recorded = {"config": config and _find_changed_settings(shared), "overrides": overrides or None}
        metric = _prepare_directory(out, shared, settings | recorded)
        results: dict[Mode, Any] = {mode: {variant.label: [] for variant in baselines} for mode in modes}
        for mode in modes:
            for variant, seed_count in seed_counts.items():
                for seed in range(seed_count):
                    run = _run_variant(run_training, common, variant, mode, seed, out)
                    results[mode][variant.label].append(run)
        costs = [_measure_costs(_get_run_directory(out, variant, modes[0], 0), device) for variant in baselines]
        labels = {variant.label: other.label for variant, other in baselines.items()}
        for mode in modes:
            scores = zip(labels, compare_results(results[mode], labels, metric, len(modes)), costs, strict=True)
            rows += [{"model": label, "mode": mode} | score | cost for label, score, cost in scores]
        write_comparison_report(out, rows)
    return rows


def _assign_baselines(models: Sequence[str], baseline: str | None) -> dict[Variant, Variant]:
    """Map each row's variant to its baseline. The baselines come first, and map to themselves."""
    if not models:
        raise ZooError("models must name at least one model.")
    variants, common = [parse_variant(str(text)) for text in models], baseline and parse_variant(str(baseline))
    baselines = {variant: common or find_default_baseline(variant) for variant in variants}
    listed = {variant: variant for variant in variants if variant.seeds}  # A listed baseline keeps its `seeds`.
    rows = {listed.get(other, other): other for other in baselines.values()}
    return rows | {variant: other for variant, other in baselines.items() if variant not in rows}


def _build_shared_config(
    config: PathLike | Config | None, data: Any, settings: dict[str, Any], overrides: dict[str, Any]
) -> Config:
    """Return `config`, or the defaults, with the arguments of `compare` that apply to every run."""
    if not isinstance(config, Config):
        config = Config() if config is None else config_file.read_config(config)
    names = {"epochs": "trainer.max_epochs", "image_size": "image_size"}
    arguments = {
        names.get(name, f"data.{name}"): value
        for name, value in settings.items()
        if value is not None and name != "fast"
    }
    config = apply_overrides(apply_overrides(config, arguments), overrides)
    if shared_options := [name for name in _ATTENTION_OPTIONS if name in config.model_options]:
        raise ZooError(
            f"model_options.{shared_options[0]} would apply to the baseline too. Give it with each model instead, as "
            "in 'se_resnet18(reduction=4, attention_stages=[3, 4])'."
        )
    if (devices := config.trainer.get("devices")) not in (None, "auto", 1):
        raise ZooError(f"A comparison trains each model on one device, so trainer.devices cannot be {devices}.")
    return replace(config, overwrite=False, data=replace(config.data, source=data))


def _run_finetune(
    data: Any, settings: dict[str, Any], overrides: dict[str, Any], run_overrides: dict[str, Any]
) -> None:
    """Call `finetune`. Its `out`, `mode` and `resume` select defaults, so they cannot be passed as overrides."""
    arguments = {name.rpartition(".")[2]: run_overrides[name] for name in ("out", "recipe.mode", "resume")}
    finetune(data, **settings, **arguments, overrides=overrides | run_overrides)


def _find_changed_settings(config: Config) -> dict[str, Any]:
    """Return the values of `config` that differ from the defaults, to which a later release may add."""

    def subtract_defaults(values: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
        changed = {name: value for name, value in values.items() if value != defaults.get(name)}
        nested = {name for name, value in changed.items() if isinstance(value, dict) and defaults.get(name)}
        return changed | {name: subtract_defaults(values[name], defaults[name]) for name in nested}

    config = apply_overrides(config, {"model": None, "out": None, "seed": 0, "data.source": None})
    dumps = (config_file.dump_config(config_file.fill_trainer_defaults(other)) for other in (config, Config()))
    return subtract_defaults(*map(yaml.safe_load, dumps))


def _get_run_directory(out: Path, variant: Variant, mode: str, seed: int) -> Path:
    return out / f"{variant.slug}-{mode}-seed{seed}"


def _prepare_directory(out: Path, config: Config, settings: dict[str, Any]) -> str:
    """Record `settings` in `out`, and return the name of the primary metric of the data in `config`.

    Existing runs are reused only if they had the same settings and images.
    """
    check_overwrite(settings_path := out / "settings.json", _SETTINGS_FILE_TYPE)
    check_comparison_overwrite(out)
    datamodule = ImageData(**get_field_values(config.data))
    settings = json.loads(json.dumps(redact_settings(settings), default=lambda value: type(value).__name__))
    current = settings | {"data": datamodule.validated.compute_fingerprint()}
    if not any(datamodule.validated.images.get(split) for split in ("val", "test")):
        raise ZooError("The data has no validation or test images, so the models cannot be compared.")
    previous = json.loads(settings_path.read_bytes()) if settings_path.exists() else current
    if any(previous.get(name) != value for name, value in settings.items()):
        raise ZooError(f"{out} contains a comparison with other settings. Choose another --out.")
    if previous["data"] != current["data"]:
        archive = Path(tempfile.mkdtemp(prefix="earlier-", dir=out))
        log.warning("The images have changed, so all runs restart. The previous runs are moved to %s.", archive)
        for path in (*out.glob("*-seed[0-9]*"), *out.glob("comparison.*")):
            path.rename(archive / path.name)
    files.write_atomic(settings_path, files.format_json(current))
    return TASKS[datamodule.index.task].metric_names[0]


def _run_variant(
    run_training: Callable[[dict[str, Any]], Any],
    common: dict[str, Any],
    variant: Variant,
    mode: Mode,
    seed: int,
    out: Path,
) -> dict[str, Any]:
    """Run or resume one training run, and return its test metrics, or its validation metrics without a test split."""
    directory = _get_run_directory(out, variant, mode, seed)
    if not (directory / METRICS_FILE).exists():
        log.info("%s, %s mode, seed %d", variant.label, mode, seed)
        options = {f"model_options.{name}": value for name, value in variant.options.items()}
        run_training(common | options | {"model": variant.model, "out": directory, "recipe.mode": mode, "seed": seed})
    (directory / CHECKPOINT_FILE).unlink(missing_ok=True)
    metrics = json.loads((directory / METRICS_FILE).read_bytes())
    return metrics["test"] | {"split": "test"} if metrics["test"] else metrics | {"split": "val"}


def _measure_costs(directory: Path, device: str | None) -> dict[str, float]:
    """Return the parameter count, and the multiply-adds and latency for one image, of the model in `directory`."""
    model = load_on_device(directory, device)
    image = make_probe_batch(len(model.transform.mean), *model.transform.shape, 1)
    image = image.to(model.device, memory_format=torch.channels_last)
    with torch.no_grad():
        latency = measure_latency(partial(model, image), 0.5)
    multiply_adds = count_multiply_adds(model, image)
    return {"parameters": count_parameters(model), "multiply_adds": multiply_adds, "milliseconds": 1000 * latency}
