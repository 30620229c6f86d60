"""Models by name: from an empty cache, from what other tools left in it, and while the hub can't be reached."""

import json
import logging
import shutil
import time

import huggingface_hub
import pytest
import transformers.utils.hub
from huggingface_hub import constants, hf_api, hf_hub_download, snapshot_download
from huggingface_hub.utils import _http
from rich.filesize import decimal
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tests.checkpoint.mock_hub import NAME, serving
from tests.support.clusters import wait_for
from tests.support.tiny_families import edit_config, write_family
from twostroke.checkpoint import download
from twostroke.checkpoint.config import Checkpoint
from twostroke.checkpoint.hub import is_cached, resolve
from twostroke.checkpoint.tensor_index import fingerprint
from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings
from twostroke.deploy.checks import fetch_model
from twostroke.deploy.revisions import with_folders

TEXT = {"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = write_family(tmp_path_factory.mktemp("published"), "qwen3", shard="200KB")
    (folder / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.6}')
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    for name in ("README.md", "consolidated.safetensors", "pytorch_model.bin", "original/model.safetensors"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("not needed")
    return folder


@pytest.fixture
def published(original, tmp_path):
    return shutil.copytree(original, tmp_path / "published")


@pytest.fixture
def hub(original, tmp_path, monkeypatch):
    """The client reads its environment once, as it is imported, so its settings are replaced here."""
    with serving() as hub:

        def only_the_mock(request):
            assert str(request.url).startswith(hub.url)
            hook(request)

        hook = _http.hf_request_event_hook
        monkeypatch.setattr(_http, "hf_request_event_hook", only_the_mock)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("TWOSTROKE_CACHE", str(tmp_path / "own cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        for api in (hf_api.api, transformers.utils.hub.hf_api()):
            monkeypatch.setattr(api, "endpoint", hub.url)
        huggingface_hub.close_session()
        hub.publish(original)
        yield hub
        huggingface_hub.close_session()


def load_in_transformers():
    AutoModelForCausalLM.from_pretrained(NAME)
    AutoTokenizer.from_pretrained(NAME)


def interrupted():
    sorted(resolve(NAME).glob("model-*"))[1].resolve().unlink()


LEFT_BY = {
    "nothing": lambda: None,
    "AutoConfig": lambda: AutoConfig.from_pretrained(NAME),
    "AutoTokenizer": lambda: AutoTokenizer.from_pretrained(NAME),
    "AutoModel": lambda: AutoModelForCausalLM.from_pretrained(NAME),
    "one file": lambda: hf_hub_download(NAME, "tokenizer.json"),
    "a download of the weights": lambda: snapshot_download(NAME, allow_patterns=["model*", "config.json"]),
    "a cleaned cache": interrupted,
}


@pytest.mark.parametrize("tool", LEFT_BY)
def test_the_rest_is_fetched_once_and_then_the_network_is_not_needed(hub, original, tool):
    LEFT_BY[tool]()
    before = len(hub.downloads)
    text = Checkpoint.open(NAME, weights=False)
    assert text.generation_config["temperature"] == 0.6
    assert {path.name for path in text.folder.iterdir()} >= TEXT
    assert not any(name.endswith(".safetensors") for name in hub.downloads[before:])

    assert fingerprint(resolve(NAME)) == fingerprint(original)
    assert set(hub.downloads) == TEXT | {path.name for path in original.glob("model*")}
    assert len(hub.downloads) == len(set(hub.downloads)) + (tool == "a cleaned cache")
    hub.requests.clear()
    assert resolve(NAME) == resolve(NAME, weights=False) == text.folder and not hub.requests


def test_a_mirror_need_not_list_trees_and_the_hubs_cache_alone_tells_that_nothing_is_missing(
    hub, published, tmp_path, monkeypatch
):
    (published / "chat_template.jinja").unlink()
    hub.publish(published)
    hub.lists_trees = False
    assert fingerprint(resolve(NAME)) == fingerprint(published)
    assert not huggingface_hub.scan_cache_dir(constants.HF_HUB_CACHE).warnings
    monkeypatch.setenv("TWOSTROKE_CACHE", str(tmp_path / "another cache"))
    hub.requests.clear()
    assert resolve(NAME) and not hub.requests


def test_what_transformers_loaded_needs_no_network(hub, published):
    (published / "chat_template.jinja").unlink()
    (published / "generation_config.json").unlink()
    hub.publish(published)
    load_in_transformers()
    hub.requests.clear()
    assert fingerprint(resolve(NAME)) == fingerprint(published) and not hub.requests


@pytest.mark.parametrize("outage", [503, 401, "reset", "silence", "offline mode"])
def test_without_the_hub_a_cache_is_used_as_it_is_but_not_silently(hub, original, monkeypatch, caplog, outage):
    snapshot_download(NAME, ignore_patterns="generation_config.json")
    hub.outage = outage
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", outage == "offline mode")
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
    assert fingerprint(resolve(NAME)) == fingerprint(original)
    assert "may lack its sampling defaults" in caplog.text


def test_without_the_hub_and_the_weights_the_download_is_blamed(hub):
    AutoTokenizer.from_pretrained(NAME)
    hub.outage = 503
    with pytest.raises(UserError, match=r"downloading it failed.*503"):
        resolve(NAME)


@pytest.mark.parametrize(
    ("tool", "squashed", "updated"),
    [("AutoConfig", False, True), ("AutoModel", False, False), ("AutoModel", True, True)],
)
def test_cached_weights_keep_their_commit_while_the_hub_has_it(hub, published, tool, squashed, updated):
    LEFT_BY[tool]()
    first = hub.head
    if squashed:
        hub.commits.clear()
    edit_config(published, rms_norm_eps=1e-3)
    hub.publish(published)
    folders = resolve(NAME, weights=False), resolve(NAME)
    assert {folder.name for folder in folders} == {hub.head if updated else first}
    assert (folders[0] / "tokenizer.json").is_file()


def test_only_the_weights_that_are_read_are_downloaded(hub, published, tmp_path):
    shutil.copy(write_family(tmp_path / "whole", "qwen3") / "model.safetensors", published)
    hub.publish(published)
    resolve(NAME)
    assert [name for name in hub.downloads if name.endswith(".safetensors")] == ["model.safetensors"]


def test_shards_may_have_any_name(hub, published):
    index, shard = published / "model.safetensors.index.json", sorted(published.glob("model-*"))[0]
    index.write_text(index.read_text().replace(shard.name, "part[1].safetensors"))
    shard.rename(published / "part[1].safetensors")
    hub.publish(published)
    assert fingerprint(resolve(NAME)) == fingerprint(published)


@pytest.mark.parametrize(
    ("removed", "added", "named"),
    [
        ("", {"hf_quant_config.json": {"quantization": {"quant_algo": "INT8_SQ"}}}, "modelopt INT8_SQ"),
        ("", {"config.json": {"model_type": "gpt2", "max_position_embeddings": 8}}, "'gpt2' is not supported"),
        ("*.safetensors*", {}, "pytorch_model.bin, but that is a pickle"),
        ("config.json", {"adapter_config.json": {"base_model_name_or_path": "a/b"}}, "PEFT adapter for 'a/b'"),
    ],
)
def test_a_model_is_refused_before_its_weights_are_downloaded(hub, published, removed, added, named):
    for path in published.glob(removed) if removed else ():
        path.unlink()
    for name, value in added.items():
        (published / name).write_text(json.dumps(value))
    hub.publish(published)
    with pytest.raises(UserError, match=named):
        fetch_model(Settings(model=NAME), weights=True)
    assert not any(name.endswith((".safetensors", ".bin")) for name in hub.downloads)


def test_an_unknown_name(hub):
    with pytest.raises(UserError, match="not on Hugging Face"):
        resolve("owner/other")


@pytest.fixture
def tagged(hub, published):
    """The commit of the tag v1, which main has left behind."""
    hub.tags["v1"] = hub.head
    edit_config(published, rms_norm_eps=1e-3)
    hub.publish(published)
    return hub.tags["v1"]


@pytest.mark.parametrize("main_is_cached", [False, True])
def test_a_revision_is_fetched_once_whatever_the_cache_holds_of_main(hub, tagged, main_is_cached):
    if main_is_cached:
        resolve(NAME)
    folder = resolve(NAME, revision="v1")
    assert folder.name == tagged and Checkpoint.open(folder).config["rms_norm_eps"] != 1e-3
    hub.requests.clear()
    assert resolve(NAME, revision="v1") == resolve(NAME, revision=tagged) == folder and not hub.requests
    assert resolve(NAME).name == hub.head


def test_a_launch_holds_on_to_the_commits_that_it_found(hub, tagged):
    settings = fetch_model(Settings(NAME, revision="v1", draft=NAME, draft_revision="main"), weights=True)
    assert (settings.model, settings.revision, settings.draft_revision) == (NAME, tagged, hub.head)
    hub.tags["v1"], hub.outage = hub.head, 503
    role = with_folders(settings, weights=True)
    assert role.model.endswith(tagged) and role.draft.endswith(hub.head) and role.model_names == (NAME,)


def test_a_revision_that_does_not_exist_is_never_replaced_by_another(hub, original):
    resolve(NAME)
    for revision in ("v9", "0" * 40):
        with pytest.raises(UserError, match=f"has no branch, tag or commit '{revision}'"):
            resolve(NAME, revision=revision)
    with pytest.raises(UserError, match="only a Hugging Face name has revisions"):
        resolve(str(original), revision="v1")
    with pytest.raises(UserError, match="--draft-revision needs a Hugging Face name as --draft"):
        Settings(NAME, draft_revision="v1")


def test_a_download_tells_its_bytes(hub, original, monkeypatch, caplog):
    sizes = [path.stat().st_size for path in original.glob("model-*")]
    monkeypatch.setattr(download, "REPORT_SECONDS", 0.01)
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 1024)
    halfway = f"downloading {NAME}: {decimal(sum(size // 2048 * 1024 for size in sizes))} of {decimal(sum(sizes))}"
    hub.halfway = lambda name: name.startswith("model-") and wait_for(lambda: halfway in caplog.text, timeout=60)
    with caplog.at_level(logging.INFO, "twostroke"):
        resolve(NAME)
    assert halfway in caplog.text and caplog.messages[-1].startswith(f"downloaded {decimal(sum(sizes))} in")


def test_ctrl_c_ends_a_download_that_the_next_start_completes(hub, original, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    folder = resolve(NAME, weights=False)
    hub.halfway = lambda name: time.sleep(0.2 * name.startswith("model-"))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(download, "wait", lambda calls, *rest: interrupt() if calls else ((), ()))
        resolve(NAME)
    assert not is_cached(NAME) and not is_cached(str(folder))
    assert resolve(NAME) == folder and fingerprint(folder) == fingerprint(original)


@pytest.mark.long
def test_a_model_that_is_too_large_for_the_host_is_refused_before_its_weights_are_downloaded(hub, published):
    edit_config(published, hidden_size=2**17, intermediate_size=2**24)
    hub.publish(published)
    with pytest.raises(UserError, match=rf"{NAME} won't fit: with [\d.]+ TB of weights.*No flag makes it fit"):
        fetch_model(Settings(NAME, revision="main", device="cpu"), weights=True)
    assert not any(name.endswith(".safetensors") for name in hub.downloads)
