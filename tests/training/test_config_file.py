"""Config files: the code that they can name, and the credentials and text that they store."""

import json
import sys

import pytest
import yaml
from lightning.pytorch import callbacks, loggers, plugins, strategies

import zoo
from zoo.training.config_file import build_trainer_arguments, dump_config, fill_trainer_defaults, read_config
from zoo.utils.redaction import redact_urls

CLASS_SPEC = {"class_path": "user_module.UserCallback"}
UNTRUSTED_CONFIGS = [
    {"trainer": {"callbacks": [CLASS_SPEC]}},
    {"trainer": {"callbacks": "user_module.UserCallback"}},
    {"trainer.callbacks+": ["user_module.UserCallback"]},
    {"trainer": {"logger": json.dumps(CLASS_SPEC)}},
    {"trainer": {"callbacks": '[{class_path: "user\\x5fmodule\\x2eUserCallback"}]'}},
    {"trainer": json.dumps({"callbacks": [CLASS_SPEC]})},
    {"trainer": "trainer.yaml"},
    {"trainer": {"callbacks": {"class_path": "LambdaCallback", "init_args": {"setup": "user_module.hook"}}}},
    {"trainer": {"callbacks": {"class_path": "LambdaCallback", "dict_kwargs": {"setup": "torch.hub.load"}}}},
    {
        "trainer.strategy": "DDPStrategy",
        "trainer.strategy.ddp_comm_hook": "lightning.pytorch.strategies.ddp.torch.load",
    },
    {"model_options": {"act_layer": CLASS_SPEC}},
]


@pytest.fixture
def write_config(tmp_path, monkeypatch):
    """A function that writes a config beside the importable `user_module`, and returns its path."""
    source = "import lightning\nclass UserCallback(lightning.Callback): pass\ndef hook(*args): pass\n"
    (tmp_path / "user_module.py").write_text(source)
    (tmp_path / "trainer.yaml").write_text(yaml.safe_dump({"callbacks": [CLASS_SPEC]}))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("ZOO_TRUSTED_MODULES", raising=False)

    def write_values(values):
        (path := tmp_path / "config.yaml").write_text(values if isinstance(values, str) else yaml.safe_dump(values))
        return path

    yield write_values
    sys.modules.pop("user_module", None)


@pytest.mark.parametrize("values", UNTRUSTED_CONFIGS)
def test_config_file_cannot_import_other_code(write_config, run_cli, values):
    with pytest.raises(zoo.ZooError, match=r"ZOO_TRUSTED_MODULES|must be a mapping"):
        zoo.train(path := write_config(values))
    exit_code, _, stderr = run_cli("train", "--config", path, "--print_config")
    assert exit_code and ("ZOO_TRUSTED_MODULES" in stderr or "must be a mapping" in stderr)
    assert "user_module" not in sys.modules


def test_file_of_trainer_options_cannot_import_other_code(write_config, run_cli, tmp_path):
    exit_code, _, stderr = run_cli("train", f"--trainer={tmp_path / 'trainer.yaml'}", "--print_config")
    assert exit_code and "ZOO_TRUSTED_MODULES=user_module" in stderr and "user_module" not in sys.modules
    assert "max_epochs: 7" in run_cli("train", "--trainer", write_config({"max_epochs": 7}), "--print_config")[1]


def test_own_class_is_usable_from_an_option_or_a_trusted_module(write_config, run_cli, monkeypatch):
    assert run_cli("train", "--trainer.callbacks+=user_module.UserCallback", "--print_config")[0] == 0
    path = write_config(UNTRUSTED_CONFIGS[0])
    monkeypatch.setenv("ZOO_TRUSTED_MODULES", "user")
    with pytest.raises(zoo.ZooError, match="ZOO_TRUSTED_MODULES=user_module"):
        read_config(path)
    monkeypatch.setenv("ZOO_TRUSTED_MODULES", "other, user_module")
    assert type(build_trainer_arguments(read_config(path))["callbacks"][0]).__name__ == "UserCallback"


def test_lightning_classes_are_usable_and_survive_a_run_config(write_config):
    checkpoint_args = {"filename": "{epoch}-{val_loss:.2f}.best", "monitor": "val.loss"}
    trainer = {
        "callbacks": [{"class_path": "lightning.pytorch.callbacks.ModelCheckpoint", "init_args": checkpoint_args}],
        "logger": {"class_path": "CSVLogger", "init_args": {"save_dir": "logs/a.b"}},
        "strategy": {"class_path": "DDPStrategy", "init_args": {"process_group_backend": "gloo"}},
        "plugins": ["lightning.pytorch.plugins.environments.LightningEnvironment"],
        "profiler": "simple",
    }
    config = fill_trainer_defaults(read_config(write_config({"trainer": trainer})))
    arguments = build_trainer_arguments(read_config(write_config(dump_config(config))))
    assert isinstance(arguments["callbacks"][0], callbacks.ModelCheckpoint)
    assert isinstance(arguments["logger"], loggers.CSVLogger)
    assert isinstance(arguments["strategy"], strategies.DDPStrategy)
    assert isinstance(arguments["plugins"][0], plugins.ClusterEnvironment)


def test_credentials_are_not_stored_or_printed_and_are_requested_again(write_config, run_cli):
    logger = {"class_path": "CSVLogger", "init_args": {"save_dir": "https://me:hunter1@127.0.0.1/logs"}}
    values = {"model": "resnet18", "model_options": {"token": "hunter2"}, "trainer": {"logger": logger}}
    path = write_config(values | {"data": {"source": "https://127.0.0.1/a.tar?sig=hunter3"}})
    exit_code, printed, _ = run_cli("train", "--config", path, "--print_config")
    stored = dump_config(read_config(path))
    assert exit_code == 0 and "a.tar" in printed and "hunter" not in printed + stored
    with pytest.raises(zoo.ZooError, match=r"again: model_options\.token, trainer\.logger\.init_args\.save_dir"):
        zoo.train(write_config(stored))
    assert "hunter" not in run_cli("train", "https://127.0.0.1/a.tar?sig=hunter3")[2]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("at https://me:p@ss@host:80/a.tar?x=1&y=2.", "at https://REDACTED@host:80/a.tar?REDACTED."),
        ("https://token@host/a@b.tar", "https://REDACTED@host/a@b.tar"),
        ("simplecache::s3://id:se/cret@bucket/a.tar", "simplecache::s3://REDACTED@bucket/a.tar"),
        ("http://h/a.tar?x::http://h/b.tar?y", "http://h/a.tar?REDACTED::http://h/b.tar?REDACTED"),
        ("url='http://[::1]/a?x=1'", "url='http://[::1]/a?REDACTED'"),
        ("/data/https:/host/a.jpg?x=1", "/data/https:/host/a.jpg?REDACTED"),
        *((text, text) for text in ("hf://datasets/me/a@main/0.tar", "http://h:80/a@b", "abfs://box@me/a", "C:/a?b")),
    ],
)
def test_only_credentials_are_redacted(text, expected):
    assert redact_urls(text) == expected == redact_urls(expected)


@pytest.mark.parametrize(
    "text", ["null", "~", "#N/A", "---", "", " ", "\n", "1e3", "0o17", "-1", "true", "[a]", "a: b", None]
)
def test_text_options_survive_a_config_file(tmp_path, text):
    data = zoo.DataSettings(label_column=text, group_column=2, tag_separator=text, missing_values=text)
    (path := tmp_path / "config.yaml").write_text(dump_config(zoo.Config(positive=text, data=data)))
    config = read_config(path)
    assert (config.positive, config.data.source_options) == (text, data.source_options)
