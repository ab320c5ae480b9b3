"""Labels in a CSV file, in the ways that people save one."""

import csv
import json
import re
import shlex
import time
import tracemalloc
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cnnlab
from cnnlab.data.sources.table import Table
from cnnlab.formats import model_file
from cnnlab.report.record import read_record
from tests.running import command, tinted, write_tiny

CLEAN = "file,label\n001.png,cat\n002.png,dög\n003.png,cat\n"
LONG = "1, " * 70_000
SAME = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", " | "),
    "spaces": CLEAN.replace(",", "  "),
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "decomposed": CLEAN.replace("ö", "o\u0308"),
    "blank rows": "\n" + CLEAN.replace("\n", ",,\n,,\n\n"),
    "title": "Our pets, by Class 7b\nMarch\n\n" + CLEAN,
    "Excel's sep": "sep=;\n" + CLEAN.replace(",", ";"),
    "title, no header": CLEAN.replace("file,label", "Our pets"),
    "no header": CLEAN.partition("\n")[2],
    "any header": CLEAN.replace("file,label", "Bild,Tier"),
    "pandas' header": CLEAN.replace("file,label", "0,1"),
    "quotes": re.sub(r"([^,\n]+)", r' "\1" ', CLEAN),
    "Windows paths": CLEAN.replace("00", "C:\\Users\\Me\\pets\\photos\\00"),
    "relative paths": CLEAN.replace("00", ".\\photos\\00"),
    "capitals": CLEAN.replace(".png", ".PNG"),
    "ids": CLEAN.replace(".png", ""),
    "ids without zeros": CLEAN.replace(".png", "").replace("00", ""),
    "row numbers": ",id,label\n1,001,cat\n2,002,dög\n3,003,cat\n",
    "label first": "label,file\ncat,001.png\ndög,002.png\ncat,003.png",
    "more columns": "file,size,class\n001.png,4,cat\n002.png,1,dög\n003.png,,cat\n",
    "R": '"file" "label"\n"1" "001.png" "cat"\n"2" "002.png" "dög"\n"3" "003.png" "cat"',
    "a Series": CLEAN.replace("file,label", ",0"),
    "another computer's folder": CLEAN.replace("00", "D:\\Bilder\\00"),
    "typeset spaces": CLEAN.replace("cat", "\u200bcat\xa0"),
    "long cells": CLEAN.replace("label", "label,rle").replace("cat", f'cat,"{LONG}"'),
    "a row twice": CLEAN + "001.png,cat\n",
    "an empty first column": re.sub(r"(?m)^(?=.)", ",", CLEAN),
}


@pytest.fixture(autouse=True)
def _photos():
    Path("photos").mkdir()
    for number in 1, 2, 3:
        Image.new("L", (4, 4), number).save(f"photos/00{number}.png")


def read(content, **keys):
    Path("labels.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    data = cnnlab.load_data("table", path="labels.csv", input=(4, 4, 1), **keys)
    return data.train.x[:, 0, 0, 0].tolist(), data.train.y.tolist(), data.classes


@pytest.mark.parametrize("form", SAME)
def test_every_form_gives_the_same(capsys, form):
    assert read(SAME[form]) == ([1, 2, 3], [0, 1, 0], ["cat", "dög"])
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("content", "keys"),
    [
        ("id,tags\n1,a b\n2,b\n3,a\n", {"tags": " "}),
        ("id;tags\n1;a, b\n2;b\n3;a\n", {"tags": ","}),
        ("id,tags\n1,b;a\n2,b\n3,a;\n", {"tags": ";"}),
        ("001.png,a,b\n002.png,b\n003.png,a\n", {"tags": ","}),
        ("id,tags\n1,\"['a', 'b']\"\n2,['b']\n3,['a']\n", {"tags": ","}),
        ("id,tag\n1,a\n2,b\n1,b\n3,a\n", {"tags": ";"}),
        ("id,tag\n1,a\n2,b\n1,b\n3,a\n", {"targets": "tags"}),
        ("id,tags\n1,\"['a','b']\"\n2,b\n3,['a']\n", {"targets": "tags"}),
        ("id,a,b\n1,1,1\n2,0,1\n3,1,0\n", {"targets": "tags"}),
        ("id,a,b\n1,1,1\n2,0,1\n3,1,0\n", {}),
        ("id,a,b\n1,TRUE,1.0\n2,FALSE,1.0\n3,TRUE,0.0\n", {}),
        ("id,tags\n1,\"('a', 'b')\"\n2,\"('b',)\"\n3,{'a'}\n", {"tags": " "}),
        ("id,a,b\n1,1,Y\n2,-1,WAHR\n3,1,N\n", {}),
        ("id,a,b\n1,x,x\n2,,x\n3,x,\n", {}),
        ("id,b,c,a\n1,1,7,1\n2,1,8,0\n3,0,9,1\n", {"label_column": ["a", "b"]}),
        ("id,b,c,a\n1,1,0,1\n2,1,1,0\n3,0,0,1\n", {"classes": ["a", "b"]}),
    ],
)
def test_tags(content, keys):
    assert read(content, **keys) == ([1, 2, 3], [[1, 1], [0, 1], [1, 0]], ["a", "b"])


PLANET = "id,tags\n1,clear forest\n2,clear forest river\n3,hazy forest\n"


def test_the_task_decides_between_tags_and_classes():
    tags = [[1, 1, 0, 0], [1, 1, 0, 1], [0, 1, 1, 0]], ["clear", "forest", "hazy", "river"]
    assert read(PLANET, targets="tags")[1:] == tags
    assert read(PLANET.replace("tags", "labels").replace(" ", "|"), targets="tags")[1:] == tags
    assert read(PLANET.replace(" ", "\xa0"), tags=" ")[1:] == tags
    assert read(PLANET, targets="labels")[1] == [0, 1, 2]
    with pytest.raises(cnnlab.Error, match="looks like several tags"):
        read(PLANET)
    breeds = "id,breed\n1,border collie\n2,collie\n3,fox terrier\n"
    for targets in None, "tags":
        assert read(breeds, targets=targets)[2] == ["border collie", "collie", "fox terrier"]


@pytest.mark.parametrize(
    ("keys", "task", "classes"),
    [
        ({"loss": "binary_cross_entropy"}, "tags", 4),
        ({"loss": "auto", "task": "tags"}, "tags", 4),
        ({"loss": "auto", "task": "classes"}, "classes", 3),
    ],
)
def test_a_run_reads_cells_as_its_task_or_its_loss_needs(capsys, keys, task, classes):
    Path("labels.csv").write_text(PLANET)
    run = cnnlab.fit(config(classes) | keys, output="run", quiet=True)
    assert (run.model.task, len(run.model.classes)) == (task, classes)
    assert len(scores(capsys, "--split", "train")["classes"]) == classes


CHEXPERT = "Path,Sex,Age,Edema,Mass\n1,Male,60,1.0,\n2,Female,7,-1.0,0.0\n3,Male,9,0.0,1.0\n"


@pytest.mark.parametrize(
    ("keys", "unsure", "blank"),
    [
        ({"unknown": 0}, 0, 0),
        ({"unknown": 1}, 1, 1),
        ({"unknown": "ignore"}, np.nan, np.nan),
        ({"unknown": "ignore", "blank": 0}, np.nan, 0),
    ],
)
def test_blank_and_unsure_tags(keys, unsure, blank):
    for content in CHEXPERT, CHEXPERT.replace("-", "−"), CHEXPERT.replace(",\n", ",NA\n"):
        _, y, classes = read(content, targets="tags", **keys)
        np.testing.assert_array_equal(y, [[1, blank], [unsure, 0], [0, 1]])
        assert classes == ["Edema", "Mass"]


def test_minus_one_is_no_unless_zero_is():
    celeba = "3\n5_o_Clock_Shadow Hat \n001.png -1  1\n002.png  1 -1\n003.png -1 -1\n"
    for keys in {}, {"unknown": "ignore"}:
        assert read(celeba, **keys)[1:] == ([[0, 1], [1, 0], [0, 0]], ["5_o_Clock_Shadow", "Hat"])
    with pytest.raises(cnnlab.Error, match=r"an unsure label in row 3\. .*unknown"):
        read(CHEXPERT, targets="tags", blank=0)


def test_one_unknown_tag_leaves_its_row_out():
    assert read(CHEXPERT, label_column="Edema", unknown="ignore") == ([1, 3], [1, 0], ["0", "1"])


def config(outputs, **data):
    return {
        "data": {"name": "table", "path": "labels.csv", **data},
        "model": {"input": [4, 4, 1], "layers": ["flatten", {"dense": outputs}]},
        "train": {"epochs": 1},
    }


def scores(capsys, *words):
    return json.loads(command(capsys, "evaluate", "run", "--json", *words).out)


def splits_of(tables, path="labels.csv", **keys):
    """The images' numbers in each split. Each file that the tables name is made."""
    for name, content in tables.items():
        folder = Path(name).parent
        folder.mkdir(parents=True, exist_ok=True)
        for file, number in re.findall(r"([\w/]*?(\d+)\.png)", content):
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            Image.new("L", (4, 4), int(number)).save(folder / file)
        Path(name).write_text(content)
    data = cnnlab.load_data("table", path=path, input=(4, 4, 1), **keys)
    splits = data.train, data.validation, data.test
    return [split.x[:, 0, 0, 0].tolist() if split else [] for split in splits]


@pytest.mark.parametrize(
    ("content", "keys", "expected"),
    [
        ("fname,y,is_valid 4.png,a,False 5.png,b,True", {}, [[4], [5], []]),
        ("f,a,b,is_valid,is_test 4.png,0,1,0,0 5.png,1,1,1,0 6.png,1,0,0,1", {}, [[4], [5], [6]]),
        ("f,y,isValid 4.png,a,0 5.png,b,1", {}, [[4], [5], []]),
        ("f,y,is_train 4.png,a,1 5.png,b,0", {}, [[4], [], [5]]),
        ("f,is_bus,is_train 4.png,0,1 5.png,1,0", {}, [[4, 5], [], []]),
        ("f,is_valid 4.png,0 5.png,1", {}, [[4, 5], [], []]),
        ("f,y,held 4.png,a,no 5.png,b,yes", {"split_column": "Held"}, [[4], [5], []]),
        ("f,y,part 4.png,a,Training 5.png,b,PublicTest", {}, [[4], [], [5]]),
        ("f,y d/train/4.png,a d/valid/5.png,b d/test/train/6.png,a", {}, [[4], [5], [6]]),
        ("f,y seg_train/4.png,a seg_test/5.png,b", {}, [[4], [], [5]]),
        ("f,y old/4.png,a test/5.png,b", {}, [[4], [], [5]]),
        ("f,y,is_valid train/4.png,a,0 train/5.png,b,1 test/6.png,a,0", {}, [[4], [5], [6]]),
        ("f,y,split test/4.png,a,train train/5.png,b,val", {}, [[4], [5], []]),
        ("f,y flask/4.png,0 test_tube/5.png,1", {}, [[4, 5], [], []]),
        ("f,y invalid/4.png,invalid valid/5.png,valid", {}, [[4, 5], [], []]),
        ("f,y train/4.png,a test/5.png,b", {"infer": False}, [[4, 5], [], []]),
    ],
)
def test_splits(content, keys, expected):
    assert splits_of({"labels.csv": content.replace(" ", "\n")}, **keys) == expected


@pytest.mark.parametrize("name", ["{}/_classes.csv", "data/{}/metadata.csv", "{}.csv"])
def test_a_table_for_each_split(name):
    contents = {
        "train": "filename, a, b\n4.png, 1, 0\n5.png, 0, 1",
        "valid": "filename, b, a\n6.png, 1, 0",
        "test": "filename, a\n7.png, 1",
    }
    tables = {f"set/{name.format(split)}": content for split, content in contents.items()}
    with pytest.raises(cnnlab.Error, match=r"an empty label in row 2 of .*test"):
        splits_of(tables, "set")
    assert splits_of(tables, "set", blank=0) == [[4, 5], [6], [7]]
    data = cnnlab.load_data("table", path="set", input=(4, 4, 1), blank=0)
    assert (data.validation.y.tolist(), data.test.y.tolist()) == ([[0, 1]], [[1, 0]])
    with pytest.raises(cnnlab.Error, match=r"holds the tables .*train_2\.csv"):
        splits_of({"set/train_2.csv": ""}, "set")


def test_a_column_of_groups_is_no_target_and_is_never_parted():
    rows = [f"{number}.png,{number % 2},p{number // 4}" for number in range(4, 24)]
    table = {"labels.csv": "\n".join(["file,sick,patient", *rows])}
    train, held, _ = splits_of(table, group_column="patient", validation=0.4)
    assert held and not {number // 4 for number in train} & {number // 4 for number in held}
    for content, message in (
        ("f,y,patient,is_valid\n4.png,a,7,0\n5.png,b,7.0,1", "7"),
        ("f,y,patient\n4.png,a,7\n5.png,b,", "no patient in row 3"),
    ):
        with pytest.raises(cnnlab.Error, match=message):
            splits_of({"labels.csv": content}, group_column="patient")
    with pytest.raises(cnnlab.Error, match="another use"):
        splits_of(table, group_column="patient", label_column="patient")


def test_a_group_is_one_however_it_is_spelled():
    for one, other in ("P07", "p7"), ("007", "7"):
        content = f"f,y,patient,is_valid\n4.png,a,{one},0\n5.png,b,{other},1"
        with pytest.raises(cnnlab.Error, match=f"group '{one}' is in train"):
            splits_of({"labels.csv": content}, group_column="patient")
    apart = {"labels.csv": "f,y,patient,is_valid\n4.png,a,p10,0\n5.png,b,p100,1"}
    assert splits_of(apart, group_column="patient") == [[4], [5], []]


@pytest.mark.parametrize(
    ("table", "content", "is_told"),
    [
        ("labels.csv", "f,y test/4.png,a test/5.png,b", True),
        ("labels.csv", "f,y Valid/a/4.png,a Valid/b/5.png,b", True),
        ("test/labels.csv", "f,y 4.png,a 5.png,b", True),
        ("test/set/labels.csv", "f,y 4.png,a 5.png,b", False),
        ("test/labels.csv", "f,y train/4.png,a train/5.png,b", False),
        ("test/labels.csv", "f,y,is_valid 4.png,a,0 5.png,b,1", False),
    ],
)
def test_training_on_a_folder_of_held_out_images_is_told(capsys, table, content, is_told):
    assert splits_of({table: content.replace(" ", "\n")}, table)[0][0] == 4
    assert ("but are trained on" in capsys.readouterr().err) == is_told


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("f,a,b,c 1,0,1,1 2,1,0,l 3,1,1,0", "no yes or no as c in row 3"),
        ("f,a,b,c 1,x,,x 2,,x,xx 3,x,x,", "no yes or no as c in row 3"),
        ("f,a,b,is_valid 1,0,1,False 2,1,0,Ture 3,1,1,True", "as is_valid in row 3"),
    ],
)
def test_a_mistyped_cell_does_not_cost_its_column(content, message):
    with pytest.raises(cnnlab.Error, match=message):
        read(content.replace(" ", "\n"), targets="tags")


def test_columns_that_are_unlike_the_tags_are_left():
    content = "f,sex,age,remark,a,b\n1,F,1,,0,1\n2,F,50,blurred,1,0\n3,M,7,,1,1"
    assert read(content, targets="tags")[2] == ["a", "b"]


@pytest.mark.parametrize("test", ["id 6.png", "name,sex 6.png,F", "id,y 6.png,", "id,y 6.png,NA"])
@pytest.mark.parametrize("keys", [{}, {"targets": "tags"}, {"group_column": "patient"}])
def test_test_rows_without_labels_are_left_out(capsys, test, keys):
    train = "id,label,patient\n4.png,a,1\n5.png,b,2"
    tables = {"set/train.csv": train, "set/test.csv": test.replace(" ", "\n").replace("y", "label")}
    assert splits_of(tables, "set", **keys) == [[4, 5], [], []]
    assert "1 test rows have no labels" in capsys.readouterr().err


def test_unlabelled_test_rows_of_one_table_are_not_scored_as_having_no_tags():
    table = {"labels.csv": "f,tags,part\n4.png,a,train\n5.png,b,train\n6.png,,test"}
    assert splits_of(table, targets="tags") == [[4, 5], [], []]


def test_the_table_of_a_split_means_the_images_of_that_split():
    for split, first in ("train", 10), ("test", 20):
        Path("set", f"{split}_images").mkdir(parents=True)
        Path("set", f"{split}.csv").write_text("id,label\n0,a\n1,b")
        for number in 0, 1:
            Image.new("L", (4, 4), first + number).save(f"set/{split}_images/{number}.png")
    assert splits_of({}, "set") == [[10, 11], [], [20, 21]]


def test_a_long_cell_leaves_the_limit_of_other_readers():
    read(SAME["long cells"])
    assert csv.field_size_limit() < len(LONG)


def test_a_tag_without_a_column_is_unknown_and_an_empty_one_is_absent(capsys):
    Path("labels.csv").write_text("f,a,b,c,d\n1,x,,x,x\n2,,x,x,x")
    cnnlab.fit(config(4) | {"task": "tags"}, output="run", quiet=True)
    Image.new("L", (4, 4), 9).save("9.png")
    Path("other.csv").write_text("f,a,b,c\n3,x,,\n9,,x,")
    rows = scores(capsys, "--set", "data.path=other.csv")["classes"]
    assert [row["accuracy"] is None for row in rows] == [False, False, False, True]


FASTAI = "fname,label,age,is_valid\n1,a,5,False\n2,b,5,False\n3,a,7,True\n"


def test_a_run_says_what_it_took_each_column_for(capsys):
    Path("labels.csv").write_text(FASTAI)
    cnnlab.fit(config(2, validation=0.5), output="run")
    said = capsys.readouterr().err
    assert "table: fname (files); is_valid (splits); label (labels); age (not used)" in said
    assert "2 training, 1 validation" in said and "val/" not in said


def test_a_run_of_format_4_keeps_its_split_and_is_told(capsys, monkeypatch, reports):
    Path("labels.csv").write_text(FASTAI)
    with monkeypatch.context() as then:
        then.setattr(model_file, "FORMAT_VERSION", 4)
        plain = Table.plain
        then.setattr(Table, "plain", lambda s: {k: v for k, v in plain(s).items() if k != "infer"})
        cnnlab.fit(config(2, infer=False), output="run", quiet=True)
    assert "infer" not in Path("run/config.yaml").read_text(encoding="utf-8")
    assert sum(row["samples"] for row in scores(capsys, "--split", "train")["classes"]) == 3
    assert not read_record(Path("run")).notices
    outcome = command(capsys, "train", "--resume", "run", "--epochs", "2")
    assert outcome.status == 0 and "3 training samples" in outcome.err
    assert "row 4: marked as held out, but trained on" in outcome.err


def test_a_run_that_goes_on_from_another_reads_their_table_alike(capsys):
    Path("labels.csv").write_text(FASTAI)
    cnnlab.fit(config(2, infer=False, validation=0.3), output="run", quiet=True)
    cnnlab.fit(config(2), {"model.weights": "run"}, "next")
    assert "3 training samples" in capsys.readouterr().err


def test_ignored_tags_are_trained_resumed_and_scored(capsys, reports):
    Path("labels.csv").write_text(CHEXPERT)
    keys = config(2, unknown="ignore", label_column=["Edema", "Mass"], group_column="Age")
    keys["loss"] = "auto"
    assert cnnlab.fit(keys, output="run", quiet=True).model.task == "tags"
    assert command(capsys, "train", "--resume", "run", "--epochs", "2").status == 0
    assert [row["samples"] for row in scores(capsys, "--split", "train")["classes"]] == [1, 1]
    for number in 7, 8:
        Image.new("L", (4, 4), number).save(f"{number}.png")
    Path("more.csv").write_text("Path,Mass,Edema\n7,1,-1\n8,1,0\n")  # without the groups
    more = scores(capsys, "--set", "data.path=more.csv")
    assert [row["samples"] for row in more["classes"]] == [0, 2]


def test_numbers():
    assert read("Bild,0,1,2\n1,1,0,1\n2,0,1,1\n")[1:] == ([[1, 0, 1], [0, 1, 1]], ["0", "1", "2"])
    assert read("id,label,blurred\n1,0,1\n2,1,1\n")[1:] == ([0, 1], ["0", "1"])
    assert read("1,a,train\n2,b,train\n3,a,test\n")[0] == [1, 2]
    with pytest.raises(cnnlab.Error, match="no number as n in rows 2, 3"):
        read("id,n\n1,10%\n2,20%\n", targets="values")
    assert read("id,n\n1,10\n2,9.0\n3,10\n")[1:] == ([1, 0, 1], ["9", "10"])
    assert read("id,n\n1,10\n2,9\n3,10\n", targets="values")[1:] == ([[10], [9], [10]], None)
    assert read("id;kg\n1;1,5\n2;2\n3;-1,250\n")[1:] == ([[1.5], [2], [-1.25]], None)
    for cell in "1,233.5", "1.233,5", "1\xa0233,5", "1'233.5":
        assert read(f"id;kg\n1;{cell}\n2;2\n")[1] == [[1233.5], [2]]
    assert read("id,x,y\n1,1,2\n2,3,4\n", label_column=["y", "x"])[1] == [[2, 1], [4, 3]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("002", "007"), "Row 3: there is no image '007.png'"),
        (CLEAN.replace("001", "007"), "Row 2: there is no image"),
        ("7,cat\n2,dog\n3,cat\n", "Row 1: there is no image '7'"),
        (CLEAN.replace("002", "dogs/002"), "Row 3: there is no image"),
        (CLEAN.replace("dög", ""), "no label in row 3"),
        (CLEAN + "\n001.png,dög\n", "001.png is in rows 2, 6"),
        (CLEAN.replace("dög", "dog,big"), "a cell too many in row 3"),
        (CLEAN.replace("dög", '"dog'), "Check its quotes"),
        (CLEAN.encode("cp1252"), "row 3 is not Unicode"),
        ("id,a,b\n1,1,1\n2,,0\n", "empty label in row 3"),
        ("id,kg\n1,1.5\n2,heavy\n3,2\n", "no number as kg in row 3"),
        ('id,kg\n1,"1,250"\n2,3\n', "thousands"),
        ("id,colour,size\n1,red,big\n2,blue,small\n", "any of the columns colour, size"),
        ("id,label\n1,cat\n2,dog\n3,cat dog\n", "looks like several tags"),
        ("id,label,split\n1,a,train\n2,b,later\n", "not train, val or test in row 3"),
        ("id,breed\nabc,dingo\n2,pug\n3,boxer\n", "Row 2: there is no image"),
        ("0bec18,dingo\n2,pug\n3,boxer\n", "Row 1: there is no image"),
        ("id,label\n1,0\n2,NA\n3,#REF!\n", "no label in rows 3, 4"),
        ("id,label\n1,\"['a', 'b']\"\n2,['b']\n", "looks like several tags"),
        ("id;kg\n1;1.200\n2;7,5\n", "thousands"),
        ("file,label\n", "name no image"),
        ("", "name no image"),
    ],
)
def test_a_fault_is_named(content, message):
    with pytest.raises(cnnlab.Error, match=message):
        read(content)


def test_a_name_that_two_files_have_needs_their_folder():
    Path("others").mkdir()
    Image.new("L", (4, 4), 9).save("others/001.png")
    with pytest.raises(cnnlab.Error, match=r"'001\.png' in row 2 could be"):
        read(CLEAN)
    assert read(CLEAN, images="photos")[0] == [1, 2, 3]
    assert read(CLEAN.replace("002", "007"), images="photos", skip_unreadable=True)[0] == [1, 3]


def tagged(label):
    """Tinted photos, of which the last ten are for testing. Returns the words of a run on them."""
    rows = ["file,label,split"]
    for index, (image, colour) in enumerate(zip(*tinted(70), strict=True)):
        Image.fromarray(image).save(f"photos/p{index}.png")
        rows.append(f"p{index},{label(colour)},{'test' if index >= 60 else 'train'}")
    Path("labels.csv").write_text("\n".join(rows))
    layers = [{"conv": 4}, "relu", "flatten", {"dense": 9}, "softmax"]
    cnnlab.Model(layers, (6, 6, 3)).save("base.safetensors")
    sets = [
        "data={name: table, path: labels.csv}",
        "model={weights: base.safetensors, new_head: true}",
    ]
    words = ["train", "--config", write_tiny(Path()), "--epochs", "15", "--output", "run"]
    return words + [word for one in sets for word in ("--set", one)]


def test_tags_from_a_new_head_to_predictions(capsys, reports):
    words = tagged(lambda colour: ["red", "green", "red green"][colour])
    advice = re.search(r"If it is, run with (.+?)\. If", command(capsys, *words).err)[1]
    words += shlex.split(advice)
    assert "use binary_cross_entropy" in command(capsys, *words, "--set", "loss=cross_entropy").err
    outcome = command(
        capsys, *words, "--set", "loss={name: binary_cross_entropy, class_weights: balanced}"
    )
    assert outcome.status == 0 and "warning" not in outcome.err
    found = json.loads(
        command(capsys, "predict", "run", "photos/p1.png", "photos/p2.png", "--json").out
    )
    assert [sorted(one["tags"]) for one in found] == [["green"], ["green", "red"]]
    assert command(capsys, "predict", "run", "photos/p2.png", "--csv").out.count("\n") == 3

    for name in "p0", "p3", "p1":  # not quite copies, which would not be scored
        Image.fromarray(np.asarray(Image.open(f"photos/{name}.png")) ^ 1).save(f"new_{name}.png")
    Path("more.csv").write_text("file,label\nnew_p0,red\nnew_p3,red\nnew_p1,red\n")
    more = json.loads(
        command(capsys, "evaluate", "run", "--set", "data.path=more.csv", "--json").out
    )
    assert [(row["precision"], row["recall"]) for row in more["classes"]] == [(0, None), (1, 2 / 3)]
    assert "exactly its tags" in Path("run/report.html").read_text(encoding="utf-8")
    assert command(capsys, "train", "--resume", "run", "--epochs", "16").status == 0


def test_whole_numbers_are_values_under_a_loss_for_values(capsys, reports):
    outcome = command(capsys, *tagged(lambda colour: 2 * colour), "--set", "loss=mse")
    assert outcome.status == 0 and "warning" not in outcome.err
    found = cnnlab.predict_files(cnnlab.load("run"), ["photos/p60.png", "photos/p62.png"])
    np.testing.assert_allclose([one["values"] for one in found], [[0], [4]], atol=1)
    assert command(capsys, "predict", "run", "photos/p0.png", "--csv").out.startswith("file,value")


def test_values_keep_their_columns_names(capsys):
    words = tagged(lambda colour: f"{colour},{colour / 2}")
    Path("labels.csv").write_text(Path("labels.csv").read_text().replace("label", "girth,kg"))
    words += ["--set", "loss=mse", "--set", "data.label_column=[kg, girth]", "--epochs", "1"]
    assert command(capsys, *words).status == 0
    cnnlab.load("run").save("shared.safetensors")
    found = command(capsys, "predict", "shared.safetensors", "photos/p0.png", "--csv").out
    assert found.startswith("file,kg,girth\n")


@pytest.mark.parametrize("piece", ["0", "1", "a/", "1.", "'", "A", "image", "[", "1 "])
def test_a_long_cell_takes_linear_time(piece):
    Image.new("RGB", (4, 4)).save("0.png")
    cell = piece * (100_000 // len(piece)) + "x"
    Path("t.csv").write_text(f"file,label\n0.png,a\n0.png,{cell}\n{cell},b\n")
    start = time.process_time()
    for targets in None, "values", "tags":
        with suppress(cnnlab.Error):
            cnnlab.load_data("table", path="t.csv", input=(4, 4, 3), targets=targets)
    assert time.process_time() - start < 10  # one quadratic pass takes a minute


@pytest.mark.parametrize("cell", [",ab", ',"a\n"'])
def test_a_wide_row_is_refused_before_its_cells_are_made(cell):
    Image.new("RGB", (4, 4)).save("0.png")
    Path("t.csv").write_text("file,label\n" + "0.png,a\n" * 300 + "0.png" + cell * 2_000_000)
    tracemalloc.start()
    try:
        with pytest.raises(cnnlab.Error, match="more than 20,000 columns"):
            cnnlab.load_data("table", path="t.csv", input=(4, 4, 3))
        assert tracemalloc.get_traced_memory()[1] < 60e6  # they would take 120 MB
    finally:
        tracemalloc.stop()


def test_a_wide_header_over_many_rows_is_refused():
    Image.new("RGB", (4, 4)).save("0.png")
    Path("t.csv").write_text("file" + ",a" * 19_999 + "\n" + "0.png,a\n" * 20_000)
    with pytest.raises(cnnlab.Error, match="rows times its columns"):
        cnnlab.load_data("table", path="t.csv", input=(4, 4, 3))
