"""spec/sealed.md, word for word and slowly. It shares no code with the library.

It has its own arithmetic on the curve, and takes AES from OpenSSL. A point is a pair of integers,
and None is the neutral element.
"""

import itertools
from functools import cache
from typing import NamedTuple

from blake3 import blake3
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from gmpy2 import invert, mpz, powmod

from tests.zkcred import reference as credential
from tests.zkcred.reference import Rejected, hash_, le, number

P = mpz(0xFFFFFFFF00000001000000000000000000000000FFFFFFFFFFFFFFFFFFFFFFFF)
N = 0xFFFFFFFF00000000FFFFFFFFFFFFFFFFBCE6FAADA7179E84F3B9CAC2FC632551
B = 0x5AC635D8AA3A93E7B3EBBD55769886BC651D06B0CC53B0F63BCE3C3E27D2604B
G = (
    mpz(0x6B17D1F2E12C4247F8BCE6E563A440F277037D812DEB33A0F4A13945D898C296),
    mpz(0x4FE342E2FE1A7F9B8EE7EB4A7C0F9E162BCE33576B315ECECBB6406837BF51F5),
)
BITS, SEGMENTS = 252, 4096
TEXT = (
    b"I ask for a sealed copy. I alone know the secret that this request commits to, I chose it so "
    b"that nobody can guess it, and I answer for any disclosure of it, including through the "
    b"copy or anything computed from the copy."
)
BOXES, CHECKS, PARTS = itertools.accumulate([8 + 32 + 33, 32_256, 65_536])  # where each starts


def require(condition, failure):
    if not condition:
        raise Rejected(failure)


def failure(function, *arguments):
    try:
        function(*arguments)
    except Rejected as rejection:
        return rejection.args[0]
    return None


def add(a, b):
    if a is None or b is None:
        return a or b
    if a[0] == b[0] and (a[1] + b[1]) % P == 0:
        return None
    if a == b:
        slope = 3 * (a[0] ** 2 - 1) * invert(2 * a[1], P) % P
    else:
        slope = (b[1] - a[1]) * invert(b[0] - a[0], P) % P
    x = (slope**2 - a[0] - b[0]) % P
    return x, (slope * (a[0] - x) - a[1]) % P


@cache
def mul(k, point):
    result = None
    for digit in bin(k % N)[2:]:
        result = add(result, result)
        if digit == "1":
            result = add(result, point)
    return result


def encoded(point):
    return bytes(33) if point is None else bytes([2 + point[1] % 2]) + big(int(point[0]))


def decoded(data):
    x = mpz(int.from_bytes(data[1:], "big"))
    y = powmod(x**3 - 3 * x + B, (P + 1) // 4, P)
    if data[0] not in (2, 3) or x >= P or (y * y - x**3 + 3 * x - B) % P:
        return None
    return x, (y if 2 + y % 2 == data[0] else P - y)


def big(n):
    return n.to_bytes(32, "big")


def scalar(label, *fields):
    return 1 + int.from_bytes(hash_(label, 48, *fields), "big") % (N - 1)


def xor(a, b):
    return le(number(a) ^ number(b), len(a))


H = next(filter(None, (decoded(b"\2" + hash_(b"seal generator", 32, le(c, 4))) for c in range(99))))


class Request(NamedTuple):
    registry: bytes
    release: bytes
    public_key: bytes
    nonce: bytes
    points: list
    numbers: list  # X, c and z
    body: bytes
    signature: bytes

    @property
    def id(self):
        return hash_(b"seal request", 32, self.body)


def secrets_of(secret_key, registry, release, nonce):
    root = hash_(b"seal root", 32, secret_key, registry, release, nonce)
    s = int.from_bytes(hash_(b"seal secret", 32, root), "big") % 2**BITS
    return root, s, [scalar(b"seal blind", root, le(i, 4)) for i in range(BITS)]


def claim_of(registry, release, public_key, nonce, points, total):
    head = b"zkcredQ\1" + registry + le(len(release), 4) + release + public_key + nonce
    return head + b"".join(map(encoded, points)) + big(total % N)


def body_of(claim, root, s):
    k = scalar(b"seal proof nonce", root, claim)
    c = scalar(b"seal challenge", claim, encoded(mul(k, H)))
    return claim + big(c) + big((k + c * s) % N)


def points_of(s, x):
    return [add(mul(x[i], G), H if s >> i & 1 else None) for i in range(BITS)]


def make_body(secret_key, registry, release, nonce):
    root, s, x = secrets_of(secret_key, registry, release, nonce)
    public_key, total = credential.expand(secret_key)[0], sum(x[i] << i for i in range(BITS))
    return body_of(claim_of(registry, release, public_key, nonce, points_of(s, x), total), root, s)


def statement_of(public_key, body):
    return credential.statement_of(public_key, "seal", hash_(b"seal request", 32, body), TEXT)


class Reader:
    def __init__(self, data):
        self.data, self.at = data, 0

    def take(self, count):
        require(self.at + count <= len(self.data), "format")
        self.at += count
        return self.data[self.at - count : self.at]


def parse_request(data):
    """Step 1."""
    reader = Reader(data)
    require(reader.take(8) == b"zkcredQ\1" and len(data) <= 262_144, "format")
    registry, release = reader.take(32), reader.take(number(reader.take(4)))
    require(1 <= len(release) <= 1024, "format")
    require(release.decode(errors="replace").encode() == release, "format")
    category = reader.take(1)
    require(category in (b"\1", b"\5"), "format")
    public_key, nonce = category + reader.take(104 if category == b"\1" else 208), reader.take(32)
    points = [reader.take(33) for _ in range(BITS)]
    numbers = [int.from_bytes(reader.take(32), "big") for _ in range(3)]
    body, signature = data[: reader.at], data[reader.at :]
    return Request(registry, release, public_key, nonce, points, numbers, body, signature)


@cache
def verify_request(data):
    """Return the request and its commitment."""
    request = parse_request(data)
    key, statement = request.public_key, statement_of(request.public_key, request.body)
    fault = credential.failure(credential.SETS[key[0]], key, statement, request.signature)
    require(fault is None, "signature")
    return request, commitment_of(request)


def commitment_of(request):
    """Steps 3 and 4."""
    points, (total, c, z) = list(map(decoded, request.points)), request.numbers
    require(all(points) and max(request.numbers) < N, "encoding")
    y = mul(-total, G)
    for i, point in enumerate(points):
        y = add(y, mul(2**i, point))
    expected = scalar(b"seal challenge", request.body[:-64], encoded(add(mul(z, H), mul(-c, y))))
    require(y is not None and c == expected, "commitment")
    return y


@cache
def parity_sets(request_id):
    stream = hash_(b"seal parities", 131_072, request_id)
    rows = (number(stream[32 * j : 32 * j + 32]) for j in range(SEGMENTS))
    return [[i for i in range(BITS) if row >> i & 1] for row in rows]


def xor_over(members, values):
    total = 0
    for i in members:
        total ^= values[i]
    return total


def pad(request_id, r_point, i, b, shared):
    return hash_(b"seal transfer", 64, request_id, r_point, le(i, 4), bytes([b]), encoded(shared))


def segment(outer, j, label):
    hashed = hash_(b"seal segment", 40, outer, le(j, 4), le(label, 32))
    return hashed[:32], hashed[32:]


def crypt(key, p, o, data):
    blocks = range(o // 16, (o + len(data) + 15) // 16)
    encryptor = Cipher(algorithms.AES(key), modes.ECB()).encryptor()
    return xor(data, encryptor.update(b"".join(le(p, 8) + le(n, 8) for n in blocks))[: len(data)])


def covered(package):
    """The bytes that the tag covers, or None if the package is too short for its table."""
    count = number(package[-68:-64])
    start = len(package) - 68 - 44 * count
    return package[:PARTS] + package[start:-64] if count <= 2**20 and start >= PARTS else None


def with_digest(package):
    """The package with the digest that its other bytes call for."""
    return package[:-32] + blake3((covered(package) or b"") + package[-64:-32]).digest()


def make_package(request, entropy, parts):
    """A part is its bytes, or else its two versions and its stripe."""
    rid = request.id
    root = hash_(b"seal package", 32, entropy, rid)
    r, d = scalar(b"seal ephemeral", root), number(hash_(b"seal offset", 32, root))
    labels = [number(hash_(b"seal label", 32, root, le(i, 4))) for i in range(BITS)]
    shares = [hash_(b"seal share", 32, root, le(i, 4)) for i in range(BITS)]
    outer, r_point = hash_(b"seal outer", 32, rid, b"".join(shares)), encoded(mul(r, G))
    out = [b"zkcredS\1", rid, r_point]
    for i, b in itertools.product(range(BITS), (0, 1)):
        shared = mul(r, add(decoded(request.points[i]), mul(-b, H)))
        out.append(xor(pad(rid, r_point, i, b, shared), le(labels[i] ^ b * d, 32) + shares[i]))
    keys = {}
    for (j, members), b in itertools.product(enumerate(parity_sets(rid)), (0, 1)):
        keys[j, b], check = segment(outer, j, xor_over(members, labels) ^ b * d)
        out.append(check)
    header, stored, table, t = b"".join(out), b"", b"", 0
    for p, part in enumerate(parts):
        if isinstance(part, bytes):
            length, stripe, out = (
                len(part),
                0,
                [crypt(hash_(b"seal common", 32, outer), p, 0, part)],
            )
        else:
            length, stripe, out = len(part[0]), part[2], []
            for o in range(0, length, stripe):
                out += [crypt(keys[t % SEGMENTS, b], p, o, part[b][o : o + stripe]) for b in (0, 1)]
                t += 1
        stored += b"".join(out)
        table += le(length, 8) + le(stripe, 4) + blake3(b"".join(out)).digest()
    table += le(len(parts), 4)
    tag = hash_(b"seal tag", 32, outer, blake3(header + table).digest())
    return header + stored + table + tag + blake3(header + table + tag).digest()


def open_package(package, secret_key, signed, records):
    """Return the parts. `records` maps a request's id to its package's digest, or to None."""
    request, _ = verify_request(signed)
    require(request.public_key == credential.expand(secret_key)[0], "recipient")
    require(package[:8] == b"zkcredS\1", "format")
    require(covered(package) and with_digest(package) == package, "damaged")
    table, entries = Reader(covered(package)[PARTS:-4]), []
    while table.at < len(table.data):
        entries.append((number(table.take(8)), number(table.take(4)), table.take(32)))
    require(all(stripe % 16 == 0 and stripe <= 2**20 for _, stripe, _ in entries), "format")
    require(sum(-(-length // stripe) for length, stripe, _ in entries if stripe) <= 2**24, "format")
    sizes = [2 * length if stripe else length for length, stripe, _ in entries]
    require(len(covered(package)) + sum(sizes) + 64 == len(package), "damaged")
    rid, r_point = package[8:40], package[40:73]
    require(decoded(r_point), "format")
    require(rid == request.id, "request")
    require(rid in records, "unknown")
    records[rid] = records[rid] or package[-32:]
    require(records[rid] == package[-32:], "second")

    _, s, x = secrets_of(secret_key, request.registry, request.release, request.nonce)
    bits, opened = [s >> i & 1 for i in range(BITS)], []
    for i, b in enumerate(bits):
        box = package[BOXES + 64 * (2 * i + b) :][:64]
        opened.append(xor(box, pad(rid, r_point, i, b, mul(x[i], decoded(r_point)))))
    outer = hash_(b"seal outer", 32, rid, b"".join(each[32:] for each in opened))
    tag = hash_(b"seal tag", 32, outer, blake3(covered(package)).digest())
    require(package[-64:-32] == tag, "spoiled")
    labels, keys = [number(each[:32]) for each in opened], []
    for j, members in enumerate(parity_sets(rid)):
        b, (key, check) = xor_over(members, bits), segment(outer, j, xor_over(members, labels))
        start = CHECKS + 8 * (2 * j + b)
        require(package[start : start + 8] == check, "spoiled")
        keys.append((b, key))

    parts, t, stored = [], 0, Reader(package[PARTS:])
    for p, (length, stripe, part_hash) in enumerate(entries):
        stream = Reader(stored.take(sizes[p]))
        require(blake3(stream.data).digest() == part_hash, "damaged")
        if not stripe:
            parts.append(crypt(hash_(b"seal common", 32, outer), p, 0, stream.data))
            continue
        stripes = []
        for o in range(0, length, stripe):
            versions = [stream.take(min(stripe, length - o)) for _ in range(2)]
            b, key = keys[t % SEGMENTS]
            stripes.append(crypt(key, p, o, versions[b]))
            t += 1
        parts.append(b"".join(stripes))
    return parts


def make_evidence(entries):
    joined = b"".join(le(len(signed), 4) + signed + big(s) for signed, s in entries)
    return b"zkcredE\1" + le(len(entries), 4) + joined


def judge(evidence, public_key):
    reader = Reader(evidence)
    require(reader.take(8) == b"zkcredE\1", "format")
    count = number(reader.take(4))
    require(1 <= count <= 1024, "format")
    entries = [
        (reader.take(number(reader.take(4))), int.from_bytes(reader.take(32), "big"))
        for _ in range(count)
    ]
    requests = [parse_request(signed) for signed, _ in entries]
    ids = [request.id for request in requests]
    require(reader.at == len(evidence) and ids == sorted(set(ids)), "format")
    require(all(s < 2**BITS for _, s in entries), "format")
    for signed, s in entries:
        require(verify_request(signed)[1] == mul(s, H), "secret")
    require(public_key in [request.public_key for request in requests], "recipient")
