"""A config gives the same result however it is saved or passed, or an error that names the cause."""

import base64
import copy
import json
import pickle
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsbackend.config import load_config
from dsbackend.config.source import MAX_CHARACTERS, MAX_DEPTH
from dsbackend.errors import ConfigError, UnsupportedError

PLAIN = {"train_batch_size": 8, "bf16": {"enabled": True}, "zero_optimization": {"reduce_bucket_size": 200000000}}
TEXT = json.dumps(PLAIN, indent=2)
TYPED_BY_HAND = """
# for two cards
{
  train_batch_size: "8"  // no comma
  'bf16': {"enabled": "true",},
  /* smaller than the default */
  "zero_optimization": {"reduce_bucket_size": 2e8},
}
"""


@pytest.fixture
def load_bytes(tmp_path):
    def load(content):
        path = tmp_path / "ds config.json"
        path.write_bytes(content)
        return load_config(path)

    return load


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode(),
        TYPED_BY_HAND.encode(),
        TYPED_BY_HAND.replace("\n", "\r").encode("utf-8-sig"),
    ],
    ids=["bom", "crlf", "by-hand", "by-hand-cr-bom"],
)
def test_ways_to_save_a_file_read_alike(load_bytes, content):
    config = load_bytes(content)
    assert config.model_dump() == load_config(PLAIN).model_dump()
    assert config.warnings == []


@pytest.mark.parametrize("encode", [base64.urlsafe_b64encode, base64.encodebytes])
def test_base64(encode):
    assert load_config(encode(TEXT.encode()).decode()).raw == PLAIN


def test_a_path_may_be_text_and_names_the_source(tmp_path):
    path = tmp_path / "ds.json"
    path.write_text(TEXT)
    config = load_config(str(path))
    assert (config.raw, config.source) == (PLAIN, str(path))


def test_a_dict_is_kept_and_not_changed():
    raw = {"bfloat16": {"enabled": "auto"}, "optimizer": {"type": "Adam", "params": {"lr": "auto", "eps": "1e-8"}}}
    before = copy.deepcopy(raw)
    config = load_config(raw)
    assert config.raw is raw
    assert raw == before
    assert load_config(config) is config


def test_a_config_can_be_sent_to_another_process():
    config = load_config({**PLAIN, "gradient_clipping": "auto"})
    assert pickle.loads(pickle.dumps(config)).auto_keys == ["gradient_clipping"]


def test_loading_imports_no_torch_and_prints_nothing():
    script = "import sys, dsbackend.config as c; c.load_config({'typo': 1}); sys.exit('torch' in sys.modules)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert (result.returncode, result.stdout, result.stderr) == (0, b"", b"")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"[1, 2]", "should be a JSON object"),
        (TEXT.encode("utf-16"), "not UTF-8"),
        (TEXT.encode("utf-16-le"), "not UTF-8"),
        ('{\n# caf\xe9\n"a": 1}'.encode("cp1252"), "line 2 is not UTF-8"),
        (b'{"fp16": {"enabled": true, "enabled": false}}', "enabled is given twice, as true and false"),
        (b'{\n"fp16": {"enabled": true\n}', "still open"),
        (b'{\n"fp16" {"enabled": true}}', "line 2, column"),
        (b'{"a": 1} /* never closed', "comment|line 1"),
        (b'{"gradient_clipping": 1e999}', "too large"),
        (b'{\n"bf16": {\n"enabled": True,\n}}', 'bf16.enabled is "True,".*lower case'),
        ('{\n\u201cbf16\u201d: {"enabled": true}}'.encode(), 'curly quotes.*Retype it as "bf16"'),
        ('{\n\u00a0\u00a0"bf16": {"enabled": true}}'.encode(), 'invisible characters.*Retype it as "bf16"'),
        (b" " * MAX_CHARACTERS + b"{}", "over 256 KiB"),
        (b'{"a":' * (MAX_DEPTH + 1) + b"1" + b"}" * (MAX_DEPTH + 1), "levels deep"),
        (b"[" * 100_000, "levels deep"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_the_cause(load_bytes, content, cause):
    with pytest.raises(ConfigError, match=f"ds config.json.*({cause})"):
        load_bytes(content)


@pytest.mark.parametrize(
    ("given_config", "cause"),
    [("configs/ds_confg.json", "ds_confg.json' is neither a file"), ("conf", "neither a file"), (TEXT, "JSON text")],
)
def test_text_that_is_no_config(given_config, cause):
    with pytest.raises(ConfigError, match=cause):
        load_config(given_config)


def test_other_things_that_are_no_config(tmp_path):
    with pytest.raises(ConfigError, match="cannot be read"):
        load_config(tmp_path)
    with pytest.raises(ConfigError, match="NoneType"):
        load_config(None)
    cycle = {}
    cycle["fp16"] = cycle
    with pytest.raises(ConfigError, match="levels deep"):
        load_config(cycle)


@given(st.integers(0, len(TYPED_BY_HAND)), st.integers(0, 200), st.text("{}[]\"':,/*\\\n e1-", max_size=3))
def test_damaged_text_never_escapes_as_another_error(start, length, inserted):
    text = TYPED_BY_HAND[:start] + inserted + TYPED_BY_HAND[start + length :]
    try:
        config = load_config(base64.b64encode(text.encode()).decode())
    except (ConfigError, UnsupportedError) as error:
        assert "config" in str(error)
    else:
        assert isinstance(config.raw, dict)
