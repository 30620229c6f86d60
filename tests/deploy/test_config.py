import os
import re

import pytest
from hypothesis import given, settings, strategies

from tests.support.checkout import REPOSITORY
from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings, flag_name
from twostroke.deploy.config import FIELDS, changed_values, load_settings, settings_from_mapping


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.delenv("TWOSTROKE_API_KEY", raising=False)
    monkeypatch.delenv("TWOSTROKE_SECRET", raising=False)

    def load_text(text, **flags):
        (tmp_path / "config.yaml").write_text(text)
        return load_settings(tmp_path / "config.yaml", flags)

    return load_text


def test_flags_override_the_environment_which_overrides_the_file(load, monkeypatch):
    text = "version: 1\nmodel: m\nport: 1\ndecode: 2\napi_key: file"
    assert load(text, port="3", decode=None) == Settings(model="m", port=3, decode=2, api_key="file")
    monkeypatch.setenv("TWOSTROKE_API_KEY", "environment")
    assert load(text).api_key == "environment"
    assert load(text, api_key="flag").api_key == "flag"


@pytest.mark.parametrize(
    ("text", "name", "value"),
    [
        ("", "port", 8000),
        ("Draft-Length: 3", "draft_length", "3"),
        ("--draft-length: 1-16:6,17-:3", "draft_length", "1-16:6,17-:3"),
        ("kv tokens: 65,536", "kv_tokens", 65536),
        ("kv_tokens: 1e5", "kv_tokens", 100_000),
        ("kv_tokens: auto", "kv_tokens", None),
        ("max_model_len: 8k", "max_model_len", 8000),
        ("max_model_len: 8K", "max_model_len", 8192),
        ("step_tokens: 25.6k", "step_tokens", 25_600),
        ("kv_store_bytes: 10GB", "kv_store_bytes", 10**10),
        ("kv_host_bytes: 1.5 gib", "kv_host_bytes", 3 * 2**29),
        ("max_body_bytes: 2M", "max_body_bytes", 2**21),
        ("max_body_bytes: 4096 B", "max_body_bytes", 4096),
        ("kv_store: ~/kv/", "kv_store", os.path.expanduser("~/kv")),
        ("kv_store: kv", "kv_store", os.path.abspath("kv")),
        ("kv_store: REDIS://:Sesame@store:6379/1", "kv_store", "redis://:Sesame@store:6379/1"),
        ("served_model_name: a, b", "model_names", ("a, b",)),
        ("served_model_name: [a]", "served_model_name", "a"),
        ("served_model_name: [b, 3.10, b]", "model_names", ("b", "3.10")),
        ("port: ' 81 '", "port", 81),
        ("device: CPU", "device", "cpu"),
        ("draft: None", "draft", "none"),
        ("draft: DSpark", "draft", "dspark"),
        ("draft: MTP", "draft", "mtp"),
        ("acceptance: Golden\ndraft_length: 3", "acceptance", "golden"),
        ("quantize: none", "quantize", None),
        ("thinking: on", "thinking", "on"),
        ("thinking: false", "thinking", "off"),
        ("reproducible: Yes", "reproducible", True),
        ("cors_origins: [http://a, http://b]", "cors_origins", ("http://a", "http://b")),
        ("cors_origins: http://a, http://b", "cors_origins", ("http://a", "http://b")),
        ("acceptance: 2.5\ndraft_length: 3", "acceptance", "2.5"),
        ("served_model_name: 3.10", "served_model_name", "3.10"),
        ('{"served_model_name": "a\\u00a0\\ud83d\\udc69\\u200d"}', "served_model_name", "a\xa0\U0001f469\u200d"),
        ("served_model_name: ''", "served_model_name", None),
        ("```yaml\nport: 81\n```\n", "port", 81),
        ("api_key: 007", "api_key", "007"),
        ("slurm: true", "port", 0),
    ],
)
def test_values_as_people_write_them(load, text, name, value):
    assert getattr(load(text), name) == value


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prefil: 2", "unknown setting 'prefil'; did you mean prefill?"),
        ("port: eighty", "port must be a whole number, not 'eighty'"),
        ("port: 80.5", "port must be a whole number"),
        ("port: true", "port must be a whole number"),
        ("port: 70000", "config.yaml: port must be at most 65535, not '70000'"),
        ("kv_tokens: 4GB", "kv_tokens counts tokens, not bytes"),
        ("kv_host_bytes: 4 gigs", "kv_host_bytes must be a whole number"),
        ("ssl_keyfile: key.pem", "--ssl-keyfile needs --ssl-certfile"),
        ("decode: 0", "config.yaml: decode must be at least 1"),
        ("heartbeat_timeout: nan", "heartbeat_timeout must be a number, not 'nan'"),
        ("device: tpu", "device must be one of auto, cpu, cuda"),
        ("overlap: maybe", "overlap must be one of auto, on, off, not 'maybe'"),
        ("log_text: maybe", "log_text must be on or off, not 'maybe'"),
        ("port: 1\nPort: 2", "gives 'Port' twice"),
        ("model: [a, b]", "model must be a single value"),
        ("- port", "must hold `name: value` pairs"),
        ("version: 2", "this release reads version 1"),
        ("acceptance: golden", "needs a fixed --draft-length"),
        ("acceptance: high\ndraft_length: 3", "must be real, golden or a number"),
        ("port_range: 9-1", "--port-range must look like"),
        ("api_key: ''", "api_key must be some text"),
        ('model: "a\\nb"', "model must be one line of text"),
        ("secret: short", "at least 16 characters"),
    ],
)
def test_a_bad_config_names_the_setting(load, text, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load(text)


def test_a_draft_s_folder_may_be_named_dspark(load, tmp_path, monkeypatch):
    (tmp_path / "DSpark").mkdir()
    monkeypatch.chdir(tmp_path)
    assert load("draft: DSpark").draft == "DSpark"


def test_secrets_are_read_from_a_file_and_never_shown(load, tmp_path):
    (tmp_path / "secret").write_text("0123456789abcdefgh\r\n")
    loaded = load("api_key: open-sesame", secret_file=str(tmp_path / "secret"))
    assert loaded.secret == "0123456789abcdefgh"
    assert "0123456789" not in repr(loaded) and "sesame" not in repr(loaded)
    for value in ("[open-sesame, other]", "[[open-sesame]]", "{open: sesame}"):
        with pytest.raises(UserError) as error:
            load(f"api_key: {value}")
        assert "sesame" not in str(error.value)


@pytest.mark.parametrize("url", ["http://:sesame@store", "redis://:sesame/1@store", "redis:/:sesame@store"])
def test_a_bad_store_url_is_refused_without_its_password(load, url):
    with pytest.raises(UserError, match="kv_store must be a folder or redis://") as error:
        load(f"kv_store: {url}")
    assert "sesame" not in str(error.value)


def test_a_secret_file_may_have_several_lines(load, tmp_path):
    (tmp_path / "secret").write_text("0123456789\nabcdefgh\n")
    loaded = load("", secret_file=str(tmp_path / "secret"))
    assert loaded.secret == settings_from_mapping(changed_values(loaded)).secret == "0123456789\nabcdefgh"


def test_settings_survive_the_way_to_a_child():
    original = Settings(model="a b", cors_origins=("*",), reproducible=True, gpu_memory_fraction=0.45, thinking="off")
    assert settings_from_mapping(changed_values(original)) == original


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    strategies.sampled_from(sorted(FIELDS)),
    strategies.one_of(
        strategies.text(), strategies.floats(), strategies.integers(), strategies.lists(strategies.none())
    ),
)
def test_any_value_is_taken_or_refused_in_one_line(name, value):
    try:
        taken = settings_from_mapping({name: value})
    except UserError as error:
        assert "\n" not in str(error)
    else:
        assert settings_from_mapping(changed_values(taken)) == taken


def test_the_manual_lists_exactly_the_flags():
    listed = re.findall(r"^\| `(--[a-z-]+)", (REPOSITORY / "docs/configuration.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(flag_name(name) for name in FIELDS if name not in ("model", "secret"))
