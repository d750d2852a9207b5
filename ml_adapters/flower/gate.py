"""The grid as a strategy sees it: only nodes that logged in, and no way out for a bare model."""

import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from logging import INFO, WARNING
from typing import Any, TypeAlias

from flwr.app import ArrayRecord, ConfigRecord, Error, Message, MessageType, RecordDict
from flwr.app.message import make_message
from flwr.common.constant import ErrorCode
from flwr.common.logger import log
from flwr.serverapp import Grid
from flwr.supercore.run import Run

import tracing
import zkcred
from ml_adapters.bases import BaseDetector
from ml_adapters.flower import protocol
from ml_adapters.flower.sessions import Sessions, answer
from zkcred.arrays import Model
from zkcred.errors import InvalidProof, MalformedInput, ZkcredError


@dataclass(frozen=True)
class Copy:
    model: Model
    restore: Callable[[Model], Model] | None = None  # takes the mark out of a reply
    recorded: bool = True  # whether the registry knows it, and so can file a receipt for it


Marker: TypeAlias = Callable[[str, Model], Copy]


@dataclass(frozen=True)
class _Sent:
    message: Message
    client: str
    tensors: frozenset[str] = frozenset()
    restore: Callable[[Model], Model] | None = None
    digest: bytes | None = None  # of the copy, if the node must sign for it


class Gate(Grid):
    """`mark(client, model)` gives what to send in place of a model.

    `admit(client)` raises for a client that may get none. ArrayRecords under the keys in `unmarked`
    are no models. They pass as they are, like all other records, unless they resemble a base.
    With `renaming`, a reply's arrays are restored whatever their names.
    """

    def __init__(
        self,
        grid: Grid,
        registry: tracing.Registry,
        mark: Marker,
        admit: Callable[[str], object] | None = None,
        unmarked: Collection[str] = (),
        *,
        renaming: bool = False,
    ) -> None:
        self.grid, self._registry, self._mark, self._unmarked = grid, registry, mark, unmarked
        self._admit, self._renaming = admit, renaming
        self._lock = threading.RLock()  # the legacy server has a thread for each node
        self._sessions = Sessions(registry, grid)
        self.bases = BaseDetector()
        self._asked_to_train = self._trained = False
        self._failure = "no node answered"  # why the last training reply was of no use
        self._fault: ZkcredError | None = None  # why a message could not be sent
        self._awaited: dict[int, list[_Sent]] = {}
        self._signed: set[int] = set()
        self.clients: dict[int, str] = {}  # who each node was when it was last sent something
        self.masked: set[int] = set()  # nodes whose replies went into a secure sum

    @property
    def run(self) -> Run:
        return self.grid.run

    def set_run(self, run: Run) -> None:
        self.grid.set_run(run)

    def create_message(self, *args: Any, **kwargs: Any) -> Message:
        return self.grid.create_message(*args, **kwargs)

    def get_node_ids(self) -> list[int]:
        with self._lock:
            return list(self._sessions.admit())

    def get_nodes(self) -> list[Any]:
        admitted = self.get_node_ids()
        return [node for node in self.grid.get_nodes() if node.node_id in admitted]

    def push_messages(self, messages: Iterable[Message]) -> list[Any]:
        """As Flower's, with None for each message that did not go."""
        marked = self._marked(messages)
        ids = iter(self.grid.push_messages([message for message in marked if message]))
        return [next(ids, None) if message else None for message in marked]

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return self.incoming(self.grid.pull_messages(message_ids))

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        marked = self.outgoing(messages)
        return self.incoming(self.grid.send_and_receive(marked, timeout=timeout), marked)

    def outgoing(self, messages: Iterable[Message]) -> list[Message]:
        """Each message with its node's own copy, less those for nodes that may get none."""
        return [message for message in self._marked(messages) if message]

    def incoming(self, replies: Iterable[Message], asked: Iterable[Message] = ()) -> list[Message]:
        """The replies without their marks, or errors. The rest of `asked` have timed out."""
        replies = list(replies)
        with self._lock:
            restored = [self._restored(reply) for reply in replies]
            for message in asked:
                self._forget(message)
            return restored

    def leave_out(self, node: int, reason: object) -> None:
        """Report a reply that cannot be used."""
        with self._lock:
            self._failure = str(reason)
            self._sessions.refuse(node, f"its reply is left out: {reason}")

    def require_training(self, folded: bool = True) -> None:
        """Raise if nodes were asked to train in vain. `folded` is False if the caller knows so."""
        if self._fault:  # the legacy server takes it for a node's failure, and goes on
            raise self._fault
        if self._asked_to_train and not (self._trained and folded):
            raise MalformedInput(
                "no training reply could be used, so nothing is released or handed out; "
                f"mend this and run again: {self._failure}"
            )

    def hand_out(self, copy_for: Callable[[str], Copy], timeout: float | None) -> list[str]:
        """Send every node its final copy, to keep and to sign for. Return those who signed."""
        messages = []
        for node, client in self.admitted().items():
            message, copy = Message(RecordDict(), node, protocol.HAND_OUT), copy_for(client)
            messages.append(self._pack(message, client, "model", copy, sign=True))
        replies = self.incoming(self.grid.send_and_receive(messages, timeout=timeout), messages)
        done = [self.clients[each.metadata.src_node_id] for each in replies if each.has_content()]
        self.report_hand_out(done)
        return done

    def admitted(self) -> dict[int, str]:
        """The nodes that may get a final copy, and who each is."""
        online = self._sessions.admit().items()
        admitted = {node: client for node, client in online if self._admits(node, client)}
        self.clients |= admitted
        return admitted

    def report_hand_out(self, done: Collection[str]) -> None:
        for client in dict.fromkeys(self.clients.values()):
            if client in done:
                log(INFO, "zkcred: %r signed for its final copy", client)
            elif not self._registry.recipient(client).revoked:
                later = "send it later with ml_adapters.flower.hand_out"
                log(WARNING, "zkcred: %r did not sign for its final copy; %s", client, later)

    def _marked(self, messages: Iterable[Message]) -> list[Message | None]:
        messages = list(messages)
        with self._lock:
            self._asked_to_train |= any(map(_is_training, messages))
            try:
                return list(self._each_marked(messages))
            except ZkcredError as error:
                self._fault = error
                raise

    def _each_marked(self, messages: list[Message]) -> Iterator[Message | None]:
        admitted = self._sessions.admit() if messages else {}
        self.clients |= admitted
        # Flower's strategies share one content among all of their messages.
        contents = {id(message.content): message.content for message in messages}
        keys = {identity: self._screen(content) for identity, content in contents.items()}
        for message in messages:
            node, key = message.metadata.dst_node_id, keys[id(message.content)]
            if node not in admitted:
                log(WARNING, "zkcred: node %d is not logged in, so it is sent nothing", node)
                yield None
            elif key is None:
                stamped = make_message(message.metadata, _stamped(message.content))
                self._awaited.setdefault(node, []).append(_Sent(stamped, admitted[node]))
                yield stamped
            elif self._admits(node, admitted[node]):
                model = protocol.to_model(message.content.array_records[key])
                copy = self._mark(admitted[node], model)
                sign = copy.recorded and node not in self._signed
                yield self._pack(message, admitted[node], key, copy, sign)
            else:
                yield None

    def _screen(self, content: RecordDict) -> str | None:
        """The key of the model, if there is one. No other record may hold a base."""
        keys = [key for key in content.array_records if key not in self._unmarked]
        if len(keys) > 1:
            raise MalformedInput(
                f"a message holds the ArrayRecords {keys}, and only one can be the model; "
                "name the others in unmarked="
            )
        for key in keys:
            self.bases.remember(protocol.to_model(content.array_records[key]))
        for key, record in content.items():
            if key not in keys:
                values = protocol.to_values(record) if isinstance(record, ArrayRecord) else record
                self.bases.require_absent(values, f"the record {key!r}")
        return keys[0] if keys else None

    def _admits(self, node: int, client: str) -> bool:
        try:
            if self._admit:
                self._admit(client)
        except MalformedInput as error:
            self._sessions.refuse(node, error)
            return False
        return True

    def _pack(self, message: Message, client: str, key: str, copy: Copy, sign: bool) -> Message:
        """A new message, since Flower's strategies share one content among all of theirs."""
        content = _stamped(message.content)
        content[key] = protocol.to_record(copy.model)
        if sign:
            content[protocol.RECORD] = ConfigRecord({"record": key, "head": self._registry.head()})
        packed = make_message(message.metadata, content)
        digest = zkcred.digest(copy.model) if sign and copy.recorded else None
        sent = _Sent(packed, client, frozenset(copy.model), copy.restore, digest)
        self._awaited.setdefault(message.metadata.dst_node_id, []).append(sent)
        return packed

    def _forget(self, message: Message) -> None:
        awaited = self._awaited[message.metadata.dst_node_id]
        awaited[:] = [sent for sent in awaited if sent.message is not message]

    def _restored(self, reply: Message) -> Message:
        node, asked = reply.metadata.src_node_id, reply.metadata.reply_to_message_id
        awaited = self._awaited.get(node, [])
        sent = next((each for each in awaited if each.message.metadata.message_id == asked), None)
        if sent:
            self._forget(sent.message)
        if reply.has_error():
            if _is_training(reply):
                self._failure = f"node {node} failed with {reply.error.reason!r}"
            return reply
        try:
            if sent is None:
                raise MalformedInput("it answers no message that this node was sent")
            if self._registry.recipient(sent.client).revoked:
                raise MalformedInput(f"{sent.client!r} was revoked")
            if sent.digest:
                self._file_receipt(node, reply, sent.digest)
            protocol.take_fields(reply)
            if protocol.is_masked(reply, sent.message):
                self._accept_masked(node, reply)
            for key, record in reply.content.array_records.items():
                is_model = bool(record) if self._renaming else bool(sent.tensors & record.keys())
                if sent.restore and key not in self._unmarked and is_model:
                    reply.content[key] = protocol.to_record(sent.restore(protocol.to_model(record)))
        except ZkcredError as error:
            self.leave_out(node, error)
            return make_message(reply.metadata, error=Error(ErrorCode.UNKNOWN, f"zkcred: {error}"))
        self._trained |= _is_training(sent.message)
        return reply

    def _accept_masked(self, node: int, reply: Message) -> None:
        """A reply that is refused here counts as a drop-out, and so stays masked."""
        if reply.content.pop(protocol.UPDATE, None) is None:
            raise MalformedInput(
                "it masked its whole model, whose mark would enter the sum; "
                "list update_mod right after secaggplus_mod"
            )
        self.masked.add(node)

    def _file_receipt(self, node: int, reply: Message, digest: bytes) -> None:
        try:
            receipt = tracing.Receipt.from_bytes(answer(reply))
            if receipt.digest != digest:
                raise InvalidProof("its receipt is for another model than it was sent")
            self._registry.file_receipt(receipt)
        except ZkcredError as error:
            self._sessions.expel(node, error)
            raise
        self._signed.add(node)


def _is_training(message: Message) -> bool:
    return message.metadata.message_type.partition(".")[0] == MessageType.TRAIN


def _stamped(content: RecordDict) -> RecordDict:
    """A new content, with the record by which a node knows that the server marks."""
    return RecordDict({**content, protocol.STAMP: ConfigRecord()})
