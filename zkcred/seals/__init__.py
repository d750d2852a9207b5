"""Sealed copies, on plain bytes (spec/sealed.md). Unaudited, and not post-quantum.

The recipient makes a `SealRequest`, the operator answers with a `PackageWriter`, and the recipient
calls `open_package`. After a leak, `SealRequest.find_secret` gives what `public_evidence` needs,
and anyone can call `verify_public_evidence`.
"""

from zkcred.seals.evidence import (
    MOST_EVIDENCE_BYTES,
    Disclosure,
    is_public_evidence,
    public_evidence,
    verify_public_evidence,
)
from zkcred.seals.opening import OpenedPackage, open_package
from zkcred.seals.package import PackageWriter, is_package, package_digest
from zkcred.seals.records import records_beside
from zkcred.seals.request import SealRequest
from zkcred.seals.segments import SEGMENTS

__all__ = [
    "MOST_EVIDENCE_BYTES",
    "SEGMENTS",
    "Disclosure",
    "OpenedPackage",
    "PackageWriter",
    "SealRequest",
    "is_package",
    "is_public_evidence",
    "open_package",
    "package_digest",
    "public_evidence",
    "records_beside",
    "verify_public_evidence",
]
