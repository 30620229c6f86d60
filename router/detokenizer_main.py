"""The detokenizer process."""

import zmq

from twostroke.cluster.checkpoint import Checkpoint
from twostroke.cluster.fingerprint import text_fingerprint
from twostroke.cluster.member import MemberLoop
from twostroke.cluster.settings import Settings
from twostroke.router.detokenizer_work import DetokenizerWork
from twostroke.router.vocabulary import Vocabulary


def run(settings: Settings) -> None:
    loop = MemberLoop(settings, "detokenizer")
    inbox = loop.network.socket(zmq.PULL)
    address = loop.network.bind(inbox)
    checkpoint = Checkpoint.open(settings.model, weights=False)
    work = DetokenizerWork(Vocabulary.load(checkpoint.folder), loop)
    loop.run(work, loop.introduction(text_fingerprint(checkpoint), (address,)), inbox)
