import pytest

import zkcred
from tracing.registry.roster import read_roster
from zkcred.errors import MalformedInput

SECRET = zkcred.SecretKey.generate()
KEY = SECRET.public_key


def roster(tmp_path, text):
    path = tmp_path / "roster.csv"
    path.write_bytes(text if isinstance(text, bytes) else text.format(key=KEY).encode())
    return read_roster(path)


@pytest.mark.parametrize(
    "text",
    [
        'name,public_key\nJosé,{key}\n"Lee, Ann",\n007,\n',
        '\ufeffname,public_key\r\nJose\u0301,{key}\r\n"Lee, Ann"\r\n007',
        'name,public_key\rJosé,{key}\r"Lee,\xa0Ann",\r007,\r',
        "```\n| name | public_key |\n|---|---|\n| José | {key} |\n| Lee, Ann ||\n| 007 ||\n```",
        "sep=;\nName;Public Key\nJosé;{key}\nLee, Ann;\n007;\n",
        'Staff by name, "draft\n;;\n NAME ;public-key;\n\n José ;{key};\n;;\nLee, Ann;;\n007;;\n',
        '"name","public_key","address"\nJosé,{key},"1 Main St\nLeón"\n"Lee, Ann",,\n007,,a;b\n',
        "team\tPublicKey\tname\nx\t{key}\tJosé\ny\t\tLee, Ann\nz\t\t007\n",
        ',name,public_key\n0,José,{key}\n1, "Lee, Ann",\n,name,public_key\n2,007\u200b,\n',
    ],
)
def test_a_roster_reads_the_same_however_it_was_saved(tmp_path, text):
    assert roster(tmp_path, text) == [("José", KEY), ("Lee, Ann", None), ("007", None)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "lists nobody"),
        ("alice\nbob\n", "'name' column"),
        ("name\nJosé\n".encode("cp1252"), "CSV UTF-8"),
        ("name\nalice\n".encode("utf-16"), "CSV UTF-8"),
        ("Title\nname\nÉva\n\ne\u0301VA\n", "line 5: .* line 3"),
        ("name\nLee, Ann\n", "line 2: .*quotes"),
        ('name\nalice\n"bob\ncarol\n', "line 3: .*quotation"),
        ('name\n"bob\ncarol"\n', "line 2: .*control"),
        ("name,public_key\n,{key}\n", "line 2: .*empty"),
        ("name,public_key\nalice,{key}x\n", "line 2: .*'alice'"),
        ("name,pubkey\nalice,{key}\n", "line 2: .*public_key"),
        ("name,public_key\n{key},alice\n", "line 2: .*public_key"),
        ("Name; team\nid,name\n1,alice\n", "line 2: line 1 has the heading 'name' too"),
        ("Name,Partners\nid,name\n1,alice\n", "line 2: line 1 has the heading 'name' too"),
        ("name\nalice;{key}\n", "line 2: .*public_key"),
        ("name\nalice\n# bob\n", "line 3: '# bob' looks like a comment"),
        pytest.param("name\n" + "a" * 200_000, "line 2: field larger", id="200,000 letters"),
        ("name,Name\nalice,bob\n", "line 1: .*twice"),
    ],
)
def test_a_roster_that_could_be_misread_is_refused_with_its_line(tmp_path, text, message):
    with pytest.raises(MalformedInput, match=message):
        roster(tmp_path, text)


@pytest.mark.parametrize("text", ["name;\nalice;\nbob;\n", "| name |\n|---|\n| alice |\n| bob |\n"])
def test_a_delimiter_beside_the_only_column_is_no_part_of_a_name(tmp_path, text):
    assert roster(tmp_path, text) == [("alice", None), ("bob", None)]


@pytest.mark.parametrize("column", ["name", "public_key", "key"])
def test_a_secret_key_in_a_roster_is_refused_and_not_repeated(tmp_path, column):
    SECRET.save(tmp_path / "a.key")
    secret = (tmp_path / "a.key").read_text().strip()
    row = {"name": "alice", column: secret}
    with pytest.raises(MalformedInput) as refusal:
        roster(tmp_path, f"{','.join(row)}\n{','.join(row.values())}\n")
    assert secret[-20:] not in str(refusal.value)
