import numpy as np
import pytest

from tracing.formats.answers import read_answers
from zkcred.errors import MalformedInput

GAP = np.nan
SCORES = [[0.7, 0.2, 0.1], [GAP, GAP, GAP], [0.25, GAP, 0.75], [0, 1, 0], [0.5, 0.25, 0.25]]
LABELS = [2, GAP, 0, 1, 1]


def read(tmp_path, text, count=5):
    (tmp_path / "answers.csv").write_bytes(text.encode() if isinstance(text, str) else text)
    return read_answers(tmp_path / "answers.csv", count)


@pytest.mark.parametrize(
    "text",
    [
        "0.7,0.2,0.1\n,,\n0.25,,0.75\n0,1,0\n0.5,0.25,0.25\n",
        "0.7,0.2,0.1\n\n0.25,NA,0.75\n0,1,0\n0.5,0.25,0.25\n\n\n",
        "\ufeffcat,dog,bird\r\n0.7,0.2,0.1\r\nnull,null,null\r\n0.25,,0.75\r\n0,1,0\r\n0.5,.25,.25",
        "Answers;2026\n\np0;p1;p2\n0,7;0,2;0,1\n;;\n0,25;;0,75\n0;1;0\n0,5;0,25;0,25\n",
        "# a b c\n7e-01 2e-01 1e-01\nnan nan nan\n0.25 nan 0.75\n0 1 0\n0.5  0.25 0.25\n",
        ",0,1,2\n0,0.7,0.2,0.1\n1,,,\n2,0.25,,0.75\n3,0.0,1.0,0.0\n4,0.5,0.25,0.25\n",
        "0,1,2\n0.7,0.2,0.1\n,,\n0.25,,0.75\n0.0,1.0,0.0\n0.5,0.25,0.25\n",
        "Probe\tp2\tp0\tp1\tnote\n5\t25%\t50%\t25%\t\n1\t10%\t70%\t20%\tok\n3\t75%\t25%\t\t\n4\t0\t0\t1\t\n",
        "label,a,b,c,latency_ms\n0,0.7,0.2,0.1,31\n,,,,99\n2,0.25,,0.75,30\n1,0,1,0,8\n0,0.5,0.25,0.25,9\n",
        "[0.7, 0.2, 0.1]\nNone\n[0.25, None, 0.75]\n[0, 1, 0]\n[0.5, 0.25, 0.25]\n",
    ],
)
def test_scores_read_the_same_however_they_were_saved(tmp_path, text):
    np.testing.assert_array_equal(read(tmp_path, text), SCORES)


@pytest.mark.parametrize(
    "text",
    [
        "2\n\n0\n1\n1\n",
        "label\n2\nNaN\n\n0\n1\n1\n\n",
        '0\n2.0\n""\n0.0\n1.0\n1.0\n',
        "0,2\n2,0\n3,1\n4,1\n",
        "id,prediction,confidence\n4,1,0.9\n0,2,0.5\n2,0,0.6\n3,1,0.7\n",
        "file,label\na.png,2\nb.png,\nc.png,0\nd.png,1\ne.png,1\n",
    ],
)
def test_labels_read_the_same_however_they_were_saved(tmp_path, text):
    np.testing.assert_array_equal(read(tmp_path, text), LABELS)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no numbers"),
        ("label\ncat\ndog\ncat\ncat\ndog\n", "give each class as its number"),
        ("2\n0\n1\n1\n", "4 answers for 5 probes"),
        ("2\n\n\n0\n1\n1\n", "4 answers for 5 probes"),
        ("2\n0\ntimeout\n1\n1\n", "line 3: 'timeout' is not a number"),
        (
            "0.5,0.2,0.3\n0.5,0.5\n0.5,0.2,0.3\n0.5,0.2,0.3\n0.5,0.2,0.3\n",
            "line 2 has too few cells",
        ),
        ("label\n#VALUE!\n0\n1\n1\n2\n", "line 2: '#VALUE!' is not a number"),
        ("a,b\n.5?,.5\n.5,.5\n.5,.5\n.5,.5\n.5,.5\n", "line 2: '.5.' is not a number"),
        ("probe,label\n1,2\n2,0\n", "could start at 0 or at 1"),
        ("probe,label\n0,2\n0,1\n", "line 3: probe 0 is on line 2 too"),
        ("probe,label\n0,2\n5,1\n", "there is no probe 5"),
        ("label\n2\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_file_that_could_be_misread_is_refused_with_the_cause(tmp_path, text, message):
    with pytest.raises(MalformedInput, match=message):
        read(tmp_path, text)


def test_arrays_of_any_layout_are_read_and_pickles_are_not(tmp_path):
    path = tmp_path / "answers.npy"
    for array, expected in [(np.asfortranarray(SCORES, ">f8"), SCORES), (np.c_[LABELS], LABELS)]:
        np.save(path, array)
        np.testing.assert_array_equal(read_answers(path, 5), expected)
    for array, message in [
        (np.array([1, None]), "not an array of numbers"),
        (np.ones(4), "5 probes"),
    ]:
        np.save(path, array)
        with pytest.raises(MalformedInput, match=message):
            read_answers(path, 5)
