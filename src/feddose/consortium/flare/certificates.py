"""Reading certificates, and giving one more time. A renewal keeps its key and its name."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey

from feddose.consortium.shared.folders import LeadFolder, SiteFolder
from feddose.consortium.shared.membership import Credential
from feddose.core.errors import DamagedFileError, InputError
from feddose.core.wording import in_a_command

_LIFE = timedelta(days=1095)
_NOTICE = timedelta(days=90)
#: A renewal is valid at once, also on a machine whose clock is behind.
_BACKDATED = timedelta(days=1)


def parse(content: bytes) -> x509.Certificate:
    try:
        return x509.load_pem_x509_certificate(content)
    except (ValueError, x509.InvalidVersion):
        raise InputError("it holds no certificate, or a damaged one.") from None


def read(path: Path) -> x509.Certificate:
    try:
        return parse(path.read_bytes())
    except (InputError, FileNotFoundError):
        raise DamagedFileError(f"{path} is damaged or missing. Restore it from a backup.") from None


def credential(certificate: x509.Certificate) -> Credential:
    key = certificate.public_key().public_bytes(
        serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
    )
    name = certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)[0].value
    expires = certificate.not_valid_after_utc.isoformat()
    return Credential(identity=str(name), key=hashlib.sha256(key).hexdigest(), expires=expires)


def fingerprint(root: x509.Certificate) -> str:
    return f"SHA256:{root.fingerprint(hashes.SHA256()).hex(':').upper()}"


def is_issued_by(certificate: x509.Certificate, root: x509.Certificate) -> bool:
    try:
        certificate.verify_directly_issued_by(root)
    except (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm):
        return False
    return True


def _private_key(certificate: Path, owner: x509.Certificate) -> RSAPrivateKey:
    """Read the key that lies beside a certificate, if it is whole and is that certificate's."""
    path = certificate.with_suffix(".key")
    with suppress(FileNotFoundError, ValueError, TypeError, UnsupportedAlgorithm):
        key = serialization.load_pem_private_key(path.read_bytes(), None)
        if isinstance(key, RSAPrivateKey) and key.public_key() == owner.public_key():
            return key
    raise DamagedFileError(f"{path} is damaged or missing. Restore it from a backup.")


def renewed(lead: LeadFolder, old: x509.Certificate, life: timedelta = _LIFE) -> bytes:
    """Sign a certificate again, with a later end, and return it as PEM."""
    root, now = read(lead.root_certificate), datetime.now(UTC)
    if not is_issued_by(old, root):
        raise InputError("its certificate is not of this consortium.")
    signer = _private_key(lead.root_certificate, root)
    builder = x509.CertificateBuilder(
        issuer_name=old.issuer,
        subject_name=old.subject,
        public_key=old.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - _BACKDATED,
        not_valid_after=min(now + life, root.not_valid_after_utc),
        extensions=list(old.extensions),
    )
    return builder.sign(signer, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


def _certificates_in(folder: LeadFolder | SiteFolder) -> Mapping[str, Path]:
    if isinstance(folder, SiteFolder):
        return {"This site's": folder.certificate}
    return dict(zip(("The server's", "The lead's"), folder.certificates, strict=True))


def _expiry_warning(whose: str, expires: datetime, fix: str) -> list[str]:
    left = expires - datetime.now(UTC)
    verb = "expires" if left > timedelta() else "expired"
    return [f"{whose} certificate {verb} on {expires:%Y-%m-%d}. {fix}"] if left < _NOTICE else []


def require_valid(folder: LeadFolder | SiteFolder) -> None:
    """Refuse a damaged or expired certificate, with which FLARE would retry for ever."""
    root, now = read(folder.root_certificate), datetime.now(UTC)
    for whose, path in _certificates_in(folder).items():
        certificate = read(path)
        if not (is_issued_by(certificate, root) and is_issued_by(root, root)):
            raise DamagedFileError(
                f"{path} or {folder.root_certificate} is damaged. Restore them from a backup."
            )
        _private_key(path, certificate)
        if now > certificate.not_valid_after_utc:
            raise InputError(
                f"{whose} certificate expired on {certificate.not_valid_after_utc:%Y-%m-%d}, by "
                f"this machine's clock. Run feddose consortium renew {in_a_command(folder.root)}."
            )


def expiry_warnings(folder: LeadFolder | SiteFolder) -> list[str]:
    """Warn of each certificate that the folder knows to end within 90 days."""
    if not folder.workspace.is_dir():
        return []
    root = read(folder.root_certificate).not_valid_after_utc
    warnings = _expiry_warning(
        "The root", root, "It cannot be renewed: the lead creates a new consortium."
    )
    for whose, path in _certificates_in(folder).items():
        fix = f"Run feddose consortium renew {in_a_command(folder.root)}."
        warnings += _expiry_warning(whose, read(path).not_valid_after_utc, fix)
    if isinstance(folder, LeadFolder):
        fix = "Ask it to run feddose consortium renew."
        for site, noted in folder.consortium().credentials.items():
            if noted.expires:
                expires = datetime.fromisoformat(noted.expires)
                warnings += _expiry_warning(f"Site {site}'s", expires, fix)
    return warnings
