"""The server's side of a sealed hand-out: ask each node for a request, and send its package."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from flwr.app import ConfigRecord, Message, RecordDict

from ml_adapters.flower import protocol
from ml_adapters.flower.gate import Gate
from ml_adapters.flower.sessions import answer
from tracing import Receipt, Registry, Release
from zkcred.errors import InvalidProof, ZkcredError
from zkcred.seals import SealRequest


def hand_out_sealed(
    gate: Gate, registry: Registry, release: Release, timeout: float | None
) -> list[str]:
    """Return the clients that signed for their packages. No message holds an unmarked model."""
    release.seal_carrier()  # refuses a release that cannot be sealed, before any node is asked
    clients, digests, done = gate.admitted(), {}, []

    def exchange(messages: list[Message]) -> Iterator[tuple[int, Message]]:
        for reply in gate.grid.send_and_receive(messages, timeout=timeout):
            yield reply.metadata.src_node_id, reply

    packages = []
    asking = [_message(node, protocol.SEAL_REQUEST, release=release.name) for node in clients]
    for node, reply in exchange(asking):
        try:
            request = SealRequest.from_bytes(answer(reply))
            signer = registry.recipient_for(request.public_key)
            if signer is None or signer.name != clients[node]:
                raise InvalidProof("its request is not signed by the key that it logged in with")
            with TemporaryDirectory() as scratch:
                digests[node] = release.seal(request, Path(scratch, "package"))
                package = np.fromfile(Path(scratch, "package"), np.uint8)
        except ZkcredError as error:
            gate.leave_out(node, error)
            continue
        message = _message(node, protocol.PACKAGE, release=release.name, head=registry.head())
        message.content["package"] = protocol.to_record({"package": package})
        packages.append(message)
    for node, reply in exchange(packages):
        try:
            receipt = Receipt.from_bytes(answer(reply))
            if receipt.digest != digests[node]:
                raise InvalidProof("its receipt is for another package than it was sent")
            done.append(registry.file_receipt(receipt))
        except ZkcredError as error:
            gate.leave_out(node, error)
    gate.report_hand_out(done)
    return done


def _message(node: int, kind: str, **fields: str) -> Message:
    return Message(RecordDict({protocol.RECORD: ConfigRecord(dict(fields))}), node, kind)
