"""Edge lists."""

import gzip

import numpy as np
import pytest
from helpers.support import refusal, tilewright

import tilewright as tw

WEIGHTED = [[0, 1.5, 0], [0, 0, 0], [-2, 0, 4]]


def read(tmp_path, text, name="edges.csv", **options):
    (tmp_path / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    return tw.sparse.read(tmp_path / name, **options).toarray().tolist()


@pytest.mark.parametrize(
    "text",
    [
        "0 1 1.5\n2 0 -2\n2 2 4",
        "% sym weighted\n\n 0\t1\t1.5 # first\n2\t0\t-2\n2\t2\t1\n2\t2\t3\n",
        '\ufeffRoads 2024,,\r\n,,\r\n"Source","Target","Weight"\r\n'
        '"0","1","1.5"\r\n,,\r\n2, 0, -2e0,\r\n2.0,2.0,4\r\n',
        "label,weight,to,from\nx,1.5,1,0\ny z,-2,0,2\n,4,2,2\n",
        '#,source_id,target_id,colour,weight\n1,0,1,#ff0000,1.5\n2,2,0,"a, b",-2\n3,2,2,,4\n',
        "sep=;\nvon;nach;Länge\n0;1;1,5\n2;0;-2\n2;2;4\n",
    ],
)
def test_as_people_save_them(tmp_path, text):
    assert read(tmp_path, text) == WEIGHTED


def test_as_snap_saves_them(tmp_path):
    text = "# Directed graph: g.txt\n# Nodes: 2 Edges: 2\n# FromNodeId\tToNodeId\n0\t2\n2\t0\n"
    assert read(tmp_path, text, "G.TXT.gz") == [[0, 0, 1], [0, 0, 0], [1, 0, 0]]


@pytest.mark.parametrize("third", ["Timestamp,1700000000", "Type,Directed"])
def test_a_third_column_that_is_plainly_no_weight(tmp_path, third):
    name, cell = third.split(",")
    assert read(tmp_path, f"Source,Target,{name}\n0,1,{cell}\n") == [[0, 1], [0, 0]]


def test_with_no_node_0_the_base_must_be_given(tmp_path):
    text = "1 2 1.5\n3 1 -2\n3 3 4\n"
    with pytest.raises(tw.FileError, match="from 0 or from 1"):
        read(tmp_path, text)
    assert read(tmp_path, text, base=1) == WEIGHTED
    assert read(tmp_path, text, base=0) == np.pad(WEIGHTED, (1, 0)).tolist()
    assert "spmv --base" in refusal("spmv", str(tmp_path / "edges.csv"), "--budget", "0")
    assert (
        "3 x 3"
        in tilewright(
            "spmv", tmp_path / "edges.csv", "--budget", "0", "--base", "1", "--device", "cpu"
        ).stdout
    )
    with pytest.raises(tw.FileError, match="has a node 0"):
        read(tmp_path, "0 1\n", base=1)


def test_matrix_market_keeps_any_ending(tmp_path):
    assert read(tmp_path, "%%MatrixMarket matrix coordinate real general\n1 2 1\n1 2 7\n", "a.txt") == [
        [0, 7]
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 1\n" * 70_000 + "1 x\n", "line 70,001 is '1 x'"),
        ("0 1\n1 2 3\n", "line 2 is"),
        ("0,1,2\n1,,3\n", "line 2 is"),
        ("0 1.5\n", "line 1 is"),
        ("0 -1\n", "line 1 is"),
        ("0\t1\t0,5\n", "line 1 is"),
        ("0 1 1 1700000000\n", "4 columns"),
        ("a,b\nb,c\n", "between numbered nodes"),
        (",a,b\n0,0,1\n", "only number the lines"),
        ("source,target,weight\n0,1,\n1,0,2\n", "line 2 is"),
        ("n/a 1\n0 1\n", "line 1 is"),
        ("0,1\n#REF!,1\n", "line 2 is"),
        ("0;1.000\n", "may be thousands"),
        ("note,source,target\nx,0,1\n1,2,3,4\n", "line 3 is"),
        ('"from" "to"\n"1" 0 1\n', "names 2 columns, and line 2 has 3"),
        ('source,target,weight,note\n0,1,"1,234",\n', "line 2 is"),
        ('0,"1,002"\n', "line 1 is"),
        ("% note\n%%MatrixMarket matrix coordinate real general\n1 2 1\n1 2 0\n", "must be the first"),
        ("0 2000000000\n", "limits=False"),
    ],
    ids=lambda each: each[:20],
)
def test_refusals(tmp_path, text, message):
    with pytest.raises(tw.FileError, match=message):
        read(tmp_path, text)
