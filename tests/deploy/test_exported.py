"""Prediction and evaluation with exported files."""

import json
import shutil

import pytest
from support import make_tiny_model, run_tiny_finetune, write_label_table

import zoo
from zoo.deploy.verification import get_sample_photo

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
pytest.importorskip("openvino")


@pytest.mark.parametrize(
    ("task", "name", "standalone"),
    [("single", "model.onnx", False), ("multi", "model.xml", False), ("regression", "model.onnx", True)],
)
def test_file_predicts_and_evaluates_as_its_model(task, name, standalone, shapes_directory, tmp_path, run_cli):
    table, path = write_label_table(shapes_directory, tmp_path, task), tmp_path / name
    label_column = "weight,height" if task == "regression" else None
    model = run_tiny_finetune(table, tmp_path / "run", task=task, label_column=label_column)
    zoo.export(tmp_path / "run", path, standalone=standalone)
    exported = zoo.load_exported(path)
    assert (exported.labels, exported.task, exported.thresholds) == (model.labels, task, model.thresholds)
    exit_code, stdout, stderr = run_cli("predict", shapes_directory, "--model", path, "--json")
    assert exit_code == 0, stderr
    results = (
        exported.predict(shapes_directory),
        model.predict(shapes_directory),
        map(json.loads, stdout.splitlines()),
    )
    for actual, expected, printed in zip(*results, strict=True):
        assert dict(actual) == pytest.approx(dict(expected), abs=1e-3) and actual.decision == expected.decision
        assert actual.ood_score == (pytest.approx(expected.ood_score, abs=0.02) if standalone else None)
        assert [tuple(pair.values()) for pair in printed["predictions"]] == list(map(tuple, actual))
    actual, expected = zoo.evaluate(table, exported, report=tmp_path / "report.html"), zoo.evaluate(table, model)
    assert expected["set_aside"] > 0 and actual["split"] == expected["split"]
    for key in ("samples", "set_aside", *model.spec.task.metric_names):
        assert actual[key] == expected[key] or actual[key] == pytest.approx(expected[key], rel=0.01, abs=0.01)
    content = b"".join(file.read_bytes() for file in tmp_path.glob("model.*"))
    assert not any(key.tobytes() in content for key in model.spec.trained_on.trained)

    shutil.rmtree(tmp_path / "cache")  # As on another machine.
    exit_code, _, stderr = run_cli("evaluate", table, "--model", path)
    assert exit_code and "no record of its training images" in stderr
    assert zoo.evaluate(table, path, split="all")["samples"] == 30


@pytest.fixture(scope="module")
def exported_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("exported")
    for name in ("model.onnx", "model.xml"):
        zoo.export(make_tiny_model("eca", labels=["circle", "square", "triangle"]), directory / name)
    return directory


@pytest.fixture
def onnx_model(exported_directory):
    return onnx.load(exported_directory / "model.onnx")


def test_file_of_version_0_1_excludes_copies_of_the_train_split(onnx_model, shapes_directory, tmp_path, caplog):
    metadata = {entry.key: entry.value for entry in onnx_model.metadata_props}
    keys = ("architecture", "attention", "labels", "preprocessing", "task", "thresholds")
    onnx.helper.set_model_props(onnx_model, {key: metadata[key] for key in keys} | {"architecture": "unregistered_net"})
    onnx.save(onnx_model, path := tmp_path / "model.onnx")
    for split in ("train", "val"):
        shutil.copytree(shapes_directory, tmp_path / "data" / split)
    for image_path in tmp_path.glob("data/train/*/*[1-9].png"):
        image_path.unlink()
    metrics = zoo.evaluate(tmp_path / "data", path)
    assert (metrics["split"], metrics["samples"], metrics["set_aside"]) == ("val", 27, 3)
    assert "no record of its training images" in caplog.text


@pytest.mark.parametrize("location", ["initializer", "subgraph", "operator", "metadata", "labels"])
def test_edited_onnx_file_is_rejected(location, onnx_model, tmp_path):
    tensor = onnx.helper.make_tensor("weight", onnx.TensorProto.UINT8, [4], b"data", raw=True)
    onnx.external_data_helper.set_external_data(tensor, "other.bin")
    tensor.ClearField("raw_data")
    (tmp_path / "other.bin").write_bytes(b"data")
    subgraph = onnx.helper.make_graph([onnx.helper.make_node("Constant", [], ["x"], value=tensor)], "branch", [], [])
    message = "stores 'weight' in another file"
    if location == "initializer":
        onnx_model.graph.initializer.append(tensor)
    elif location == "subgraph":
        onnx_model.graph.node.append(onnx.helper.make_node("If", ["flag"], ["y"], then_branch=subgraph))
    elif location == "operator":
        onnx_model.graph.node[0].domain, message = "example", "custom operator"
    elif location == "metadata":
        onnx_model.ClearField("metadata_props")
        message = "metadata .* is missing"
    else:
        next(entry for entry in onnx_model.metadata_props if entry.key == "labels").value = '["a", "b"]'
        message = "3 outputs but 2 labels"
    (tmp_path / "model.onnx").write_bytes(onnx_model.SerializeToString())
    with pytest.raises(zoo.ZooError, match=message):
        zoo.load_exported(tmp_path / "model.onnx").predict(get_sample_photo())


def test_unusable_files_are_rejected(exported_directory, tmp_path):
    xml, onnx_content = ((exported_directory / name).read_bytes() for name in ("model.xml", "model.onnx"))
    for name, content, message in (
        ("truncated.onnx", onnx_content[:1000], "cannot be loaded"),
        ("renamed.xml", onnx_content, "cannot be loaded"),
        ("other.xml", b"<annotation/>", "not an OpenVINO model"),
        ("alone.xml", xml, r"alone\.bin"),
        ("custom.xml", xml.replace(b'version="opset1"', b'version="extension"'), "custom operator"),
        ("model.pt2", b"", "can run code"),
    ):
        (tmp_path / name).write_bytes(content)
        with pytest.raises(zoo.ZooError, match=message):
            zoo.load_exported(tmp_path / name)
    with pytest.raises(zoo.ZooError, match="There is no file"):
        zoo.evaluate(tmp_path, tmp_path / "missing.onnx")


def test_options_that_need_a_model_are_rejected(exported_directory, shapes_directory, tmp_path, run_cli):
    path = exported_directory / "model.onnx"
    assert zoo.evaluate(shapes_directory, path)["samples"] == 30  # The model was never trained.
    with pytest.raises(zoo.ZooError, match="Omit precision=bf16"):
        zoo.evaluate(shapes_directory, path, precision="bf16")
    assert "Omit device=cuda" in run_cli("predict", shapes_directory, "--model", path, "--device", "cuda")[2]
    assert "has a head" in run_cli("embed", shapes_directory, "--model", path, "--out", tmp_path / "out.npz")[2]
