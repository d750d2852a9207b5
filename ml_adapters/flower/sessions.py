"""Which recipient each node is. A node's id changes when it restarts; its credential does not."""

import time
from collections.abc import Iterable
from logging import INFO, WARNING

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.common.logger import log
from flwr.serverapp import Grid

import tracing
import zkcred
from ml_adapters.flower import protocol
from zkcred import login
from zkcred.errors import InvalidProof

_PATIENCE = 60.0  # seconds that a round waits for a new node, and between a refusal and a retry
_POLL = 0.25
_LIFETIME = 3600.0  # of a challenge: a node may be busy, or still installing the app


class Sessions:
    """The logins of one run."""

    def __init__(self, registry: tracing.Registry, grid: Grid) -> None:
        self._registry, self._grid = registry, grid
        self._verifier = login.Verifier(registry.id.encode(), lifetime=_LIFETIME)
        self._nodes: dict[zkcred.PublicKey, int] = {}
        self._retry_at: dict[int, float] = {}
        self._challenged: dict[str, int] = {}  # nodes, by the id of the message that awaits a reply
        self._told: dict[int, str] = {}  # why each node was last refused

    def admit(self) -> dict[int, str]:
        """Challenge the nodes that are new, and name those that may be sent a model."""
        online, now = list(self._grid.get_node_ids()), time.monotonic()
        new = {node for node in online if node not in self._retry_at}
        self._challenge(node for node in online if self._retry_at.get(node, now) <= now)
        self._collect(online)
        while new & set(self._challenged.values()) and time.monotonic() < now + _PATIENCE:
            time.sleep(_POLL)
            self._collect(online)
        # Looked up afresh, so that a late enrolment or a revocation needs no new login.
        admitted = {}
        for key, node in self._nodes.items():
            if node not in online:
                continue
            if recipient := self._registry.recipient_for(key):
                admitted[node] = recipient.name
            else:
                self.refuse(node, "its key is not enrolled, or revoked")
        return admitted

    def refuse(self, node: int, reason: object) -> None:
        """Say why in the server's log and in the node's own, unless that was the last reason."""
        if self._told.get(node) == str(reason):
            return
        self._told[node] = str(reason)
        log(WARNING, "zkcred: node %d is refused: %s", node, reason)
        content = RecordDict({protocol.RECORD: ConfigRecord({"reason": str(reason)})})
        self._grid.push_messages([Message(content, node, protocol.REFUSAL)])

    def expel(self, node: int, reason: object) -> None:
        """End a node's session for the rest of the run."""
        self.refuse(node, f"it gets no more models, since {reason}")
        self._nodes = {key: other for key, other in self._nodes.items() if other != node}

    def _challenge(self, nodes: Iterable[int]) -> None:
        for node in nodes:
            challenge = self._verifier.challenge(channel=self._channel(node))
            content = RecordDict({protocol.RECORD: ConfigRecord({"challenge": challenge})})
            self._retry_at[node] = time.monotonic() + _PATIENCE
            message = Message(content, node, protocol.LOGIN)
            for sent in filter(None, self._grid.push_messages([message])):
                self._challenged[sent], self._retry_at[node] = node, float("inf")

    def _collect(self, online: list[int]) -> None:
        for reply in self._grid.pull_messages(list(self._challenged)) if self._challenged else ():
            node = self._challenged.pop(reply.metadata.reply_to_message_id)
            try:
                key = self._verifier.authenticate(answer(reply), channel=self._channel(node))
            except zkcred.ZkcredError as error:
                self.refuse(node, error)
                self._retry_at[node] = time.monotonic() + _PATIENCE
                continue
            earlier = self._nodes.get(key, node)
            if earlier != node and earlier in online:
                self.refuse(earlier, "another node has logged in with its key")
            self._nodes[key] = node  # and so replaces this credential's node from before a restart
            if recipient := self._registry.recipient_for(key):
                log(INFO, "zkcred: node %d is %r", node, recipient.name)

    def _channel(self, node: int) -> bytes:
        return protocol.channel(self._grid.run.run_id, node)


def answer(reply: Message) -> bytes:
    """Take the login or receipt out of a reply."""
    if reply.has_error():
        raise InvalidProof(f"it failed, or is no TracedClientApp: {reply.error.reason!r}", "format")
    proof = protocol.take_fields(reply).get("answer")
    if not isinstance(proof, bytes):
        raise InvalidProof("its reply holds no proof; use TracedClientApp", "format")
    return proof
