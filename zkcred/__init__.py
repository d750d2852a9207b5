"""Post-quantum credentials, zero-knowledge proofs and the model digest.

Numba loads with the first secret key or verification, and gmpy2 with `zkcred.identity`.
"""

from typing import TYPE_CHECKING

from zkcred import login
from zkcred.batch import Claim, verify_all
from zkcred.errors import (
    BudgetSpent,
    InvalidEvidence,
    InvalidProof,
    InvalidProofs,
    MalformedInput,
    PassphraseError,
    UnsupportedModel,
    ZkcredError,
)
from zkcred.keys import PublicKey, Purpose, SecretKey
from zkcred.lazy import export_lazily
from zkcred.model_digest import ModelHasher, digest

if TYPE_CHECKING:
    from zkcred import identity, seals

__all__ = [
    "BudgetSpent",
    "Claim",
    "InvalidEvidence",
    "InvalidProof",
    "InvalidProofs",
    "MalformedInput",
    "ModelHasher",
    "PassphraseError",
    "PublicKey",
    "Purpose",
    "SecretKey",
    "UnsupportedModel",
    "ZkcredError",
    "digest",
    "identity",
    "login",
    "seals",
    "verify_all",
]

export_lazily(__name__, identity="zkcred.identity", seals="zkcred.seals")
