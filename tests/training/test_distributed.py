"""Multi-process training and evaluation (gloo on loopback), and resuming after signals."""

import json
import os
import shutil
import socket
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from lightning.pytorch import Callback
from support import (
    ROOT,
    compute_relative_error,
    has_same_weights,
    read_metrics,
    run_finetune,
    run_python,
    run_tiny_finetune,
    write_label_table,
)

import zoo
from zoo.attention import BLOCKS
from zoo.data.synthetic import draw_shapes

psutil = pytest.importorskip("psutil")

FLOAT32_EPS = torch.finfo(torch.float32).eps
SUBPROCESS_ENV = {"PYTHONPATH": os.pathsep.join(map(str, (ROOT, ROOT / "tests"))), "CUDA_VISIBLE_DEVICES": ""}


def write_script(tmp_path, shapes_directory, body, preamble=""):
    """Write a script file, because Lightning starts the other ranks by re-running it."""
    path = tmp_path / "script.py"
    header = f"import sys\n{preamble}\nimport lightning, zoo\nfrom support import run_finetune, make_tiny_model\n"
    path.write_text(f"{header}DATA, OUT = '{shapes_directory}', '{tmp_path}'\n{body}")
    return path


def load_checkpoint_weights(out):
    return torch.load(out / "last.ckpt")["state_dict"]


@pytest.mark.slow
def test_every_variant_and_mode_trains_under_ddp(shapes_directory, tmp_path):
    runs = [(f"{block}_test_resnet", "full") for block in BLOCKS]
    runs += [("dca_cbam_mobilenetv2_100", "attention"), ("dca_triplet_resnet18", "head")]
    body = f"""
for name, mode in {runs}:
    run_finetune(DATA, f"{{OUT}}/{{name}}-{{mode}}", model=name, mode=mode, devices=2, batch_size=12,
              pretrained__=mode != "full",
              trainer__callbacks=[{{"class_path": "fault_injection.RankStateRecorder"}}])
"""
    process = run_python(write_script(tmp_path, shapes_directory, body), env=SUBPROCESS_ENV)
    assert process.stderr.count("Training se_test_resnet") == 1
    for name, mode in runs:
        out = tmp_path / f"{name}-{mode}"
        first, second = (torch.load(out / f"rank{rank}.pt") for rank in (0, 1))
        torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
        assert not torch.equal(first["images"], second["images"])
        assert zoo.load(out).attention == ("neutral" if mode == "head" else "trained")
        assert read_metrics(out)["samples"] == 6
        shutil.rmtree(out)


@pytest.mark.slow
def test_multilabel_regression_and_folds_match_single_process_metrics(shapes_directory, tmp_path):
    runs = {"multi": {"folds": 2}, "regression": {"label_column": "weight,height"}}
    tables = {task: write_label_table(shapes_directory, tmp_path, task) for task in runs}
    body = f"""
for task, options in {runs}.items():
    run_finetune(f"{{OUT}}/{{task}}.csv", f"{{OUT}}/{{task}}", devices=2, model=make_tiny_model("se"), **options)
"""
    run_python(write_script(tmp_path, shapes_directory, body), env=SUBPROCESS_ENV)
    for task, metric in {"multi": "map", "regression": "mae"}.items():
        metrics, expected = read_metrics(tmp_path / task), zoo.evaluate(tables[task], tmp_path / task)
        assert (metrics[metric], metrics["samples"]) == pytest.approx(
            (expected[metric], expected["samples"]), rel=100 * FLOAT32_EPS
        )
    assert read_metrics(tmp_path / "multi")["folds"]["out_of_fold"]["samples"] == 30


@pytest.mark.slow
def test_updates_match_across_strategies(shapes_directory, tmp_path):
    """A global batch of 10 is partitioned into 4 and 6, or with accumulation into 2, 2, 2 and 4."""
    options = {
        "batch_size": 10,
        "recipe__freeze_norm": "all",
        "recipe__optimizer": "momentum",
        "recipe__optimizer_args": {},
        "recipe__weight_decay": 0,
        "trainer__precision": "32-true",
        "epochs": 2,
    }
    body = f"""
run_finetune(DATA, OUT + "/ddp", devices=2, **{options})
run_finetune(DATA, OUT + "/accumulated", devices=2, trainer__accumulate_grad_batches=2, **{options})
run_finetune(DATA, OUT + "/fsdp", devices=2, trainer__strategy="fsdp", **{options})
"""
    run_python(write_script(tmp_path, shapes_directory, body), env=SUBPROCESS_ENV)
    run_finetune(shapes_directory, tmp_path / "single", **options)
    initial_weights = zoo.load("dca_se_resnet18").state_dict()

    def compute_update(name):
        weights = load_checkpoint_weights(tmp_path / name)
        return torch.cat(
            [(weights[key] - initial_weights[key]).flatten() for key in initial_weights if ".fc." not in key]
        )

    history = read_metrics(tmp_path / "single")["history"]
    # Summation order differs between strategies, and six steps through ReLUs amplify its rounding errors. An update
    # is also a small difference of large weights, which loses further digits.
    tolerance = 3 * FLOAT32_EPS**0.5
    for name in ("ddp", "accumulated", "fsdp"):
        assert compute_relative_error(compute_update(name), compute_update("single")) < 10 * tolerance, name
        assert zoo.load(tmp_path / name).attention == "trained"
        actual_history = read_metrics(tmp_path / name)["history"]
        assert actual_history[-1] == pytest.approx(history[-1], rel=tolerance)


@pytest.mark.slow
def test_fsdp_resume_matches_uninterrupted_run(shapes_directory, tmp_path):
    body = """
options = dict(model="dca_cbam_test_resnet", pretrained__=False,
            devices=2, trainer__strategy="fsdp", recipe__warmup=0,
            recipe__schedule="cosine", epochs=2, resume=True, mode="attention",
            trainer__callbacks=[{"class_path": "fault_injection.SignalInjector"}])
for name in sys.argv[1:]:
    run_finetune(DATA, OUT + "/" + name, **options)
"""
    script = write_script(tmp_path, shapes_directory, body)
    assert run_python(
        script, "interrupted", env=SUBPROCESS_ENV | {"INJECT_SIGNAL": "SIGTERM 0 1 0"}, check=False
    ).returncode
    run_python(script, "interrupted", "uninterrupted", env=SUBPROCESS_ENV)
    torch.testing.assert_close(
        *(load_checkpoint_weights(tmp_path / name) for name in ("interrupted", "uninterrupted")), rtol=0, atol=0
    )


@pytest.mark.slow
def test_torchrun_trains_on_two_nodes(shapes_directory, tmp_path):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]

    def run_node(rank):
        return run_python(
            *("-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={rank}"),
            *("--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"),
            *("-m", "zoo", "train", "--model=triplet_resnet18", f"--out={tmp_path}"),
            *(f"--data.source={shapes_directory}", "--image_size=32", "--trainer.max_epochs=1"),
            "--trainer.num_nodes=2",
            env=SUBPROCESS_ENV,
        )

    with ThreadPoolExecutor() as pool:
        first, second = pool.map(run_node, (0, 1))
    assert "of 6 images" in first.stdout and second.stdout == ""
    assert zoo.load(tmp_path).attention == "trained"


@pytest.mark.slow
def test_notebook_strategy_and_plain_trainer_count_each_image_once(shapes_directory, tmp_path):
    other_data = draw_shapes(tmp_path / "others", per_class=10, size=48, seed=1)
    body = """
import torch
model = run_finetune(DATA, OUT + "/run", devices=2)
assert zoo.evaluate(DATA, model, devices=2) == zoo.evaluate(DATA, model)
torch.set_num_threads(2)
torch.rand(1000, 1000).exp().sum()  # Starts the OpenMP pool, which a plain Trainer's forked ranks must not use.
trainer = lightning.Trainer(devices=2, logger=False, enable_progress_bar=False, max_steps=1,
                            enable_checkpointing=False, enable_model_summary=False)
(metrics,) = trainer.validate(model, zoo.ImageData(OUT + "/others", val_fraction=0.3), verbose=False)
trainer.fit(model, zoo.ImageData(OUT + "/others", val_fraction=0.3, batch_size=8))
assert zoo.evaluate(OUT + "/others", model)["samples"] == 9
print(metrics["val_top1"], metrics["val_loss"])
"""
    notebook = write_script(tmp_path, shapes_directory, body, preamble="sys.ps1 = '>>> '")
    top1, loss = map(float, run_python(notebook, env=SUBPROCESS_ENV).stdout.split())
    model, data = zoo.load(tmp_path / "run"), zoo.ImageData(other_data, val_fraction=0.3)
    data.configure_for_model(model.labels, model.transform)
    images, targets = map(torch.cat, zip(*data.val_dataloader(), strict=True))
    logits = model(images).detach()
    assert len(targets) == 9
    assert top1 == pytest.approx(100 * float((logits.argmax(1) == targets).float().mean()), rel=8 * FLOAT32_EPS)
    assert loss == pytest.approx(float(torch.nn.functional.cross_entropy(logits, targets)), rel=800 * FLOAT32_EPS)


@pytest.mark.parametrize(("count", "devices"), [(29, 2), (2, 3)])
def test_evaluation_is_the_same_on_any_number_of_processes(count, devices, model, shapes_directory, tmp_path):
    model.transform = zoo.Preprocessing(224)  # Batches of 8, so that each rank has several.
    model.save_pretrained(tmp_path / "model")
    data = shutil.copytree(shapes_directory, tmp_path / "data")
    for path in sorted(data.glob("*/*"))[count:]:
        path.unlink()
    command = ("evaluate", data, "--model", tmp_path / "model", "--json", "--devices", devices)
    actual = json.loads(run_python("-m", "zoo", *command, env=SUBPROCESS_ENV).stdout)
    assert actual == zoo.evaluate(data, model, device="cpu") and actual["samples"] == count


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.slow
def test_repeatedly_killed_run_matches_uninterrupted_run(devices, shapes_directory, tmp_path):
    marker = uuid.uuid4().hex

    def run_training(out, injection="none"):
        command = (
            *(sys.executable, "-m", "zoo", "train", "--model=dca_se_test_resnet", "--resume"),
            "--pretrained=false",
            *(f"--out={tmp_path / out}", f"--data.source={shapes_directory}", "--image_size=32"),
            *("--data.batch_size=8", f"--data.workers={2 - devices}", "--ema=0.9"),
            *("--recipe.mixup=0.3", '--model_options={"drop_path_rate": 0.2}'),
            *("--trainer.max_epochs=3", f"--trainer.devices={devices}"),
            *("--trainer.accumulate_grad_batches=2", "--trainer.callbacks+=fault_injection.SignalInjector"),
        )
        env = os.environ | SUBPROCESS_ENV | {"INJECT_SIGNAL": injection, "MARKER": marker}
        return subprocess.run(command, env=env, start_new_session=True, capture_output=True, text=True, timeout=200)

    def has_marker(process):
        try:
            return process.environ().get("MARKER") == marker
        except psutil.Error:
            return False

    expected_steps = {
        1: {"SIGKILL 0 1 1": 3, "SIGINT 0 1 1": 4, "SIGTERM 0 1 5": 6},
        2: {"SIGTERM 1 0 2": 2, "SIGKILL 0 1 1": 3},
    }
    for injection, step in expected_steps[devices].items():
        process = run_training("interrupted", injection)
        assert process.returncode != 0
        assert "SIGKILL" in injection or "Traceback" not in process.stderr, process.stderr
        assert torch.load(tmp_path / "interrupted" / "last.ckpt", mmap=True)["global_step"] == step
        assert psutil.wait_procs(list(filter(has_marker, psutil.process_iter())), timeout=20)[1] == []
    for out in ("interrupted", "uninterrupted"):
        process = run_training(out)
        assert process.returncode == 0, process.stderr
    interrupted, uninterrupted = (torch.load(tmp_path / out / "last.ckpt") for out in ("interrupted", "uninterrupted"))
    for key in ("state_dict", "current_model_state"):
        torch.testing.assert_close(interrupted[key], uninterrupted[key], rtol=0, atol=0)
    assert has_same_weights(zoo.load(tmp_path / "interrupted"), zoo.load(tmp_path / "uninterrupted"))


def test_finished_run_resumes_with_more_epochs_but_not_other_settings(shapes_directory, tmp_path):
    out = tmp_path / "run"
    run_tiny_finetune(shapes_directory, out, resume=True)
    config = (out / "config.yaml").read_text()
    subset = shutil.copytree(shapes_directory, tmp_path / "fewer", ignore=shutil.ignore_patterns("square"))
    for data, overrides, message in (
        (subset, {}, "other classes"),
        (shapes_directory, {"model": "se_resnet18"}, "architecture is dca_se_test_resnet"),
        (shapes_directory, {"mode": "head"}, "mode is full"),
        (shapes_directory, {"seed": 1}, "seed is 0, not 1"),
    ):
        with pytest.raises(zoo.ZooError, match=message):
            run_tiny_finetune(data, out, resume=True, epochs=2, **overrides)
    assert (out / "config.yaml").read_text() == config
    run_tiny_finetune(shapes_directory, out, resume=True, epochs=3)
    history = read_metrics(out)["history"]
    assert [row["epoch"] for row in history] == [1, 2, 3]


@pytest.mark.parametrize("initial_steps", [2, 3])
def test_run_limited_by_max_steps_can_be_extended(initial_steps, shapes_directory, tmp_path):
    for steps in (initial_steps, 7):
        run_tiny_finetune(shapes_directory, tmp_path, resume=True, epochs=None, mode="head", trainer__max_steps=steps)
    assert torch.load(tmp_path / "last.ckpt", mmap=True)["global_step"] == 7


def test_checkpoint_write_failure_raises(shapes_directory, tmp_path):
    class BlockCheckpointPath(Callback):
        def on_train_start(self, trainer, pl_module):
            (tmp_path / "last.ckpt" / "blocker").mkdir(parents=True)

    with pytest.raises(OSError, match=r"last\.ckpt"):
        run_finetune(shapes_directory, tmp_path, trainer__callbacks=[BlockCheckpointPath()])
