"""What a model's files say of its parent."""

import pytest

from tracing.formats.lora import named_parent


@pytest.mark.parametrize(
    ("card", "parent"),
    [
        ("---\nbase_model: [acme/one, acme/two]\n---", "acme/one"),
        ("---\nbase_model:\n  - 'acme/one'\n---", "acme/one"),
        ("---\nbase_model: ''\nlibrary_name: peft\n---", None),
        ("---\nbase_model:\nlibrary_name: peft\n---", None),
        ("---\nlicense: mit\n---\nbase_model: prose", None),
    ],
)
def test_a_model_card_names_a_parent_only_in_its_own_field(tmp_path, card, parent):
    (tmp_path / "README.md").write_text(card)
    assert named_parent(tmp_path) == parent
