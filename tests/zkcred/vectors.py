"""Reads spec/vectors. Run as a module, it writes them from the reference implementation alone."""

import itertools
import json
from pathlib import Path

from blake3 import blake3

from tests.zkcred import reference as ref

FOLDER = Path(__file__).parents[2] / "spec" / "vectors"


def load():
    return json.loads((FOLDER / "credential.json").read_text(encoding="utf-8"))


def proof_of(case):
    """A case's file, after its edits."""
    return edited((FOLDER / case["file"]).read_bytes(), case.get("edits", []))


def edited(original, edits):
    data = bytearray(original)
    for edit in edits:
        data[edit["at"] : edit["at"] + edit["remove"]] = bytes.fromhex(edit["insert"])
    return bytes(data)


def _edit(at, remove, insert=b""):
    return {"at": at, "remove": remove, "insert": insert.hex()}


def _counted(size):
    return (ref.le(count, size) for count in itertools.count())


def _keys():
    tied = next(b"\1" + seed for seed in _counted(32) if ref.expand(b"\1" + seed)[2])
    secrets = {"one": b"\1" + bytes(range(32)), "five": b"\5" + bytes(range(64)), "retry": tied}
    keys = {}
    for name, secret in secrets.items():
        public, e, attempt = ref.expand(secret)
        keys[name] = {
            "secret_key": secret.hex(),
            "public_key": public.hex(),
            "secret_text": ref.key_text("secret", secret),
            "public_text": ref.key_text("public", public),
            "fingerprint": ref.hash_(b"fingerprint", 16, public).hex(),
            "attempt": attempt,
            "witness": ref.le(e, ref.SETS[secret[0]].m // 8).hex(),
            "codeword": "".join(map(str, ref.codeword(public, 202))),
        }
    passphrase = "caf\u00e9 au lait"
    keys["one"]["passphrase"] = passphrase
    keys["one"]["locked_text"] = ref.locked_text(secrets["one"], passphrase, bytes(range(16)))
    return keys


def _key_texts(key):
    text, public = key["public_text"], bytes.fromhex(key["public_key"])
    last = chr(ord(text[-1]) + 1)
    cases = {
        "wrapped by mail": (f"\ufeff {text[:72]}\r\n{text[72:144]}\r\n{text[144:]}\r\n", None),
        "empty": ("", "format"),
        "a secret key": (key["secret_text"], "format"),
        "two keys": (f"{text}\n{text}", "format"),
        "later version": (text.replace("-1-", "-2-"), "version"),
        "upper case": (text[:16] + text[16:].upper(), "encoding"),
        "padded": (text + "=", "encoding"),
        "spare bit set": (text[:-1] + last, "encoding"),
        "cut short": (text[:-8], "checksum"),
        "one letter changed": (text[:20] + "ab"[text[20] == "a"] + text[21:], "checksum"),
        "unknown category": (ref.key_text("public", b"\3" + public[1:]), "category"),
        "a byte too many": (ref.key_text("public", public + b"\0"), "length"),
    }
    return [{"name": n, "text": t, "failure": failure} for n, (t, failure) in cases.items()]


def _prove(keys, name, key, purpose, digest, context, *, retry=False):
    public, e, _ = ref.expand(bytes.fromhex(keys[key]["secret_key"]))
    p, statement = ref.SETS[public[0]], ref.statement_of(public, purpose, digest, context)
    for entropy in _counted(32):
        salt, rounds = ref.first_move(p, public, e, statement, entropy)
        if not retry or any(each["attempt"] for each in rounds):
            break
    (FOLDER / f"{name}.proof").write_bytes(ref.assemble(p, salt, statement, rounds))
    arguments = {"purpose": purpose, "digest": digest.hex(), "context": context.hex()}
    case = {"name": name, "key": key, **arguments, "entropy": entropy.hex()}
    return case | {"file": f"{name}.proof", "failure": None}


def _forgeries(base):
    p, proof = ref.SETS[1], proof_of(base)
    salt, _, trits, _ = ref.parse(p, proof)
    places, size = ref.layout(p, trits)

    def flip(at, bit=1):
        return [_edit(at, 1, bytes([proof[at] ^ bit]))]

    def resized(at, remove, insert=b""):
        return [_edit(at, remove, insert), _edit(12, 4, ref.le(size - remove + len(insert), 4))]

    def recoded(code):
        return [_edit(place.start, p.size("sparse"), ref.le(code, p.size("sparse")))]

    place = places[trits.index(2), "sparse"]
    code, positions = ref.number(proof[place]), ref.ones(ref.unsparse(p, proof[place]))
    n = next(n for n in range(p.w - 1) if positions[n] // 8 == positions[n + 1] // 8)
    change, top = (positions[n] ^ positions[n + 1]) << 3 * n, 1 << code.bit_length() - 1
    spare = 1 << 8 * p.size("sparse") - 1
    tying = ref.Round(p, b"", salt, trits.index(1))
    seed = next(seed for seed in _counted(p.k) if tying.sigma(seed) is None)
    cases = {
        "empty": ([_edit(0, size)], "format"),
        "wrong magic": (flip(0), "format"),
        "later version": ([_edit(7, 1, b"\2")], "version"),
        "last byte removed": ([_edit(size - 1, 1)], "length"),
        "a byte added": ([_edit(size, 0, b"\0")], "length"),
        "other category": ([_edit(8, 1, b"\5")], "category"),
        "header alone, length mended": (resized(16, size - 16), "challenge"),
        "last byte removed, length mended": (resized(size - 1, 1), "challenge"),
        "a byte added, length mended": (resized(size, 0, b"\0"), "challenge"),
        "salt changed": (flip(16), "challenge"),
        "challenge changed": (flip(16 + p.h), "challenge"),
        "the same vector, positions out of order": (recoded(code ^ change * 9), "encoding"),
        "a position twice": (recoded(code ^ change), "encoding"),
        "weight too low": (recoded(code ^ top), "encoding"),
        "spare bit set": (recoded(code | spare), "encoding"),
        "position past the end": (recoded(code ^ top | spare), "encoding"),
        "seed with a tie": ([_edit(places[tying.index, "shuffle_seed"].start, p.k, seed)], "tie"),
        "another vector of weight w": (recoded(ref.number(ref.sparse(p, 2**p.w - 1))), "mismatch"),
    }
    for trit, fields in ref.FIELDS.items():
        for field in fields[: 3 if trit == 2 else None]:
            at = places[trits.index(trit), field].start
            cases[f"{field} changed, trit {trit}"] = flip(at), "mismatch"
    changes = {name: {"edits": edits, "failure": why} for name, (edits, why) in cases.items()}
    statements = {"key": "retry", "purpose": "receipt", "digest": "00" * 32, "context": "00"}
    for field, value in statements.items():
        changes[f"another {field}"] = {field: value, "failure": "mismatch"}
    shared = {field: value for field, value in base.items() if field != "entropy"}
    return [shared | {"name": name} | change for name, change in changes.items()]


def _digests():
    weight = "weight", "float32", [2, 2], "0000803f000000400000404000008040"
    models = [
        [weight],
        [weight, ("steps", "int64", [], "0700000000000000"), ("\u00e9", "bool", [0, 3], "")],
        [("w", "bfloat16", [1], "803f")],
    ]
    for model in models:
        hasher = blake3(derive_key_context="zkcred v1 model")
        for name, kind, shape, data in sorted(model, key=lambda tensor: tensor[0].encode()):
            trailer = b"".join(ref.le(n, 8) for n in [*shape, len(shape)]) + kind.encode()
            tensor = blake3(bytes.fromhex(data) + trailer + ref.le(len(kind), 8)).digest()
            hasher.update(ref.frame(name.encode()) + tensor)
        tensors = [dict(zip(("name", "type", "shape", "data"), t, strict=True)) for t in model]
        yield {"tensors": tensors, "digest": hasher.hexdigest()}


def write():
    keys, digest = _keys(), bytes(range(100, 132))
    login = {"verifier_name": b"registry", "channel": b"run 7, node 2", "nonce": bytes(range(32))}
    session = ref.hash_(b"login", 32, *login.values())
    valid = [
        _prove(keys, "category-1", "one", "model", digest, b"round 7", retry=True),
        _prove(keys, "category-5", "five", "receipt", digest, bytes(32)),
        _prove(keys, "login", "retry", "login", session, b""),
    ]
    vectors = {
        "version": 1,
        "keys": keys,
        "public_key_texts": _key_texts(keys["one"]),
        "proofs": valid + _forgeries(valid[0]),
        "login": {field: value.hex() for field, value in login.items()} | {"proof": "login"},
        "digests": list(_digests()),
    }
    (FOLDER / "credential.json").write_text(json.dumps(vectors, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    write()
