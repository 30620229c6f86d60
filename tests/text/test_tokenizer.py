import json

from twostroke.text.tokenizer import load_tokenizer


def test_a_damaged_tokenizer_cache_is_rebuilt(byte_level, tmp_path, monkeypatch):
    expected = load_tokenizer(byte_level).to_str()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("twostroke.text.tokenizer._digest", lambda folder: "entry")
    entry = tmp_path / "twostroke" / "tokenizers" / "entry.json"
    entry.parent.mkdir(parents=True)
    entry.write_text('{"pipeline": "cut sh')
    assert load_tokenizer(byte_level).to_str() == expected
    assert json.loads(entry.read_text())["special_tokens"] == {"eos_token": "<|im_end|>"}
