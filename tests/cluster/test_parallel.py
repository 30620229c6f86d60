from twostroke.cluster.parallel import ParallelLayout
from twostroke.cluster.settings import Settings


def test_a_role_takes_its_own_flags_before_the_shared_ones():
    settings = Settings(tp=4, decode_tp=8, dp_attention=True, prefill_dp_attention=False, decode_expert_parallel=True)
    assert settings.layout("prefill") == ParallelLayout(4)
    assert settings.layout("decode") == ParallelLayout(8, dp_attention=True, expert_parallel=True)
    own = settings.for_role("decode")
    assert own.layout() == own.layout("prefill") == settings.layout("decode")


def test_one_rank_has_one_layout():
    assert Settings(tp=2, prefill_tp=1, dp_attention=True, expert_parallel=True).layout("prefill") == ParallelLayout()
