"""Pairwise masks (Bonawitz et al. 2017), without their recovery of dropouts.

Each two sites agree on a secret by X25519. For one sum, HKDF-SHA256 turns it and the sum's context
into a ChaCha20 key. One of the two adds the stream and the other subtracts it, so the masks cancel
in the total, and only if every site was given the same context.
"""

import json
from collections.abc import Iterable, Mapping

import numpy as np
from cryptography.hazmat.primitives import constant_time, hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from feddose.core.message import Arrays


def new_private_key() -> bytes:
    return X25519PrivateKey.generate().private_bytes_raw()


def public_key(private: bytes) -> bytes:
    return X25519PrivateKey.from_private_bytes(private).public_key().public_bytes_raw()


def shared_secret(private: bytes, public: bytes) -> bytes:
    """Raises ``ValueError`` for a public key that would make the secret known."""
    key = X25519PrivateKey.from_private_bytes(private)
    return key.exchange(X25519PublicKey.from_public_bytes(public))


def derive(secret: bytes, purpose: bytes) -> bytes:
    return HKDF(hashes.SHA256(), length=32, salt=None, info=purpose).derive(secret)


def stream(key: bytes) -> CipherContext:
    """The nonce can be fixed, since each key serves one sum."""
    return Cipher(algorithms.ChaCha20(key, bytes(16)), mode=None).encryptor()


def _purpose(*parts: str) -> bytes:
    return json.dumps(["feddose", *parts]).encode()


class Keyring:
    """One site's secrets with each of the others."""

    def __init__(self, site: str, private: bytes, public: Mapping[str, bytes]) -> None:
        self._site = site
        self._secrets = {
            peer: shared_secret(private, key) for peer, key in public.items() if peer != site
        }

    def mask(self, words: Arrays, sites: Iterable[str], context: str) -> None:
        """Mask ``words`` in place for a sum over ``sites``. Never use a context for two values."""
        blanks = {name: bytes(words[name].nbytes) for name in sorted(words)}
        for peer in set(sites) - {self._site}:
            pair = sorted([self._site, peer])
            pad = stream(derive(self._secrets[peer], _purpose("mask", *pair, context)))
            apply = np.add if pair[0] == self._site else np.subtract
            for name, blank in blanks.items():
                masked = words[name]
                apply(
                    masked,
                    np.frombuffer(pad.update(blank), masked.dtype).reshape(masked.shape),
                    out=masked,
                )

    def _tag(self, peer: str, giver: str, plan: str) -> str:
        return derive(self._secrets[peer], _purpose("consent", giver, plan))[:16].hex()

    def consents(self, plan: str) -> dict[str, str]:
        """For each other site, proof that this one approved the plan. The lead cannot forge it."""
        return {peer: self._tag(peer, self._site, plan) for peer in self._secrets}

    def has_consented(self, peer: str, plan: str, proof: str) -> bool:
        return peer in self._secrets and constant_time.bytes_eq(
            proof.encode(), self._tag(peer, peer, plan).encode()
        )
