"""Reads spec/vectors/sealed.json. Run as a module, it writes that from the reference alone."""

import json
from functools import cache

from blake3 import blake3

from tests.zkcred import reference as credential
from tests.zkcred.seals import reference as ref
from tests.zkcred.vectors import FOLDER, _edit, edited
from tests.zkcred.vectors import load as load_credentials

KEYS = {name: bytes.fromhex(key["secret_key"]) for name, key in load_credentials()["keys"].items()}
REGISTRY, RELEASE, NONCE = bytes(range(32)), "modèle 1", bytes(range(32, 64))
ENTROPY = bytes(range(64, 96))


@cache
def load():
    return json.loads((FOLDER / "sealed.json").read_text(encoding="utf-8"))


def request_of(case, sign):
    """A case's request. `sign(key, body)` gives a signature."""
    signed = (FOLDER / "sealed.request").read_bytes()
    if "signer" not in case:
        return edited(signed, case["edits"])
    body = edited(ref.parse_request(signed).body, case["edits"])
    return body + sign(case["signer"], body)


def parts_of(described):
    parts = []
    for part in described:
        versions = [blake3(seed.encode()).digest(part["length"]) for seed in part["seeds"]]
        parts.append((*versions, part["stripe"]) if part["stripe"] else versions[0])
    return parts


def package_of(case, package):
    changed = edited(package, case["edits"])
    return ref.with_digest(changed) if case["mend_digest"] else changed


def evidence_of(case, requests):
    entries = [(requests[name], int(secret, 16)) for name, secret in case["entries"]]
    return edited(ref.make_evidence(entries), case["edits"])


@cache
def sign_by_reference(key, body):
    public, e, _ = credential.expand(KEYS[key])
    p, statement = credential.SETS[public[0]], ref.statement_of(public, body)
    salt, rounds = credential.first_move(p, public, e, statement, ENTROPY)
    return credential.assemble(p, salt, statement, rounds)


def _flip(data, at):
    return [_edit(at, 1, bytes([data[at] ^ 1]))]


def _requests(signed):
    body = ref.parse_request(signed).body
    root, s, x = ref.secrets_of(KEYS["one"], REGISTRY, RELEASE.encode(), NONCE)
    key_at = 44 + len(RELEASE.encode())
    points_at, total_at = key_at + 105 + 32, len(body) - 96
    total, other = sum(blind << i for i, blind in enumerate(x)), credential.expand(KEYS["retry"])[0]

    def proved_again(*edits, secret=s):
        proof = ref.body_of(edited(body, edits)[:-64], root, secret)[-64:]
        return [*edits, _edit(len(body) - 64, 64, proof)]

    unsigned = {
        "valid": ([], None),
        "another version": ([_edit(7, 1, b"\2")], "format"),
        "cut short": ([_edit(len(body) - 1, len(signed))], "format"),
        "an empty name": ([_edit(40, key_at - 40, bytes(4))], "format"),
        "a name that is not UTF-8": ([_edit(44, 1, b"\xff")], "format"),
        "an unknown category": ([_edit(key_at, 1, b"\3")], "format"),
        "another registry": (_flip(signed, 8), "signature"),
        "a byte added": ([_edit(len(signed), 0, b"\0")], "signature"),
    }
    unknown = ref.encoded(ref.mul(7, ref.add(ref.G, ref.H)))
    zeros = b"".join(map(ref.encoded, ref.points_of(0, x)))
    signed_again = {
        "valid, for another key": (proved_again(_edit(key_at, 105, other)), None),
        "signed again by another key": ([_edit(key_at, 105, other)], "commitment"),
        "a false X": (
            proved_again(_edit(total_at, 32, ref.big((total + 1) % ref.N))),
            "commitment",
        ),
        "a botched point": (proved_again(_edit(points_at, 33, unknown)), "commitment"),
        "a secret of zero": (proved_again(_edit(points_at, 8316, zeros), secret=0), "commitment"),
        "a point off the curve": ([_edit(points_at, 33, b"\2" + ref.big(1))], "encoding"),
        "a point past the prime": ([_edit(points_at, 33, b"\2" + ref.big(int(ref.P)))], "encoding"),
        "a point with x = 0": ([_edit(points_at, 33, b"\2" + bytes(32))], "commitment"),
        "the neutral element": ([_edit(points_at, 33, bytes(33))], "encoding"),
        "a point with prefix 4": ([_edit(points_at, 1, b"\4")], "encoding"),
        "z past the order": ([_edit(total_at + 64, 32, ref.big(ref.N))], "encoding"),
        "X past the order": ([_edit(total_at, 32, ref.big(ref.N))], "encoding"),
    }
    cases = {name: {"edits": edits, "failure": fault} for name, (edits, fault) in unsigned.items()}
    for name, (edits, fault) in signed_again.items():
        signer = "retry" if "another key" in name else "one"
        cases[name] = {"edits": edits, "signer": signer, "failure": fault}
    return cases


def _packages(package, s):
    box, table = ref.BOXES + 64 * (s & 1), len(package) - 68 - 4 * 44
    cases = {
        "valid": ([], False, None),
        "another version": ([_edit(7, 1, b"\2")], True, "format"),
        "a changed box": (_flip(package, box), False, "damaged"),
        "a changed stripe": (_flip(package, 100_000), True, "damaged"),
        "cut short": ([_edit(1000, len(package))], True, "damaged"),
        "a byte after the parts": ([_edit(table, 0, b"\0")], True, "damaged"),
        "R off the curve": ([_edit(40, 33, b"\2" + ref.big(1))], True, "format"),
        "a stripe of 1": ([_edit(table + 8, 1, b"\1")], True, "format"),
        "too many stripes": ([_edit(table + 44 + 5, 1, b"\1")], True, "format"),
        "for another request": (_flip(package, 8), True, "request"),
        "a spoiled box": (_flip(package, box + 40), True, "spoiled"),
        "a part replaced": (_flip(package, table + 12), True, "spoiled"),
    }
    described = {
        name: {"edits": edits, "mend_digest": mend, "record": "pending", "failure": failure}
        for name, (edits, mend, failure) in cases.items()
    }
    records = {
        "opened before": (package[-32:].hex(), None),
        "a second package": (bytes(32).hex(), "second"),
        "no record": (None, "unknown"),
    }
    for name, (record, failure) in records.items():
        described[name] = described["valid"] | {"record": record, "failure": failure}
    return described


def _evidence(requests, s):
    def case(names, failure, *, secret=s, edits=(), recipient="one"):
        entries = [[name, ref.big(secret).hex()] for name in names]
        return {"entries": entries, "edits": edits, "recipient": recipient, "failure": failure}

    both = ["valid", "valid, for another key"]
    both.sort(key=lambda name: ref.parse_request(requests[name]).id)
    return {
        "valid": case(["valid"], None),
        "valid, with two": case(both, None, recipient="retry"),
        "out of order": case(both[::-1], "format"),
        "one twice": case(["valid", "valid"], "format"),
        "no entry": case([], "format"),
        "a byte added": case(["valid"], "format", edits=[_edit(10**6, 0, b"\0")]),
        "a secret of 253 bits": case(["valid"], "format", secret=s + 2**252),
        "a wrong secret": case(["valid"], "secret", secret=s ^ 1),
        "another recipient": case(["valid"], "recipient", recipient="retry"),
        "signed again": case(["signed again by another key"], "commitment", recipient="retry"),
    }


def write():
    body = ref.make_body(KEYS["one"], REGISTRY, RELEASE.encode(), NONCE)
    signed = body + sign_by_reference("one", body)
    (FOLDER / "sealed.request").write_bytes(signed)
    request, commitment = ref.verify_request(signed)
    _, s, _ = ref.secrets_of(KEYS["one"], REGISTRY, RELEASE.encode(), NONCE)
    parts = [
        {"length": 21, "stripe": 0, "seeds": ["common"]},
        {"length": 100, "stripe": 48, "seeds": ["zero", "one"]},
        {"length": 0, "stripe": 16, "seeds": ["", ""]},
        {"length": 65_541, "stripe": 16, "seeds": ["long zero", "long one"]},
    ]
    package = ref.make_package(request, ENTROPY, parts_of(parts))
    opened = ref.open_package(package, KEYS["one"], signed, {request.id: None})
    cases = _requests(signed)
    requests = {name: request_of(case, sign_by_reference) for name, case in cases.items()}
    vectors = {
        "version": 1,
        "H": ref.encoded(ref.H).hex(),
        "key": "one",
        "registry": REGISTRY.hex(),
        "release": RELEASE,
        "nonce": NONCE.hex(),
        "entropy": ENTROPY.hex(),
        "secret": ref.big(s).hex(),
        "commitment": ref.encoded(commitment).hex(),
        "id": request.id.hex(),
        "parts": parts,
        "digest": package[-32:].hex(),
        "opened": [blake3(part).hexdigest() for part in opened],
        "requests": cases,
        "packages": _packages(package, s),
        "evidence": _evidence(requests, s),
    }
    (FOLDER / "sealed.json").write_text(json.dumps(vectors, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    write()
