from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
import pytest

from amtgp import plots
from amtgp.__main__ import main
from fpdgp.inputs import DURATIONS, ZONED, Layout

LABELS = ["_hidden", "$5 or $\\6", "<b>", "a", "b", "c", "d", "e"]


@pytest.fixture(autouse=True)
def _headless():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def test_plots_draw_the_results_numbers(result, frame):
    before, after = plots.alignment(result)
    own = frame[frame.task == 2]
    assert set(np.round(before.lines[2].get_xdata(), 9)) == set(own.x.round(9))
    np.testing.assert_allclose(np.unique(after.lines[2].get_xdata()), result.warp(own.x, 2).mean)
    x, lead = plots.warps(result).lines[2].get_data()
    np.testing.assert_allclose(x + lead, result.warp(x, 2).mean)
    given = plt.subplots()[1]
    assert plots.prediction(result, 2, given) is given
    np.testing.assert_allclose(given.lines[0].get_ydata(), result.predict(given.lines[0].get_xdata(), 2).mean)
    np.testing.assert_allclose(plots.latent(result).collections[0].get_offsets(), result.latent().mean[:, :2])
    np.testing.assert_array_equal(plots.convergence(result).lines[0].get_ydata(), result.history)


@pytest.mark.parametrize(
    "layout", [Layout((ZONED,), ("Asia/Tokyo",), flat=True), Layout((DURATIONS,), (None,), flat=True)]
)
def test_labels_show_as_typed_with_any_kind_of_time(result, layout):
    named = replace(result, schema=replace(result.schema, tasks=LABELS, layout=layout, x_scale=3600.0))
    axes = [plots.alignment(named)[0], plots.warps(named), plots.latent(named), plots.prediction(named, LABELS[1])]
    for ax in axes:
        ax.figure.canvas.draw()  # Raises if a label is taken for mathematics.
    for texts in (axes[0].get_legend().get_texts(), axes[1].get_legend().get_texts(), axes[2].texts):
        assert [text.get_text() for text in texts] == LABELS
    assert axes[3].get_title() == LABELS[1]
    assert named.series().index.tolist() == LABELS


def test_the_demonstration_shows_that_alignment_helps(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["amtgp", str(tmp_path / "picture.png")])
    main()
    unaligned, aligned = (float(line.split()[1]) for line in capsys.readouterr().out.splitlines()[1:3])
    assert aligned < unaligned
    assert plt.imread(tmp_path / "picture.png").std() > 0
