import json
import os
import sys
import threading

import pytest

from twostroke.cluster import files
from twostroke.cluster.errors import UserError


@pytest.fixture
def write(tmp_path):
    def write_file(content):
        path = tmp_path / "file"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_file


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(write, encoding, line_end):
    assert files.read_text(write(f"café{line_end}“tea”{line_end}".encode(encoding))) == "café\n“tea”\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", ["", "¿Qué? ¡Sí!", "été à Noël", "%s »%s«: %s", "# coding: cp1252\nname: Müller"])
def test_short_and_odd_text_is_neither_refused_nor_garbled(write, text, encoding):
    assert files.read_text(write(text.encode(encoding))) == text


@pytest.mark.parametrize(
    "content",
    [
        b"\x00\x01\x02",
        "天気".encode()[:-1],
        "Is the café open today? ".encode() * 9 + b"\xe9",
        "a".encode("utf-16") + b"\xd8",
        "Расскажите подробно, почему небо голубое".encode("cp1251"),
    ],
)
def test_binary_damaged_and_foreign_text_is_refused(write, content):
    with pytest.raises(UserError, match="not a text file"):
        files.read_text(write(content))


def test_a_missing_file_and_a_folder_are_named(tmp_path):
    for path, reason in ((tmp_path / "none", "No such file"), (tmp_path, "Is a directory")):
        with pytest.raises(UserError, match=f"cannot read {path}: {reason}"):
            files.read_text(path)


def test_the_size_limit_holds_for_files_and_pipes(write, tmp_path):
    assert files.read_text(write("12345"), max_bytes=5) == "12345"
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_text, args=["123456"], daemon=True).start()
    for path in (write("123456"), tmp_path / "pipe"):
        with pytest.raises(UserError, match="limit of 5 bytes"):
            files.read_text(path, max_bytes=5)


@pytest.mark.parametrize("read", [files.read_json, files.read_yaml])
def test_nesting_is_limited(write, read):
    def nested(depth):
        return "[" * depth + "1" + "]" * depth

    assert read(write(nested(files.MAX_DEPTH))) == json.loads(nested(files.MAX_DEPTH))
    for depth in (files.MAX_DEPTH + 1, 100_000):
        with pytest.raises(UserError, match="nested more than 64 deep"):
            read(write(nested(depth)))


def test_yaml_scalars_read_as_written(write):
    text = "a: on\nb: no\nc: 1:30\nd: 010\ne: 1e-3\nf: 2026-01-02\ng: True\nh:\ni: 4-:2\nj: 0x1f\nk: ="
    assert files.read_yaml(write(text)) == {
        "a": "on",
        "b": "no",
        "c": "1:30",
        "d": 10,
        "e": 0.001,
        "f": "2026-01-02",
        "g": True,
        "h": None,
        "i": "4-:2",
        "j": "0x1f",
        "k": "=",
    }
    assert files.read_yaml(write("%YAML 1.1\n---\n[no, 010]")) == ["no", 10]
    assert files.read_yaml(write("[3.10, 007, true]"), numbers=False) == ["3.10", "007", True]


@pytest.mark.parametrize(
    "text",
    [
        "a:\n\tb: 1\n",
        "a:\n  <<: {b: 0}\n\tb: 1\n",
        '{\n\t"a": {"b": 1}\n}',
        "---\na: {b: 1}\n---\n",
        "a:\n  <<: {b: 0}\n  b: 1\t# note\n",
        "a:\n\u00a0\u00a0b:\u00a01\n",
    ],
)
def test_ordinary_forms_of_yaml(write, text):
    assert files.read_yaml(write(text)) == {"a": {"b": 1}}


def test_flow_mappings_with_empty_values_and_tabs(write):
    assert files.read_yaml(write("{a:, b: x\ty, 'c:': 1, d:}")) == {"a": None, "b": "x y", "c:": 1, "d": None}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\nb: 2\na: 3", "line 3 repeats the key 'a'"),
        ("<<: {b: 1}\na: 1\na: 3", "line 3 repeats the key 'a'"),
        ("a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(30)), "expand"),
        ("a: [1\nb: 2", "line 2, is not valid YAML"),
        ("a:\n  b:\n\tc: 1", "tabs, first in line 3, leave its indentation unclear"),
        ("a: 1\n---\nb: 2", "more than one document"),
        ("a: &x [*x]", "contains it"),
        ("a: !!python/name:os.getcwd", "not valid YAML"),
        ("a: !!bool maybe", "cannot read"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)), "aliases expand"),
    ],
)
def test_bad_yaml_names_its_fault(write, text, message):
    with pytest.raises(UserError, match=message):
        files.read_yaml(write(text))


def test_writing_replaces_the_whole_file_and_follows_a_link(tmp_path):
    target, link = tmp_path / "new/file", tmp_path / "link"
    files.write_text(target, "a longer text", mode=0o600)
    assert target.stat().st_mode & 0o777 == 0o600
    link.symlink_to(target)
    files.write_text(link, "short")
    assert target.read_text() == "short" and link.is_symlink() and os.listdir(target.parent) == ["file"]
    with pytest.raises(UserError, match="cannot write"):
        files.write_text(target / "beneath", "")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have cache folders of their own")
def test_the_cache_folder_follows_the_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("TWOSTROKE_CACHE", "")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert files.cache_dir() == tmp_path / ".cache/twostroke"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert files.cache_dir() == tmp_path / "xdg/twostroke"
    monkeypatch.setenv("TWOSTROKE_CACHE", str(tmp_path / "own"))
    assert files.cache_dir() == tmp_path / "own"
