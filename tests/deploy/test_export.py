"""`zoo.export` to ONNX, `torch.export` and OpenVINO."""

import json

import pytest
import torch
from support import ROOT, compute_relative_error, make_random_tensor, make_tiny_model

import zoo
from zoo.attention import BLOCKS

onnxruntime = pytest.importorskip("onnxruntime")

FLOAT32_EPS = torch.finfo(torch.float32).eps


@pytest.mark.parametrize("block", BLOCKS)
def test_onnx_export_has_dynamic_batch_and_image_sizes(block, make_model, tmp_path):
    model = make_model(block)
    zoo.export(model, path := tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(path)
    for images in (make_random_tensor(1, 3, 32, 32), make_random_tensor(4, 3, 97, 50)):
        (logits,) = session.run(["logits"], {"images": images.numpy()})
        assert compute_relative_error(model(images), logits) < 1000 * FLOAT32_EPS
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["labels"]) == model.labels
    assert zoo.Preprocessing(**json.loads(metadata["preprocessing"])) == model.transform
    assert str(ROOT).encode() not in path.read_bytes()


def test_export_command_writes_pt2_and_openvino_files(make_model, tmp_path, run_cli):
    openvino = pytest.importorskip("openvino")
    model, images = make_model("dca_cbam"), make_random_tensor(1, 3, 32, 70)
    model.save_pretrained(tmp_path / "model")
    for name in ("model.pt2", "model.xml"):
        exit_code, _, stderr = run_cli("export", tmp_path / "model", "--out", tmp_path / name)
        assert exit_code == 0, stderr
        assert str(ROOT).encode() not in (tmp_path / name).read_bytes()
    extra_files = {"labels": ""}
    program = torch.export.load(tmp_path / "model.pt2", extra_files=extra_files)
    assert compute_relative_error(program.module()(images), model(images).detach()) < 100 * FLOAT32_EPS
    graph = openvino.Core().read_model(tmp_path / "model.xml")
    assert json.loads(graph.get_rt_info("labels").astype(str)) == json.loads(extra_files["labels"]) == model.labels
    assert "--overwrite" in run_cli("export", tmp_path / "model", "--out", tmp_path / "model.xml")[2]


def test_executorch_file_runs_and_has_metadata(tmp_path):
    runtime = pytest.importorskip("executorch.runtime")
    model, images = make_tiny_model("dca_se", num_classes=3), make_random_tensor(1, 3, 32, 32)
    for overwrite in (False, True):
        zoo.export(model, path := tmp_path / "model.pte", overwrite)
    program = runtime.Runtime.get().load_program(path.read_bytes())
    (logits,) = program.load_method("forward").execute([images])
    assert compute_relative_error(logits, model(images).detach()) < 1000 * FLOAT32_EPS
    (metadata,) = program.load_method("get_metadata").execute([])
    assert json.loads(json.loads(metadata)["labels"]) == model.labels
    assert str(ROOT).encode() not in path.read_bytes()
