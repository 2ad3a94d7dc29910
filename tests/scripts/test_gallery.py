import numpy as np
import pytest
from matplotlib.image import imread

import gallery


@pytest.mark.slow
def test_the_colours_are_the_optimal_action():
    # Primbs's optimal action is -3 s2, which the Euler step moves by a few percent.
    (mesh,) = gallery.draw("ConverseHJB-v0").axes[0].collections
    edges = mesh.get_coordinates()[:, 0, 1]
    s2 = (edges[1:] + edges[:-1]) / 2
    assert np.asarray(mesh.get_array()[:, 100]) == pytest.approx(-3 * np.asarray(s2), abs=0.5)


def test_each_picture_is_named_after_its_env(tmp_path):
    gallery.Gallery(tmp_path / "new", ("ConstantDrift-v0",)).run()
    assert imread(tmp_path / "new" / "ConstantDrift-v0.png").shape[:2] == (384, 1228)
