import logging
import random

import pytest

from twostroke.decode.speculation.acceptance import DriftAlarm
from twostroke.golden.lookup import Golden
from twostroke.golden.table import Row


def test_the_alarm_rises_for_a_broken_draft_and_clears(caplog):
    rng = random.Random(0)
    alarm = DriftAlarm(Golden({False: Row("m", "mtp", False, {1: 1.7, 3: 2.533}, temperature=0.0)}))

    def verify(rate, temperature=0.0):
        for _ in range(2000):
            drafted, accepted = rng.choice([1, 2, 3]), 0
            while accepted < drafted and rng.random() < rate:
                accepted += 1
            alarm.observe(drafted, accepted, temperature)
        return alarm.raised

    assert not verify(0.7) and alarm.live_length == pytest.approx(alarm.golden_length, rel=0.06)
    assert not verify(0.55)
    assert not verify(0.05, temperature=1.0)
    assert verify(0.05) and alarm.live_length < 1.15
    assert not verify(0.7)
    assert [record.levelno for record in caplog.records if record.levelno > logging.INFO] == [logging.WARNING]
