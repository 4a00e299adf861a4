"""`zoo.explain`: an HTML report of Grad-CAM heatmaps and attention gates."""

import os
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from torch import Tensor

from zoo.classifier.model import Classifier, load_on_device
from zoo.data.samples import UnreadableImage
from zoo.data.sources.directories import expand_image_paths
from zoo.interpretability import plots
from zoo.interpretability.gates import gate_histograms, gates
from zoo.interpretability.grad_cam import grad_cam, resolve_class_index
from zoo.networks.architectures import get_stage_strides
from zoo.utils import files
from zoo.utils.errors import ZooError
from zoo.utils.files import PathLike
from zoo.utils.global_state import preserve_global_state
from zoo.utils.html_report import encode_data_url, render_png, use_literal_text, write_html
from zoo.utils.overwrite_check import check_report_overwrite

REPORT_FILENAME = "index.html"


@preserve_global_state()
def explain(
    images: Sequence[PathLike] | PathLike,
    model: Sequence[PathLike | Classifier] | PathLike | Classifier,
    out: PathLike,
    label: str | None = None,
    pictures: int = 6,
    overwrite: bool = False,
    device: str | None = None,
) -> Path:
    """Write an HTML report with Grad-CAM for each stage, the attention gates and their histograms.

    Args:
        images: Image files, directories or glob patterns. The histograms cover all of them.
        model: One or more models to compare side by side.
        out: The output directory for index.html and the PNG files.
        label: The class to explain. The default is each model's prediction.
        pictures: The number of images that get Grad-CAM and gate figures.
        overwrite: Replace an existing report in out.
        device: cpu, cuda, cuda:1 or mps. The default is the best available device, or a classifier's current one.

    Returns:
        The path of index.html.

    Raises:
        ZooError: If out holds a report and overwrite is false, label matches no single class, an explicitly listed
            image is unreadable, or no image is readable.
    """
    report_path = Path(out).expanduser() / REPORT_FILENAME
    paths = [images] if isinstance(images, str | os.PathLike) else images
    stale_files = check_report_overwrite(report_path, overwrite)
    models = _load_models([model] if isinstance(model, str | os.PathLike | Classifier) else model, device)
    explanations_by_path = {
        path: [_explain_image(name, classifier, path, label) for name, classifier in models.items()]
        for path in islice(_iter_readable_paths(paths, models.values()), max(pictures, 1))
    }
    models_with_gates = [name for name in models if models[name].attention in ("trained", "untrained")]
    counts = {name: _count_gates_by_stage_number(models[name], paths) for name in models_with_gates}
    pngs: dict[str, bytes] = {}

    def embed_figure(figure: Figure, name: str) -> str:
        pngs[name] = render_png(figure)
        return encode_data_url(pngs[name])

    sections: list[dict[str, Any]] = []
    with use_literal_text():
        for image_number, (path, explanations) in enumerate(explanations_by_path.items(), 1):
            figure_urls = [embed_figure(plots.plot_cams(explanations), f"cam-{image_number}.png")]
            figure_urls += [
                embed_figure(plots.plot_gates(explanation), f"gates-{image_number}-{model_number}.png")
                for model_number, explanation in enumerate(explanations, 1)
                if explanation.name in models_with_gates and any(explanation.gates.values())
            ]
            sections.append({"title": Path(path).name, "explanations": explanations, "figures": figure_urls})
        histograms = embed_figure(plots.plot_histograms(counts), "histograms.png") if any(counts.values()) else None
    write_html(report_path, "interpretability/report.html", models=models, sections=sections, histograms=histograms)
    for file in stale_files:
        file.unlink()
    for name, content in pngs.items():
        files.write_atomic(report_path.with_name(name), content)
    return report_path


def _count_gates_by_stage_number(model: Classifier, paths: Sequence[PathLike]) -> dict[str, dict[int, Tensor]]:
    """Return `gate_histograms` with each stage's number, as in the Grad-CAM figures, in place of its name."""
    numbers = {stage: number for number, stage in enumerate(get_stage_strides(model.net), 1)}
    histograms = gate_histograms(model, expand_image_paths(paths))
    return {gate: {numbers[stage]: bins for stage, bins in stages.items()} for gate, stages in histograms.items()}


def _load_models(models: Sequence[PathLike | Classifier], device: str | None) -> dict[str, Classifier]:
    """Load `models` on `device`, and return them by unique display name."""
    classifiers: dict[str, Classifier] = {}
    for model_number, model in enumerate(models, 1):
        keep_device = isinstance(model, Classifier) and device is None
        name = model.spec.architecture if isinstance(model, Classifier) else Path(model).resolve().name
        classifier: Any = model if keep_device else load_on_device(model, device)
        classifiers[f"{name} ({model_number})" if name in classifiers else name] = classifier
    return classifiers


def _iter_readable_paths(paths: Sequence[PathLike], models: Collection[Classifier]) -> Iterator[str]:
    """Yield the readable images in `paths`. An unreadable one raises if listed explicitly, and is otherwise skipped."""
    explicit_paths, has_readable_image = set(map(str, paths)), False
    for path in expand_image_paths(paths):
        try:
            for model in models:
                model.transform.load_channel_groups(path, min_side=32)
        except UnreadableImage:
            if path in explicit_paths:
                raise
        else:
            has_readable_image = True
            yield path
    if not has_readable_image:
        raise ZooError("None of the images can be read.")


def _explain_image(name: str, model: Classifier, path: str, label: str | None) -> plots.Explanation:
    pixels = model.transform.pixels(path)
    batch = model.transform.normalize_pixels(pixels)[None]
    predictions = model.predict(path, top_k=len(model.labels) or None)[0]
    label = predictions[0][0] if label is None else model.labels[resolve_class_index(model, label)]
    cams = grad_cam(model, batch, label)
    prediction = model.spec.task.format_value(dict(predictions)[label])
    return plots.Explanation(name, model.attention, pixels, label, prediction, cams, gates(model, batch))
