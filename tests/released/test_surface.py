"""The comparison that the other tests of this folder rest on."""

from tests.released.surface import missing, shape

RELEASED = {"reply": shape([{"object": "list", "data": [{"id": "a", "size": 1}]}], constants=["object"])}


def lost(document):
    return missing(RELEASED, {"reply": shape([document], constants=["object"])})


def test_additions_pass():
    assert not lost({"object": "list", "more": True, "data": [{"id": "b", "size": 2.5, "owner": None}, {"id": 3}]})


def test_a_removal_or_a_change_of_type_or_constant_is_named():
    assert lost({"object": "list", "data": [{"id": "a"}]}) == ["reply: data[].size"]
    assert lost({"object": "list", "data": [{"id": 1, "size": 1}]}) == [
        "reply: data[].id had ['string'], and has ['number']"
    ]
    assert len(lost({"object": "page", "data": [{"id": "a", "size": 1}]})) == 1
    assert missing(RELEASED, {}) == ["reply"]
