"""A demonstration: fill the gaps in ten misaligned series, with and without alignment, and save a picture."""

import argparse
import time
from pathlib import Path

import amtgp


def main() -> None:
    """Run it."""
    parser = argparse.ArgumentParser(prog="python -m amtgp", description=__doc__)
    parser.add_argument("picture", nargs="?", type=Path, default=Path("amtgp.png"), help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=2, help="of the generated data")
    options = parser.parse_args()
    try:
        import matplotlib.pyplot as plt

        from amtgp import plots
    except ModuleNotFoundError:
        parser.exit(1, "The picture needs Matplotlib: install the package with its 'plot' extra.\n")

    frame = amtgp.datasets.two_shapes(options.seed)
    seen, hidden = frame[~frame.hidden], frame[frame.hidden]
    print(f"{'':10}{'SMSE':>8}{'NLPD':>8}{'coverage':>10}{'seconds':>9}")
    for name in ("unaligned", "aligned"):
        start = time.perf_counter()
        result = amtgp.fit("x", "y", task="task", data=seen, warp="flow" if name == "aligned" else "none")
        seconds = time.perf_counter() - start
        predicted = result.predict(hidden.x, hidden.task)
        error, density = ((predicted.mean - hidden.y) ** 2).mean() / hidden.y.var(), predicted.log_prob(hidden.y).mean()
        print(
            f"{name:10}{error:8.3f}{-density:8.2f}{hidden.y.between(*predicted.interval()).mean():10.2f}{seconds:9.1f}"
        )
    print(f"\n{result}")

    figure, axes = plt.subplots(2, 2, figsize=(11, 7), layout="constrained")
    plots.alignment(result, axes[0])
    plots.warps(result, axes[1, 0]).get_legend().remove()  # type: ignore[union-attr]
    gap = hidden[hidden.task == 0]
    plots.prediction(result, 0, axes[1, 1]).plot(gap.x, gap.y, "C3.", markersize=4)
    axes[1, 1].set_title("Series 0, and its hidden points in red")
    figure.savefig(options.picture, dpi=100)
    print(f"\nSaved {options.picture}")


if __name__ == "__main__":
    main()
