"""Tokenizers in each form that a folder has them, against transformers or the format's own library."""

import base64
import json
import shutil

import pytest
import tiktoken
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from twostroke.checkpoint.config import Checkpoint
from twostroke.cluster.errors import UserError
from twostroke.text import tokenizer as module
from twostroke.text.detokenizer import TokenBytes
from twostroke.text.tokenizer import eos_token_ids, load_spec, load_tokenizer

TEXT = "It rains. We're in天気, 12345 naïve 🦜\n\n  ok"
MERGED = [b"in", b"ra", b"rain", b" rain", b"12", b"34", b"1234", b"n\xe5", b"\xe5\xa4", "天".encode()]
RANKS = {token: rank for rank, token in enumerate([bytes([byte]) for byte in range(256)] + MERGED)}
PIECES = [r"[\p{Han}]+", r" ?[\p{L}&&[^\p{Han}]]+", r"\p{N}{1,4}", r"\s+(?!\S)", r"[\s\S]"]


@pytest.fixture
def folder(byte_level, tmp_path):
    return shutil.copytree(byte_level, tmp_path / "model")


def edit_json(path, *removed, **changes):
    entries = {key: value for key, value in json.loads(path.read_text()).items() if key not in removed}
    path.write_text(json.dumps(entries | changes))


def assert_reads_as_in_transformers(folder, text=TEXT):
    spec, oracle = load_spec(folder), AutoTokenizer.from_pretrained(folder)
    tokenizer = spec.build()
    assert (ids := tokenizer.encode(text).ids) == oracle(text).input_ids
    assert b"".join(map(TokenBytes(tokenizer).__getitem__, ids)).decode() == oracle.decode(ids)
    assert len(ids) > 10 and spec.special_tokens == oracle.special_tokens_map
    return spec, oracle


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-9],
        lambda data: b"[" * 10**5,
        lambda data: data.replace(b"im_end", b"im_enD"),
    ],
    ids=["empty", "cut short", "garbage", "still valid"],
)
def test_a_damaged_cache_entry_is_made_again(byte_level, tmp_path, monkeypatch, damage):
    expected, calls = load_spec(byte_level), []
    monkeypatch.setenv("TWOSTROKE_CACHE", str(tmp_path))
    monkeypatch.setattr(module, "_describe_in_child", lambda _: calls.append(1) or json.dumps(vars(expected)).encode())
    assert load_spec(byte_level) == load_spec(byte_level) == expected and len(calls) == 1
    [entry] = tmp_path.rglob("*.json")
    entry.write_bytes(damage(entry.read_bytes()))
    assert load_spec(byte_level) == load_spec(byte_level) == expected and len(calls) == 2


def test_an_old_save_with_only_a_vocabulary_merges_and_named_templates(folder):
    Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    (folder / "added_tokens.json").write_text('{"<pad>": 340}')
    (folder / "special_tokens_map.json").write_text('{"pad_token": {"content": "<pad>"}}')
    templates = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "with tools"}]
    edit_json(folder / "tokenizer_config.json", tokenizer_class="Qwen2Tokenizer", chat_template=templates)
    spec, oracle = assert_reads_as_in_transformers(folder, TEXT + "<pad>")
    assert spec.chat_templates == oracle.chat_template == {"default": "plain", "tool_use": "with tools"}


def test_a_trainer_s_save_with_padding_truncation_and_template_files(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder, pad_token="<|endoftext|>")
    tokenizer([TEXT], padding="max_length", truncation=True, max_length=5)  # which stay in tokenizer.json
    tokenizer.chat_template = {"default": "plain", "tool_use": "with tools"}
    tokenizer.save_pretrained(folder)
    edit_json(folder / "tokenizer_config.json", chat_template="stale")
    edit_json(folder / "config.json", eos_token_id=[0, -1])
    spec, oracle = assert_reads_as_in_transformers(folder)
    assert spec.chat_templates == oracle.chat_template == {"default": "plain", "tool_use": "with tools"}
    assert eos_token_ids(Checkpoint.open(folder)) == (0, oracle.eos_token_id) == (0, 2)


def test_only_mistral_s_tekken_file(folder):
    vocab = [{"rank": rank, "token_bytes": base64.b64encode(token).decode()} for token, rank in RANKS.items()]
    special = [{"rank": rank, "token_str": token} for rank, token in enumerate(["<unk>", "<s>", "</s>"])]
    config = {"pattern": "|".join(PIECES), "default_num_special_tokens": 5}
    (folder / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocab, "special_tokens": special}))
    (folder / "tokenizer.json").unlink()
    edit_json(folder / "tokenizer_config.json", eos_token="</s>")
    edit_json(folder / "config.json", model_type="mistral")
    assert_reads_as_in_transformers(folder)


@pytest.fixture
def kimi(folder):
    (folder / "tokenizer.json").unlink()
    (folder / "tiktoken.model").write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(t), r) for t, r in RANKS.items()))
    added = {"266": {"content": "[EOS]", "special": True}, "269": {"content": "<think>", "special": False}}
    code = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
    changes = {"tokenizer_class": "TikTokenTokenizer", "auto_map": code, "added_tokens_decoder": added}
    edit_json(folder / "tokenizer_config.json", eos_token="[EOS]", **changes)
    edit_json(folder / "config.json", model_type="kimi_k2")
    return folder


def test_kimi_s_tiktoken_file_is_split_by_its_own_pattern_and_no_code_runs(kimi):
    source = f"raise SystemExit(1)\nclass TikTokenTokenizer:\n    pat_str = '|'.join({PIECES!r})\n"
    (kimi / "tokenization_kimi.py").write_text(source)
    added = {"[EOS]": 266, "<think>": 269}
    oracle = tiktoken.Encoding("kimi", pat_str="|".join(PIECES), mergeable_ranks=RANKS, special_tokens=added)
    tokenizer, text = load_tokenizer(kimi), f"<think>{TEXT}[EOS]"
    assert tokenizer.encode(text).ids == oracle.encode(text, allowed_special="all")
    assert TokenBytes(tokenizer).special_ids & {266, 269} == {266}


def test_what_cannot_be_loaded_is_named(kimi):
    def refusal():
        with pytest.raises(UserError) as caught:
            load_spec(kimi)
        return str(caught.value)

    assert "no tokenization_*.py has the `pat_str`" in refusal()
    (kimi / "tiktoken.model").rename(kimi / "tokenizer.model")
    assert "it needs the model's own Python code, which is never run" in refusal()
    (kimi / "tokenizer.model").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "tokenizer.model: it is a Git LFS pointer" in refusal()
    (kimi / "tokenizer.model").unlink()
    assert "has no tokenizer" in refusal()
