"""Training on several devices from a real Jupyter kernel."""

import os
import sys

import pytest
from support import ROOT, run_tiny_finetune

import zoo

jupyter_client = pytest.importorskip("jupyter_client")

DEFINITIONS = """
import time, lightning, torch, zoo
from support import make_tiny_model, run_finetune, run_tiny_finetune
torch.rand(1000, 1000).exp().sum()  # Starts the OpenMP pool, in which a forked rank deadlocks.
LEVEL = 7

class Tempered(zoo.Classifier):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.temperature = torch.nn.Parameter(torch.ones(()))
    def forward(self, images):
        return super().forward(images) / self.temperature
    def get_level(self):
        return LEVEL

@zoo.register_block("rowgate")
class RowGate(torch.nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv = torch.nn.Conv2d(channels, 1, 1)
    def forward(self, x):
        return x * self.conv(x.mean(3, keepdim=True)).sigmoid()

class Reporter(lightning.Callback):
    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        state = f"rank {trainer.global_rank}/{trainer.world_size}, {torch.get_num_threads()} threads"
        print(f"{state}, level {int(batch[0].float().mean().round())}\\n", end="")
"""
SUBCLASS_RUN = """
model = make_tiny_model("se", Tempered)
pairs = ((path, path.parent.name) for path in sorted(DATA.glob("*/*.png")))
result = run_finetune(pairs, OUT / "first", model=model, devices=2, trainer__callbacks=[Reporter()],
                      transform=lambda image: image.point(lambda _: LEVEL))
assert result is model and model.run_folder == OUT / "first" and model.temperature != 1
torch.testing.assert_close(model.state_dict(), Tempered.from_pretrained(OUT / "first").state_dict(), rtol=0, atol=0)
LEVEL = 8
assert model.get_level() == 8 and len(model.predict(DATA / "circle")[0]) == 3
"""
BLOCK_RUN = """
model = run_finetune(DATA, OUT / "second", model="rowgate_test_resnet", pretrained__=False, devices=2,
                     trainer__strategy="fsdp", trainer__callbacks=[Reporter()])
assert any(type(module) is RowGate for module in model.modules())
assert zoo.evaluate(DATA, model)["top1"] == model.spec.metrics["val"]["top1"]
"""
INTERRUPTED_RUN = """
try:
    run_tiny_finetune(DATA, OUT / "third", devices=2, epochs=1000, trainer__callbacks=[Reporter()])
except SystemExit as error:
    print("exit code", error.code)
"""


@pytest.fixture
def run_cell(tmp_path):
    """A function that runs code in a new kernel with two OpenMP threads, and returns its output."""
    env = {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive", "CUDA_VISIBLE_DEVICES": ""}
    env |= {"PYTHONPATH": os.pathsep.join(map(str, (ROOT, ROOT / "tests"))), "IPYTHONDIR": str(tmp_path / "ipython")}
    manager, client = jupyter_client.manager.start_new_kernel(startup_timeout=200, env=os.environ | env, cwd=tmp_path)

    def run_code(code, interrupt_on=None):
        chunks = []

        def record_output(message):
            was_interrupted = interrupt_on and interrupt_on in "".join(chunks)
            chunks.append(message["content"].get("text", ""))
            if interrupt_on and not was_interrupted and interrupt_on in "".join(chunks):
                manager.interrupt_kernel()

        reply = client.execute_interactive(code, timeout=400, output_hook=record_output)["content"]
        assert reply["status"] == "ok", "".join([*chunks, *reply["traceback"][-2:]])
        return "".join(chunks)

    yield run_code
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.mark.slow
def test_kernel_finetunes_its_own_classes_on_two_devices_repeatedly(run_cell, shapes_directory, tmp_path):
    run_cell(f"from pathlib import Path\nDATA, OUT = Path('{shapes_directory}'), Path('{tmp_path}')\n{DEFINITIONS}")
    first, second = run_cell(SUBCLASS_RUN), run_cell(BLOCK_RUN)
    for rank in (0, 1):
        assert f"rank {rank}/2, 2 threads, level 7" in first and f"rank {rank}/2, 2 threads" in second
    assert first.count("Epoch 1/1: loss") == 1 and "Warning" not in first, first
    third = run_cell(INTERRUPTED_RUN, interrupt_on="rank 0/2")
    assert "saved a checkpoint" in third and "exit code 130" in third
    assert (tmp_path / "third/last.ckpt").exists()


def test_unpicklable_transform_is_rejected_before_any_rank_starts(shapes_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    with (tmp_path / "log").open("w") as file, pytest.raises(zoo.ZooError, match=r"pickle.*devices=1"):
        run_tiny_finetune(shapes_directory, tmp_path / "run", devices=2, transform=lambda image: file and image)
    assert not (tmp_path / "run").exists()
