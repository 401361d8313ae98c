"""A lone Tensor moves as an entry of a dict does."""

import rfx


def test_a_feature_dim_among_the_leading_axes_is_kept(array):
    f, t = rfx.Dim(2, name="f"), rfx.Dim(2, name="t")
    x = rfx.convert_to_tensor(array([[1, 0], [0, 1]]), dims=[f, t], feature_dim=f)
    picked, picks = rfx.masked_select(x, mask=x > 0, dims=[t])
    back = rfx.masked_scatter(picked, mask=x > 0, dims=[t], in_dim=picks)
    alone, entry = rfx.gather(x, indices=x, axis=t), rfx.gather({"x": x}, indices=x, axis=t)["x"]
    assert [y.feature_dim for y in (picked, back, alone, entry)] == [f] * 4
