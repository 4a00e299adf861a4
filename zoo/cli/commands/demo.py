"""`zoo demo`: run prediction, fine-tuning and reloading on synthetic data."""

import tempfile
from pathlib import Path

from zoo.classifier.model import load
from zoo.data.synthetic import draw_shapes
from zoo.deploy.verification import get_sample_photo
from zoo.evaluation.evaluate import evaluate
from zoo.training.finetune import finetune
from zoo.utils import hardware


def demo_command(model: str = "dca_se_resnet18", out: str | None = None, device: str | None = None) -> None:
    """Classify a photo, then fine-tune, save and reload a model.

    Args:
        model: The pretrained model to use.
        out: The run directory. Defaults to a temporary directory, which is deleted.
        device: cpu, cuda, cuda:1 or mps. Defaults to the best available.
    """
    hardware.reuse_freed_memory()
    pretrained = load(model)
    photo = get_sample_photo()
    print(f"1. {model} (attention: {pretrained.attention}) on a photo of Grace Hopper:")
    for label, probability in pretrained.predict(photo, top_k=3)[0]:
        print(f"   {probability:6.1%}  {label}")
    with tempfile.TemporaryDirectory() as temp_directory:
        print("2. Fine-tuning it on drawings of circles, squares and triangles.", flush=True)
        run_directory = out or Path(temp_directory) / "run"
        shapes = draw_shapes(Path(temp_directory) / "shapes", per_class=80)
        finetune(shapes, model, run_directory, epochs=4, image_size=128, device=device, devices=1)
        reloaded = load(run_directory)
        metrics = evaluate(draw_shapes(Path(temp_directory) / "new", seed=1), reloaded, device=device)
    print(
        f"3. Saved and reloaded (attention: {reloaded.attention}). "
        f"Top-1 accuracy on {metrics['samples']} new drawings: {metrics['top1']:.1f}%"
    )
    (prediction,) = reloaded.predict(photo)
    if prediction.ood_score is not None:
        print(f"4. The photo is not a drawing: is_ood={prediction.is_ood}, ood_score={prediction.ood_score:.2f}")
    print("Next, on your own class directories: zoo finetune photos/ --out runs/mine")
