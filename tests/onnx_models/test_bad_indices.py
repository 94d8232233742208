"""An index that comes from data cannot be refused before the run, and must not pass for a good one."""

import numpy as np

from tests.onnx_models.graphs import Built, Graph


def test_an_index_outside_its_axis_gives_nan(tmp_path):
    g = Graph()
    table, x = g.normal(4, 3), g.input("x", 4, 3)
    places = g.Neg(g.input("negated", 4, dtype="int64"))
    pairs = g.Concat(np.ones((4, 1), np.int64), g.Unsqueeze(places, [1]), axis=1)
    g.output(rows=g.Gather(table, places), elements=g.GatherND(x, pairs))
    with Built(g, tmp_path) as built:
        outputs = built.model.run({"x": table, "negated": -np.array([-1, 3, -5, 2**33])})
    np.testing.assert_array_equal(outputs["rows"], [table[3], table[3], *np.full((2, 3), np.nan)])
    np.testing.assert_array_equal(outputs["elements"], [table[1, 2], np.nan, np.nan, np.nan])
