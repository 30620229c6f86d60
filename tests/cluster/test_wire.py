import pickle
import random
from typing import get_args

import msgpack
import pytest
import zmq

from twostroke.cluster import messages as m
from twostroke.cluster import wire
from twostroke.cluster.errors import UserError
from twostroke.cluster.network import Network
from twostroke.cluster.sampling import SamplingParams, TokenLogprobs, pack_logprobs
from twostroke.cluster.settings import Settings
from twostroke.cluster.wire import send

PARAMS = SamplingParams(seed=2**63 - 1, temperature=0.1 + 0.2, logit_bias=((5, -100.0),), stop_token_ids=(2,))
JOB = m.Job("r", [1, 2], PARAMS, [3], 1, 12.5, "tcp://127.0.0.1:1", "salt", "parent")
SCORES = [TokenLogprobs(float("-inf"), ((4, -0.25),))]
EXAMPLES = [
    m.Ping(3, ("a",), "router", 5.0),
    m.Routers({"router": "tcp://127.0.0.1:1"}),
    m.Load(3, 200),
    m.RouterReport(
        m.RouterInfo("router", "a"),
        2,
        m.Fingerprint({"a": "b"}),
        "ready",
        True,
        m.RouterUsage(3, 1, 4),
        {"d": 3},
        {"router": "a"},
        m.RouterFigures({"delivered_tokens": 7}, 12.5, {"folder": 9}),
    ),
    m.Connections("router", 4),
    m.History(1, {"d": {"steps": 2}}, m.Folded(1, {"steps": 5}, ["e"])),
    m.Rejoin(),
    m.Refused("why"),
    m.Dismissed(),
    m.Cancel("r", 1),
    m.Admit(JOB, local=True),
    m.PrefillHere("r", 1),
    m.Prefill(JOB, 16, ("a", "b")),
    m.Announcement("link", "a", 0, 64, m.KVChunk("r", 1, 0, 30, (m.Segment(0, 0, 32),), 7)),
    m.Rendezvous("link", "key", b"\x00\xff"),
    m.Open("r", 1, [1], [3], 4, m.TextOptions(("天気", "\0")), PARAMS),
    m.Output("r", 1, 0, [5], "stop", 3, 1, SCORES, pack_logprobs(SCORES), 16),
    m.Output("r", 1, 0, [5], "length", 3, 1, SCORES, text="🦜", stop="\n"),
    m.Join(1, "decode", "d", 9, "host", m.Fingerprint({"a": "b"}), ("a",), 100, 6, {"c": "d"}),
    m.Heartbeat("d", 2),
    m.Inventory(3, [m.Held("r", 1, 4, reserved=True)]),
    m.Stats({"steps": 1}, {"running": 2.0}, [3, 1]),
    m.Reserved("r", 1, 16),
    m.Started("r", 1),
    m.Decoding("r", 1),
    m.Dropped("r", 1, "link"),
    m.Failed("r", 1, "why"),
    m.Leaving(),
    m.ListCache(),
    m.ResetCache(3, tiers=True),
    m.CacheReport(4, bytes(range(240, 256)), b"\xff" * 32, whole=True),
    m.CacheReset(3, True),
    m.Stats({}, {}, tiers={"folder": m.TierStats(hit_tokens=16, held_bytes=2**40)}),
]


def mangled_frames(count, seed=0):
    """Random bytes, and real frames with a few bytes changed, dropped or added."""
    rng = random.Random(seed)
    for _ in range(count):
        frame = bytearray(wire.encode([rng.choice(EXAMPLES)]))
        for _ in range(rng.randint(1, 3)):
            start = rng.randrange(len(frame) + 1)
            frame[start : start + rng.choice([0, 1, 1, 1, 4])] = rng.randbytes(rng.choice([0, 1, 1, 1, 4]))
        yield rng.randbytes(rng.randrange(60)) if rng.random() < 0.2 else bytes(frame)


def test_every_message_survives_the_wire():
    assert {type(message) for message in EXAMPLES} == set(get_args(m.Message))
    assert wire.decode(wire.encode(EXAMPLES)) == EXAMPLES


def test_the_choices_of_a_prompt_cost_one_copy_of_it():
    long, other = list(range(10_000)), [7]
    batch = [m.Admit(m.Job(str(i), prompt, PARAMS)) for i, prompt in enumerate([long] * 50 + [other, other, long])]
    batch.insert(3, m.Cancel("r", 1))
    assert wire.decode(wire.encode(batch)) == batch
    assert len(wire.encode(batch)) < 3 * len(wire.encode(batch[:1]))


def test_a_turn_takes_a_bounded_amount_from_a_socket():
    network = Network(Settings())
    inbox, sender = network.socket(zmq.PULL), network.socket(zmq.PUSH)
    inbox.bind("inproc://turns")
    sender.connect("inproc://turns")
    for _ in range(5):
        send(sender, [m.Refused("a" * (wire.BYTES_A_TURN // 2))])
    assert [len(list(network.receive(inbox))) for _ in range(4)] == [2, 2, 1, 0]


def test_a_mangled_frame_is_refused_or_is_a_valid_batch():
    refused = 0
    for frame in mangled_frames(30_000):
        try:
            messages = wire.decode(frame)
        except wire.MalformedFrame:
            refused += 1
        else:
            assert len(wire.decode(wire.encode(messages))) == len(messages)
    assert 15_000 < refused < 30_000


class Tripwire:
    def __reduce__(self):
        return pytest.fail, ("a frame was unpickled",)


@pytest.mark.parametrize(
    "frame",
    [
        b"",
        pickle.dumps(Tripwire()),
        b"\x91" * 100_000,
        b"\xdd\xff\xff\xff\xff",
        msgpack.packb({"Ping": {"serial": 1}}),
        msgpack.packb([["Settings", {}]]),
        msgpack.packb([["Ping", {"serial": "secret words"}]]),
        msgpack.packb([["Output", {"request": "r", "attempt": 0, "position": 0, "tokens": [1.5]}]]),
        msgpack.packb([["Stats", {"counters": {}, "gauges": {"pages_used": float("nan")}}]]),
        msgpack.packb([[["Ping"], msgpack.ExtType(1, b"")]]),
    ],
    ids=range(10),
)
def test_malformed_frames_are_counted_and_never_quoted(frame, caplog):
    network = Network(Settings())
    assert network.decode(frame) == []
    assert network.malformed_frames == 1
    assert "malformed" in caplog.text and "secret words" not in caplog.text


def test_only_a_holder_of_the_secret_is_heard():
    server = Network(Settings(secret="right"))
    inbox = server.socket(zmq.PULL)
    address = server.bind(inbox)
    clients = [Network(Settings(secret=secret)) for secret in (None, "wrong", "right")]
    sockets = [client.connect(client.socket(zmq.PUSH), address) for client in clients]
    for serial, socket in enumerate(sockets):
        send(socket, [m.Ping(serial)])
    assert inbox.poll(60_000) and list(server.receive(inbox)) == [m.Ping(2)]
    assert not inbox.poll(300)


@pytest.mark.parametrize("secret", [None, "right"])
def test_the_secret_hides_the_traffic(secret):
    """A relay between two sockets sees the bytes that a network would."""
    network = Network(Settings(secret=secret))
    inbox, front, back = (network.socket(kind) for kind in (zmq.PULL, zmq.STREAM, zmq.STREAM))
    back.connect(network.bind(inbox))
    front.bind("tcp://127.0.0.1:0")
    sender = network.connect(network.socket(zmq.PUSH), front.last_endpoint.decode())
    send(sender, [m.Refused("private words")])
    peers, seen = {side: side.recv_multipart()[0] for side in (front, back)}, b""
    while not inbox.poll(1):
        for source, target in ((front, back), (back, front)):
            if source.poll(1):
                data = source.recv_multipart()[1]
                seen += data
                target.send_multipart([peers[target], data])
    assert list(network.receive(inbox)) == [m.Refused("private words")]
    assert (b"private words" in seen) == (secret is None)


@pytest.mark.parametrize("address", ["tcp://0.0.0.0:0", "tcp://*:0", "tcp://[::]:0"])
def test_no_socket_listens_beyond_loopback_without_a_secret(address):
    network = Network(Settings())
    with pytest.raises(UserError, match="TWOSTROKE_SECRET"):
        network.bind(network.socket(zmq.PULL), address)


def test_sockets_keep_to_the_port_range():
    network = Network(Settings(port_range="29400-29402"))
    sockets = [network.socket(zmq.PULL) for _ in range(4)]
    bound = []
    with pytest.raises(UserError, match="--port-range"):
        bound += (network.bind(socket) for socket in sockets)
    assert bound and all(address in [f"tcp://127.0.0.1:{port}" for port in (29400, 29401, 29402)] for address in bound)
