"""The node's side: log in, sign receipts, keep the final model, and refuse unmarked ones.

Flower runs each message in a new process, so nothing is imported or loaded before it is needed.
"""

from collections.abc import Mapping
from logging import ERROR
from pathlib import Path
from typing import Any

from flwr.app import ConfigRecord, Context, Message, MessageType, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable, Mod
from flwr.common.logger import log

import tracing
import zkcred
from ml_adapters.flower import protocol
from zkcred.arrays import Model
from zkcred.errors import MalformedInput
from zkcred.outputs import staged

_SETTINGS = {
    "zkcred-key": "the path of this node's secret key",
    "zkcred-registry": "the id of the operator's registry",
}


def credential_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Answer the server's login and hand-out, and sign for a model when it asks."""
    fields = protocol.take_fields(message)
    stamped = message.content.pop(protocol.STAMP, None) is not None
    if not fields:
        if not stamped:
            _require_no_model(message)
        return call_next(message, context)
    if message.metadata.message_type == protocol.REFUSAL:
        log(ERROR, "zkcred: the server refused this node: %r", fields["reason"])
        return Message(RecordDict(), reply_to=message)
    key = zkcred.SecretKey.load(_path(context, "zkcred-key"))
    if message.metadata.message_type == protocol.LOGIN:
        answer = _log_in(key, fields["challenge"], context)
        reply = Message(RecordDict(), reply_to=message)
    elif message.metadata.message_type in (protocol.SEAL_REQUEST, protocol.PACKAGE):
        answer = _answer_sealed(key, message, fields, context)
        reply = Message(RecordDict(), reply_to=message)
    else:
        model = protocol.to_model(message.content.array_records[str(fields["record"])])
        # Signed first, since the app may consume the arrays as it loads them.
        answer = tracing.Receipt.sign(key, zkcred.digest(model), str(fields["head"])).to_bytes()
        if message.metadata.message_type == protocol.HAND_OUT:
            _keep(model, context)
            reply = Message(RecordDict(), reply_to=message)
        else:
            reply = call_next(message, context)
    if reply.has_content():
        reply.content[protocol.RECORD] = ConfigRecord({"answer": answer})
    return reply


def update_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Reply with trained - sent, so that no mark enters a secure sum. It follows SecAgg's mod."""
    if message.metadata.message_type != MessageType.TRAIN:
        return call_next(message, context)
    from tracing.federation.tensors import change_from, checked

    # Read first, since the app may consume the arrays as it loads them.
    sent = dict(protocol.to_model(message.content.array_records["fitins.parameters"]))
    reply = call_next(message, context)
    if reply.has_content():
        trained = protocol.to_model(reply.content.array_records["fitres.parameters"])
        if len(trained) != len(sent):
            raise MalformedInput("under secure aggregation, return every array that was sent")
        update = {
            name: change_from(sent[name], tensor)
            for name, tensor in checked(trained, sent, "the trained model")
        }
        reply.content["fitres.parameters"] = protocol.to_record(update)
        reply.content[protocol.UPDATE] = ConfigRecord()
    return reply


class TracedClientApp(ClientApp):
    """A `ClientApp` behind `credential_mod`.

    Flower runs `mods=` only for message types that the app handles, which a login is not.
    `update_mod` is put after a mod for secure aggregation.
    """

    def __init__(self, client_fn: Any = None, mods: list[Mod] | None = None) -> None:
        given, chain = mods or [], list[Mod]()
        for mod in given:
            chain.append(mod)
            secure = getattr(mod, "__name__", "") in ("secaggplus_mod", "secagg_mod")
            if secure and update_mod not in given:
                chain.append(update_mod)
        super().__init__(client_fn, chain)

    def __call__(self, message: Message, context: Context) -> Message:
        return credential_mod(message, context, super().__call__)


def _require_no_model(message: Message) -> None:
    """A server that does not mark may still ask questions that need no model."""
    kind = message.metadata.message_type
    works_on_a_model = kind.partition(".")[0] in (MessageType.TRAIN, MessageType.EVALUATE)
    if works_on_a_model or message.content.array_records:
        raise MalformedInput(
            f"the server did not mark its {kind!r} message, so this node refuses it; run the "
            "server under Traced, TracedServerApp or TracedWorkflow, with a zkcred no older than "
            "this node's"
        )


def _log_in(key: zkcred.SecretKey, challenge: object, context: Context) -> bytes:
    if not isinstance(challenge, bytes):
        raise MalformedInput("the server's login holds no challenge")
    return zkcred.login.respond(
        key,
        challenge,
        verifier=_setting(context, "zkcred-registry").strip().lower().encode(),
        channel=protocol.channel(context.run_id, context.node_id),
    )


def _answer_sealed(
    key: zkcred.SecretKey, message: Message, fields: Mapping[str, object], context: Context
) -> bytes:
    from ml_adapters.flower.sealed_node import keep_sealed, request_for

    # A request accepts blame, and only an owner who knows of the seal will keep the copy private.
    if context.node_config.get("zkcred-sealed") is not True:
        raise MalformedInput(
            "this node has not agreed to answer for a sealed copy; see docs/sealed.md, and start "
            "the SuperNode with zkcred-sealed=true in its --node-config"
        )
    records = zkcred.seals.records_beside(_path(context, "zkcred-key"))
    registry = _setting(context, "zkcred-registry").strip().lower()
    request = request_for(key, records, registry, str(fields["release"]))
    if message.metadata.message_type == protocol.SEAL_REQUEST:
        return bytes(request)
    package = protocol.to_model(message.content.array_records["package"])["package"].tobytes()
    # Under the usual name, an ordinary hand-out would fail just if the package had opened.
    path = _final_path(context).with_suffix(".sealed.safetensors")
    return keep_sealed(package, path, key, request, records, str(fields["head"]))


def _keep(model: Model, context: Context) -> None:
    with staged(_final_path(context), private=True) as draft:
        tracing.write_model(model, None, draft)


def _final_path(context: Context) -> Path:
    if "zkcred-models" in context.node_config:
        folder = _path(context, "zkcred-models")
        folder.mkdir(0o700, parents=True, exist_ok=True)
        return folder / f"{context.run_id}.safetensors"
    key = _path(context, "zkcred-key")
    return key.with_name(f"{key.stem}-{context.run_id}.safetensors")


def _setting(context: Context, name: str) -> str:
    """Read the node's own configuration. The run's comes from the server, so it can pin nothing."""
    if name not in context.node_config:
        raise MalformedInput(
            f"start the SuperNode with --node-config '{name}=\"{_SETTINGS[name]}\"'"
        )
    return str(context.node_config[name])


def _path(context: Context, name: str) -> Path:
    return Path(_setting(context, name)).expanduser()
