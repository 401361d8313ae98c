from xml.etree import ElementTree

import numpy as np

import rfx


def grid(x):
    """The text of each cell, and None for padding."""
    rows = [row.findall("td") for row in ElementTree.fromstring(x._repr_html_()).iter("tr")]
    return [[None if cell.get("title") == "padding" else cell.text for cell in row] for row in rows if row]


def test_valid_positions_show_their_values_and_padding_shows_none(backend):
    x = rfx.from_padded([[1.5, 2.0], [777.0, 777.0], [3.0, 777.0]], [2, 0, 1])
    x = rfx.TensorDict(x=x.copy_transpose(x.dims[::-1])).to(backend)["x"]
    assert grid(x) == [["1.5", "2"], [None, None], ["3", None]]
    assert "777" not in x._repr_html_() and "time=[2,0,1]" in x._repr_html_()


def test_a_row_that_is_padding_ignores_its_wild_length():
    batch = rfx.Dim(2, name="batch")
    hyps = rfx.Dim(rfx.convert_to_tensor([2, 1], dims=[batch]), name="hyps")
    time = rfx.Dim(rfx.convert_to_tensor([[2, 1], [1, 99]], dims=[batch, hyps]), name="time")
    x = rfx.convert_to_tensor(np.arange(8).reshape(2, 2, 2), dims=[batch, hyps, time])
    assert grid(x) == [["0", "1"], ["2", None], ["4", None], [None, None]]


def test_features_share_a_cell():
    assert grid(rfx.from_list([[[1, 2], [3, 4]], [[5, 6]]])) == [["[1, …]", "[3, …]"], ["[5, …]", None]]


def test_scalars_vectors_and_empty_tensors_show():
    assert grid(rfx.convert_to_tensor(True)) == [["True"]]
    assert grid(rfx.convert_to_tensor([1, 2], dims=[rfx.Dim(2)])) == [["1", "2"]]
    assert grid(rfx.from_list([])) == grid(rfx.from_list([[], []])) == []
    assert grid(rfx.from_padded(np.zeros((1, 1, 0)), [1])) == [["[]"]]


def test_the_size_is_bounded():
    x = rfx.from_padded(np.full((500, 500), "word" * 5), np.arange(500), time_name="t" * 10**5)
    assert len(x._repr_html_()) < 50_000
    assert len(grid(x)) == 12 and len(grid(x)[0]) == 25


def test_names_and_values_are_escaped():
    x = rfx.from_padded(np.array([["<b>&", "x"]]), [1], time_name="<script>")
    x = rfx.convert_to_tensor(x, name="<img>")
    assert grid(x) == [["<b>&", None]]
    assert not any(tag in x._repr_html_() for tag in ("<b>", "<script>", "<img>"))


def test_a_tensor_without_values_shows_its_header():
    x = rfx.TensorDict(x=rfx.from_list([[1.0]])).to("torch", "meta")["x"]
    assert "meta" in x._repr_html_() and grid(x) == []
