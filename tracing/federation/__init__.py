"""Federated training in which every model that leaves the server is marked."""

from tracing.federation.aggregators import FedAdam, FedAvg, Median
from tracing.federation.delivery import Delivery
from tracing.federation.replies import Reply, update_of
from tracing.federation.run import Federation
from tracing.federation.terms import CertifiedRounds

__all__ = [
    "CertifiedRounds",
    "Delivery",
    "FedAdam",
    "FedAvg",
    "Federation",
    "Median",
    "Reply",
    "update_of",
]
