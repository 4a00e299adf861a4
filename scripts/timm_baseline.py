"""The fine-tuning peer: the loop of timm's train.py, rebuilt from timm's own parts.

It validates after every epoch, saves a checkpoint, and reports its best epoch, as train.py does.
"""

import argparse
import json
import sys
from pathlib import Path

import timm
import torch
from timm.data import create_dataset, create_loader, resolve_model_data_config
from timm.optim import create_optimizer_v2
from timm.scheduler import create_scheduler_v2
from timm.utils import CheckpointSaver, random_seed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory with train/ and val/")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--parent", default="resnet18.a1_in1k")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--workers", type=int, help="on a GPU, train.py's 4; on a CPU, 1")
    parser.add_argument("--bf16", action="store_true", help="use autocast")
    arguments = parser.parse_args()
    random_seed(arguments.seed)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    workers = arguments.workers or (4 if device.type == "cuda" else 1)
    torch.backends.cudnn.benchmark = True
    classes = sorted(directory.name for directory in (arguments.data / "train").iterdir())
    net = timm.create_model(arguments.parent, pretrained=True, num_classes=len(classes))
    net.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    class_map = {name: index for index, name in enumerate(classes)}
    loader_args = resolve_model_data_config(net) | {"batch_size": 32, "device": device, "num_workers": workers}
    train, val = (
        create_loader(
            create_dataset("", str(arguments.data / split), class_map=class_map),  # type: ignore[arg-type]
            is_training=split == "train",
            scale=(0.35, 1.0),
            **loader_args,
        )
        for split in ("train", "val")
    )
    optimizer = create_optimizer_v2(net, "adamw", lr=1e-3, weight_decay=0.05)
    scheduler, _ = create_scheduler_v2(optimizer, "cosine", arguments.epochs, warmup_epochs=0)
    arguments.out.mkdir(parents=True, exist_ok=True)
    saver = CheckpointSaver(net, optimizer, checkpoint_dir=str(arguments.out), max_history=1)
    print(f"Training on {len(train.dataset)} images", file=sys.stderr, flush=True)
    for epoch in range(arguments.epochs):
        net.train()
        for images, targets in train:
            with torch.autocast(device.type, torch.bfloat16, arguments.bf16):
                logits = net(images.contiguous(memory_format=torch.channels_last))
                loss = torch.nn.functional.cross_entropy(logits, targets, label_smoothing=0.1)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        net.eval()
        with torch.inference_mode(), torch.autocast(device.type, torch.bfloat16, arguments.bf16):
            is_correct = [
                net(images.contiguous(memory_format=torch.channels_last)).argmax(1) == targets
                for images, targets in val
            ]
        print(f"Epoch {epoch + 1}", file=sys.stderr, flush=True)
        best, _ = saver.save_checkpoint(epoch, 100 * float(torch.cat(is_correct).float().mean()))
        scheduler.step(epoch + 1)
    (arguments.out / "metrics.json").write_text(json.dumps({"top1": best}))


if __name__ == "__main__":
    main()
