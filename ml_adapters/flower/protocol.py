"""What a node and the server say to each other, beside the app's own records."""

from collections.abc import Mapping

import numpy as np
from flwr.app import Array, ArrayRecord, Message
from flwr.common.constant import SType
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key

from zkcred.arrays import LazyModel, Model
from zkcred.errors import MalformedInput

RECORD = "zkcred"  # the key of our ConfigRecord, which the app never sees
# The key of an empty ConfigRecord on all that passed the gate. It is a record of its own, since a
# node of an earlier version reads anything in RECORD as a request to sign.
STAMP = "zkcred-stamp"
# The key of an empty ConfigRecord on a reply that holds trained - sent, for a secure sum.
UPDATE = "zkcred-update"
LOGIN = "query.zkcred_login"
HAND_OUT = "query.zkcred_model"
SEAL_REQUEST = "query.zkcred_request"
PACKAGE = "query.zkcred_package"
REFUSAL = "query.zkcred_refusal"


def channel(run_id: int, node_id: int) -> bytes:
    """What a login is bound to, so that it is void for any other run or node."""
    return f"flower run {run_id} node {node_id}".encode()


def take_fields(message: Message) -> Mapping[str, object]:
    """Remove our record from a message, and return it."""
    if not message.has_content() or RECORD not in message.content.config_records:
        return {}
    return message.content.pop(RECORD)


def is_masked(reply: Message, asked: Message) -> bool:
    """Whether a reply holds SecAgg+'s masked vector. In a plain run, a node can only pretend so."""
    if RECORD_KEY_CONFIGS not in asked.content.config_records:
        return False
    return Key.MASKED_PARAMETERS in reply.content.config_records.get(RECORD_KEY_CONFIGS, ())


def to_model(record: ArrayRecord) -> Model:
    def fetch(name: str) -> np.ndarray:
        try:
            return record[name].numpy()
        except (TypeError, ValueError, EOFError, MemoryError) as error:
            raise MalformedInput(f"{name!r} is not a NumPy array: {error}") from error

    return LazyModel(record, fetch)


def to_values(record: ArrayRecord) -> list[np.ndarray | bytes]:
    """What a record that is no model holds. An app may serialise such arrays in its own way."""
    return [
        array.numpy() if array.stype == SType.NUMPY else array.data for array in record.values()
    ]


def to_record(model: Model) -> ArrayRecord:
    return ArrayRecord({name: Array(np.asarray(array)) for name, array in model.items()})
