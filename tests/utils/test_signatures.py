"""The source options are declared once, and reach every function and command that reads a dataset."""

import dataclasses
import inspect
import pydoc

import pytest
from docstring_parser import parse

import zoo
from zoo.cli.parser import call_command
from zoo.data.samples import SourceOptions
from zoo.training import config_file
from zoo.utils.signatures import accept_fields

FUNCTION_NAMES = ["inspect", "finetune", "evaluate", "compare"]
OPTION_NAMES = [field.name for field in dataclasses.fields(SourceOptions)]


@pytest.mark.parametrize("name", [*FUNCTION_NAMES, "DataSettings"])
def test_each_parameter_is_documented_once(name):
    function = getattr(zoo, name)
    parameters = inspect.signature(function).parameters
    assert set(OPTION_NAMES) <= set(parameters)
    assert sorted(entry.arg_name for entry in parse(inspect.getdoc(function)).params) == sorted(parameters)
    assert "decimal_mark: The decimal mark" in pydoc.plain(pydoc.render_doc(function))


@pytest.mark.parametrize("name", FUNCTION_NAMES)
def test_misspelled_keyword_is_rejected_with_a_suggestion(name):
    with pytest.raises(TypeError, match=rf"{name}\(\) got .* 'tag_seperator'. Did you mean tag_separator"):
        getattr(zoo, name)("data", "model", tag_seperator="|")


@pytest.mark.parametrize("name", FUNCTION_NAMES)
def test_invalid_value_is_rejected(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = {"evaluate": ["resnet18"], "compare": [["se_resnet18"]]}.get(name, [])
    with pytest.raises(zoo.ZooError, match=r"decimal_mark must be .* not ';'"):
        getattr(zoo, name)("data", *arguments, decimal_mark=";")


@pytest.mark.parametrize("missing_values", ["-999", "-1,-999", "none", "NA,?", "0.0", "", "None", "null", "#N/A"])
def test_command_line_passes_punctuation_unchanged(missing_values):
    @accept_fields(SourceOptions)
    def parse_options(**source_options):
        return SourceOptions(**source_options)

    arguments = ["--tag-separator", " ", "--decimal-mark", ",", "--missing-values", missing_values]
    expected = SourceOptions(tag_separator=" ", decimal_mark=",", missing_values=missing_values)
    assert call_command("parse", parse_options, arguments) == expected


@pytest.mark.parametrize("text", ["-1", "", " ", "None", "|", "1.0", "no"])
def test_config_file_preserves_option_text(text, tmp_path):
    config = zoo.Config(data=zoo.DataSettings("data", tag_separator=text, missing_values=text, decimal_mark=","))
    (tmp_path / "config.yaml").write_text(config_file.dump_config(config))
    assert config_file.read_config(tmp_path / "config.yaml").data.source_options == config.data.source_options
