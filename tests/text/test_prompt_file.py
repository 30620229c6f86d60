import json

import pytest

from twostroke.cluster.errors import UserError
from twostroke.text.prompt_file import FilePrompt, read_prompts

QUESTIONS = ["Où est le café?", 'Say "hi", twice']


def lines(records):
    return "\n\n".join(json.dumps(record, ensure_ascii=False) for record in records) + "\n"


def sharegpt(question):
    turns = [("gpt", "cut off"), ("human", question), ("gpt", "Yes."), ("human", "More?")]
    return {"id": "x", "conversations": [{"from": speaker, "value": text} for speaker, text in turns]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.txt", "\n\n".join(QUESTIONS)),
        ("p.jsonl", lines({"Prompt": each} for each in QUESTIONS)),
        ("p.txt", lines({"turns": [each, "And then?"]} for each in QUESTIONS)),
        ("p.jsonl", lines({"messages": [{"role": "User", "content": [{"text": each}]}]} for each in QUESTIONS)),
        ("p.json", json.dumps([*map(sharegpt, QUESTIONS), {"conversations": []}], indent=2)),
        ("p.json", f"```json\n{json.dumps(QUESTIONS)}\n```\n"),
        ("p.json", json.dumps({"prompts": QUESTIONS})),
    ],
)
def test_every_format_gives_the_same_prompts(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert read_prompts(tmp_path / name) == [FilePrompt(({"role": "user", "content": each},)) for each in QUESTIONS]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", "holds no prompts"),
        ('{"prompt": "a"}\n\n{"promt": "b"}', "line 3 has no prompt"),
        ('{"prompt": "a"}\n{"prompt": ', "line 2"),
        ('{"prompt": "a", "max_tokens": 0}', "max_tokens must be at least 1"),
        ('{"messages": [{"role": "cat", "content": "a"}]}', "unknown role 'cat'"),
        ("[" * 100_000, "nested too deep"),
    ],
    ids=range(6),
)
def test_a_bad_prompt_file_says_where(tmp_path, text, message):
    (tmp_path / "p.jsonl").write_text(text)
    with pytest.raises(UserError, match=message):
        read_prompts(tmp_path / "p.jsonl")
