import json

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from hypothesis import given
from hypothesis import strategies as st

from feddose.federation.masks import Keyring, derive, public_key, shared_secret, stream

# RFC 7748, section 6.1.
ALICE = bytes.fromhex("77076d0a7318a57d3c16c17251b26645df4c2f87ebc0992ab177fba51db92c2a")
BOB = bytes.fromhex("5dab087e624a8a4b79e17f8b83800ee66f3bb1292618b6fd1c2f8b27ff88e0eb")
SECRET = bytes.fromhex("4a5d9d5ba4ce2de1728e3bf480350f25e07e21c947d19e3376f09b3c1e161742")


def test_the_primitives_give_their_published_vectors():
    assert public_key(ALICE).hex() == (
        "8520f0098930a754748b7ddcb43ef75a0dbf3a0d26381af4eba4a98eaa9b4e6a"
    )
    assert shared_secret(ALICE, public_key(BOB)) == shared_secret(BOB, public_key(ALICE)) == SECRET
    # RFC 5869, test case 3.
    assert derive(b"\x0b" * 22, b"").hex() == (
        "8da4e775a563c18f715f802a063c5a31b8a11f5c5ee1879ec3454e5f3c738d2d"
    )
    # RFC 8439, appendix A.1, vector 1.
    assert stream(bytes(32)).update(bytes(32)).hex() == (
        "76b8e0ada0f13d90405d6ae55386bd28bdd219b8a08ded1aa836efcc8b770dc7"
    )


def test_a_mask_is_those_primitives_composed_and_no_two_arrays_share_any_of_it():
    words = {"x": np.zeros(3, "<u4"), "y": np.zeros(2, "<u8")}
    Keyring("a", ALICE, {"b": public_key(BOB)}).mask(words, "ab", "context")
    key = derive(SECRET, json.dumps(["feddose", "mask", "a", "b", "context"]).encode())
    expected = Cipher(algorithms.ChaCha20(key, bytes(16)), None).encryptor().update(bytes(28))
    assert words["x"].tobytes() + words["y"].tobytes() == expected


def keyrings(count):
    private = {f"s{at}": bytes([at + 1]) * 32 for at in range(count)}
    public = {site: public_key(key) for site, key in private.items()}
    return {site: Keyring(site, key, public) for site, key in private.items()}


@given(count=st.integers(2, 7), dtype=st.sampled_from(["<u4", "<u8"]))
def test_masks_cancel_over_all_the_sites_in_one_context_and_not_otherwise(count, dtype):
    rings = keyrings(count)

    def masked(site, context="one"):
        words = {"x": np.arange(50, dtype=dtype)}
        rings[site].mask(words, rings, context)
        return words["x"]

    first, *rest = rings
    others = np.sum([*map(masked, rest)], axis=0, dtype=dtype)
    np.testing.assert_array_equal(others + masked(first), count * np.arange(50))
    assert (others + masked(first, "another") != count * np.arange(50)).all()
    assert (others != (count - 1) * np.arange(50)).all()


def test_a_consent_is_for_one_plan_from_one_site_to_one_other():
    rings = keyrings(3)
    proof = rings["s0"].consents("plan")["s1"]
    assert rings["s1"].has_consented("s0", "plan", proof)
    assert not rings["s1"].has_consented("s0", "other plan", proof)
    assert not rings["s2"].has_consented("s0", "plan", proof)
    # Handed back to its giver, it proves nothing of the receiver.
    assert not rings["s0"].has_consented("s1", "plan", proof)


def test_a_key_that_would_make_the_secret_known_is_refused():
    with pytest.raises(ValueError, match="shared key"):
        Keyring("a", ALICE, {"b": bytes(32)})
