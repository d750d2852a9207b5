"""The names that are stored data. Renaming a class or a field in the code must not change them."""

from typing import get_args

import msgspec
import pytest

from tests.ml_adapters.pytorch import blobs
from tracing import records
from tracing.records.finding import Finding

RECORDS = {
    "created": "format registry total_budget",
    "upgraded": "format registry total_budget spent releases",
    "enrolled": "recipients salt",
    "revoked": "name salt",
    "rekeyed": "name old_key new_key salt",
    "released": """name base key_commitment capacity carriers layout trained_on leads_only
    key_label parent""",
    "studied": "release carrier parent arrays unnoticed",
    "issued": "release name row public_key salt",
    "copied": "release name digest converted salt",
    "receipted": "release name digest head proof public_key salt",
    "round": "release number base",
    "patterned": "release name commitment salt",
    "sealed": "release name request commitment proof package salt",
    "seal-read": "case release name request secret salt",
    "probed": "release carrier count labels digest",
    "charged": "case budget suspect observations finding spent",
    "annotated": "case leads helping_slots salt",
    "opened": "release case",
    "demoted": "release rows cause source model closed",
    "rolled-back": "heads spent demotions lost_revocation all_known",
    "reconciled": "spent epoch",
    "hidden": "kind commitment release row",
}
FINDING = """converted
case release verdict budget accused leads readings carrier probes name tail decoder
score threshold bound reason share capacity issued positions erased coverage unit read total fit
notes thresholds innocent points suspect size digest basis numbers_to_forge copies date receipt
cautions seals round reader readers parent steps"""
# For each carrier, its settings and its arrays.
CARRIERS = {
    "spread": ("version sites", "scales"),
    "scale": ("version names strength hinge", ""),
    "feature": ("version margin hinge probing", "probes features directions"),
    "trigger": ("version probing", "probes labels"),
    "function": (
        "version weight bias strength students probing",
        """classes axes centre mixing probes panel.classes panel.logits panel.coordinates
        edge.ends edge.blends edge.classes edge.logits edge.coordinates""",
    ),
}


def test_the_logs_tags_and_fields_keep_their_names():
    found = {
        kind.__struct_config__.tag: set(kind.__struct_encode_fields__)
        for kind in get_args(records.Record)
    }
    assert found == {tag: {*fields.split(), "time"} for tag, fields in RECORDS.items()}


def test_a_findings_fields_keep_their_names():
    parts = msgspec.json.schema(Finding)["$defs"].values()
    assert {name for part in parts for name in part.get("properties", ())} == set(FINDING.split())


@pytest.mark.parametrize("kinds", [("spread", "function"), ("scale", "feature", "trigger")])
def test_the_carriers_settings_and_arrays_keep_their_names(tmp_path, kinds):
    registry, release = blobs.released(tmp_path, carriers=kinds, students=0)
    for terms in release.stored.terms.carriers:
        settings, arrays = CARRIERS[terms.kind]
        stored = registry._store.model(terms.arrays) if terms.arrays else {}
        assert (set(terms.settings), set(stored)) == (set(settings.split()), set(arrays.split()))
        if "probing" in terms.settings:
            assert set(terms.settings["probing"]) == {"shape", "width", "probes", "label_probes"}
