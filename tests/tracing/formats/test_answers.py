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
        "label,p1,p2,p3,latency_ms\n0,0.7,0.2,0.1,31\n,,,,99\n2,0.25,,0.75,30\n1,0,1,0,8\n0,0.5,0.25,0.25,9\n",
        '"p2" "p0" "p1"\n"1" .1 .7 .2\n"2" NA NA NA\n"3" .75 .25 NA\n"4" 0 0 1\n"5" .25 .5 .25\n',
        "probe,2,0,1\n0,0.1,0.7,0.2\n2,0.75,0.25,\n3,0,0,1\n4,0.25,0.5,0.25\n",
        "# Run 3, final\n0.7,0.2,0.1\n,,\n0.25,,0.75\n0,1,0\n0.5,0.25,0.25\n# done\n",
        "sep=;\n0,7;0,2;0,1\n;;\n0,25;;0,75\n0;1;0\n0,5;0,25;0,25\n",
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
        ",probe,label\n0,4,1\n1,3,1\n2,2,0\n3,0,2\n",
        "Nr;Label;\n1;2;\n3;0;\n4;1;\n5;1;\n;;\n",
        "timestamp,label\n100,2\n200,\n300,0\n400,1\n500,1\n",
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
        ("probe,0,1\n", "could start at 0 or at 1"),
        ("probe,label\n0,2\n1.5,1\n", "line 3: there is no probe 1.5"),
        ("probe,label\n0,2\ninf,1\n", "line 3: there is no probe inf"),
        ("0,timeout\n1,1\n2,1\n3,0\n4,1\n", "line 1: 'timeout' is not a number"),
        ("Nr,label\n3,2\n1,1\n0,0\n2,1\n4,1\n", "line 1: column 1 ..Nr"),
        ("label,score\n" + "cat,0.9\n" * 5, "line 1: column 1 ..label"),
        ("cat,dog\n0,0.5\n1,0.5\n2,0.5\n3,0.5\n4,0.5\n", "line 1: column 1 ..cat"),
        ("0,7\n0,2\n0,15\n0,9\n0,5\n", "line 1: column 1 "),
        ("cat,dog\n" + "0,7,0,3\n" * 5, "line 2 has more cells .* decimal commas"),
        ("0,1\n1,1\n2,1\n3,0\n4,1\n,\n", "line 1: column 1 "),
        ("label\n2\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_file_that_could_be_misread_is_refused_with_the_cause(tmp_path, text, message):
    with pytest.raises(MalformedInput, match=message):
        read(tmp_path, text)


def scores_under(headings):
    return headings + "\n0.7,0.2,0.1" * 5


@pytest.mark.parametrize(
    "headings",
    ["cat,dog,timer", "status_led,n,i", "id,en,fr", "no,yes,maybe", "speed_30,speed_50,stop"],
)
def test_every_named_class_keeps_its_column(tmp_path, headings):
    assert read(tmp_path, scores_under(headings)).tolist() == [[0.7, 0.2, 0.1]] * 5


@pytest.mark.parametrize(
    "headings",
    ["p2,p0,p1", "class_3_score,class_1_score,class_2_score", "A,B,C\np2,p0,p1\n# a, b, c"],
)
def test_numbered_headings_put_the_classes_in_order(tmp_path, headings):
    assert read(tmp_path, scores_under(headings)).tolist() == [[0.2, 0.1, 0.7]] * 5


@pytest.mark.parametrize(
    ("headings", "message"),
    [
        ("speed_50,speed_30,speed_70", "line 1: column 1 ..speed_50.* p0, p1"),
        ("Title\ncat,dog,time", "line 2: column 3 ..time"),
        ("cat,class,dog", "line 1: column 2 ..class"),
        ("p1,p0,other", "line 1: column 3 ..other"),
        ("cat,dog,bird,fish", "line 1: column 4 ..fish"),
        ("p2,p0,p1\nlogit,logit,logit", "line 2: 'logit' is not a number"),
        pytest.param("p" + "9" * 5000 + ",p0,p1", "line 1: column 1", id="5,000 digits"),
        pytest.param("p" * 200_000 + ",p0,p1", "line 2 has more cells", id="200,000 letters"),
    ],
)
def test_headings_with_two_readings_are_refused(tmp_path, headings, message):
    with pytest.raises(MalformedInput, match=message):
        read(tmp_path, scores_under(headings))


def test_a_gap_in_the_first_answer_is_no_heading(tmp_path):
    answers = read(tmp_path, "file,label\na.png,\nb.png,1\n", count=2)
    np.testing.assert_array_equal(answers, [GAP, 1])


def test_a_line_may_be_longer_than_the_longest_cell(tmp_path):
    scores = np.random.default_rng(0).normal(size=(2, 6000))
    np.savetxt(tmp_path / "wide.csv", scores, delimiter=",")
    np.testing.assert_array_equal(read_answers(tmp_path / "wide.csv", 2), scores)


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
