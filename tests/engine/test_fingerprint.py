"""Whatever changes a page's bits changes its hash, and the join check names it."""

import shutil

import pytest

from tests.support.runners import open_runner
from tests.support.tiny_families import YARN, edit_config
from twostroke.cluster import messages as m
from twostroke.cluster.pages import hash_seed
from twostroke.router.core.membership import Member, Membership


def join(runner):
    return m.Join(m.PROTOCOL, "decode", "worker", 1, "host", runner.identity.fingerprint, ("address",))


@pytest.mark.parametrize(
    ("config", "settings", "refusal"),
    [
        ({"rope_parameters": YARN}, {}, "its rope is"),
        ({"sliding_window": 22}, {}, "its sliding window is 22, but that of first is 21"),
        ({"rms_norm_eps": 1e-3}, {}, "its architecture is"),
        ({}, {"kv_dtype": "float16"}, "its KV layout is cpu/float16, but that of first is cpu/float32"),
        ({}, {"quantize": "int8"}, "its precision is int8"),
    ],
)
def test_a_worker_with_other_bits_has_other_hashes_and_is_refused(family, tmp_path, config, settings, refusal):
    folder = family("mistral")[0]
    edit_config(shutil.copytree(folder, tmp_path / "changed"), **config)
    first, second = join(open_runner(folder)), join(open_runner(tmp_path / "changed", **settings))
    membership = Membership(m.Fingerprint({}), 5)
    membership.add(Member("first", first, 0, 0))
    assert refusal in membership.join_check(second)
    assert hash_seed(first.fingerprint) != hash_seed(second.fingerprint)


def test_folders_and_sizes_change_no_hash(tiny_model, tiny_head, tmp_path):
    copies = shutil.copytree(tiny_model, tmp_path / "model"), shutil.copytree(tiny_head, tmp_path / "head")
    first, second = open_runner(tiny_model, tiny_head), open_runner(*copies, kv_tokens=64, max_model_len=50, threads=1)
    assert first.identity.fingerprint == second.identity.fingerprint


def test_another_arithmetic_may_join_but_has_other_hashes(tiny_model, tiny_head):
    first, second = (join(open_runner(tiny_model, tiny_head, draft_quantize=kind)) for kind in (None, "int8"))
    membership = Membership(m.Fingerprint({}), 5)
    membership.add(Member("first", first, 0, 0))
    assert membership.join_check(second) is None
    assert hash_seed(first.fingerprint) != hash_seed(second.fingerprint)
