"""A recipient's requests, honest or not, and an operator's packages, on plain bytes."""

import io
import tempfile
from functools import cache
from pathlib import Path

from tests.seeds import shifted_key
from tests.zkcred.seals import reference as ref
from tests.zkcred.subjects import drawing, secret_key
from zkcred import Purpose, seals
from zkcred.seals.records import record_request
from zkcred.seals.request import own_secrets

REGISTRY = "ab" * 32
PARTS = [b"common", (b"0" * 16 * seals.SEGMENTS, b"1" * 16 * seals.SEGMENTS, 16)]
SHORTEST = (bytes(16 * 512), bytes(16 * 512), 16)  # the least that a package may hold


@cache
def honest(number=0, registry=REGISTRY, release="v1", nonce=0):
    with drawing(shifted_key(bytes([nonce]) * 32)), tempfile.TemporaryDirectory() as records:
        key = secret_key(number)
        return seals.SealRequest.make(key, registry=registry, release=release, records=records)


def pending(folder, request):
    """A folder of records as making the request leaves it."""
    record_request(Path(folder), request.id)
    return folder


def all_parts(data, key, request, records, **options):
    opened = seals.open_package(io.BytesIO(data), key, request, records, **options)
    return [bytes(opened.read(part)) for part in range(len(opened.sizes))]


def secret_of(request, number=0):
    return own_secrets(secret_key(number), request)[0]


def signed(body, number=0):
    digest = ref.hash_(b"seal request", 32, body)
    return body + secret_key(number).prove(digest, context=ref.TEXT, purpose=Purpose.SEAL)


def with_the_same_secret(request, number, owner=0):
    """A valid request by another key, whose holder was told the `owner`'s secret."""
    claim = ref.parse_request(bytes(request)).body[:-64]
    claim = claim.replace(bytes(request.public_key), bytes(secret_key(number).public_key))
    body = ref.body_of(claim, b"any root", secret_of(request, owner))
    return seals.SealRequest.from_bytes(signed(body, number))


def written(request, parts=PARTS, entropy=bytes(32)):
    file = io.BytesIO()
    writer = seals.PackageWriter(file, request, entropy)
    for part in parts:
        if isinstance(part, bytes):
            writer.add_common(part)
        else:
            writer.add_sealed(*part)
    assert writer.finish() == file.getvalue()[-32:]
    return file.getvalue()


@cache
def package():
    return written(honest())


@cache
def evidence():
    return seals.public_evidence([seals.Disclosure(honest(), ref.big(secret_of(honest())))])
