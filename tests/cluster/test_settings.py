import dataclasses
import subprocess
import sys
from pathlib import Path

import pytest

from twostroke.cluster.draft_schedule import parse_draft_length
from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings


def test_arguments_take_the_type_of_their_setting():
    given = Settings(model=Path("/m"), draft_length=3, acceptance=2.5, decode=2.0, cors_origins=["*"], thinking=True)
    typed = Settings(model="/m", draft_length="3", acceptance="2.5", decode=2, cors_origins=("*",), thinking="on")
    assert given == typed and type(given.decode) is int and given.draft_schedule.lengths == (3,)
    assert dataclasses.replace(given, decode=None).decode == 1
    assert Settings(**dataclasses.asdict(Settings())) == Settings()
    assert Settings(log_dir="caf\udce9").log_dir == "caf\udce9"  # a file name that is not UTF-8
    with pytest.raises(dataclasses.FrozenInstanceError):
        given.decode = 3


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"decode": 1.5}, "--decode must be a whole number, not '1.5'"),
        ({"decode": True}, "--decode must be a whole number"),
        ({"port": 70000}, "--port must be at most 65535"),
        ({"max_queue": 2**31}, "--max-queue must be at most 2147483647"),
        ({"gpu_memory_fraction": 0}, "--gpu-memory-fraction must be at least 0.01"),
        ({"device": "tpu"}, "--device must be one of auto, cpu, cuda, not 'tpu'"),
        ({"model": ["a"]}, "--model must be a single value"),
        ({"api_key": 7}, "--api-key must be a single value in quotes"),
    ],
)
def test_a_bad_argument_is_a_user_error(given, message):
    with pytest.raises(UserError, match=message):
        Settings(**given)


def test_the_command_line_starts_without_the_libraries_that_check_files():
    code = "import sys, twostroke.cli.main; print({'pydantic_core', 'ruamel', 'platformdirs'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-P", "-c", code], text=True) == "set()\n"


def test_schedules():
    assert parse_draft_length(" Auto") is None
    assert parse_draft_length("0").length_at(99) == 0
    schedule = parse_draft_length("17-:3, 1:8, 2-16:6")
    assert [schedule.length_at(running) for running in (0, 1, 2, 16, 17, 10**6)] == [8, 8, 6, 6, 3, 3]
    assert schedule.lengths == (3, 6, 8)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1-16:6", "no range covers 17 or more"),
        ("1-4:6,6-:3", "no range covers 5 requests"),
        ("1-8:6,8-:3", "two ranges cover 8"),
        ("1-:6,9-:3", "two ranges cover 9"),
        ("4-1:2", "not a rising range"),
        ("17", "at most 16"),
        ("-1", "expected auto"),
        ("2.5", "expected auto"),
    ],
)
def test_bad_schedules(text, message):
    with pytest.raises(UserError, match=message):
        parse_draft_length(text)
