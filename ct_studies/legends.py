"""Legends that hide nothing."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.transforms import offset_copy

BELOW = 0.55  # inches from a panel to its legend, which leaves room for the axis and its label


def uncover(figure: Figure) -> None:
    """If a legend covers a curve, move all of them below their panels, into room that is added."""
    legends = {axes: own for axes in figure.axes if (own := axes.get_legend()) is not None}
    if not legends:
        return
    for legend in legends.values():
        legend.set_in_layout(False)  # or a long one would squeeze its panel to nothing
    figure.draw_without_rendering()
    if not any(covers_a_curve(axes, legend) for axes, legend in legends.items()):
        return
    added: dict[float, float] = {}  # inches, for each row of panels
    for axes, legend in legends.items():
        legend.set_in_layout(True)
        legend.set_loc("upper center")
        legend.set_bbox_to_anchor((0.5, 0), offset_copy(axes.transAxes, figure, y=-BELOW))
        row = round(axes.get_position().y0, 2)
        added[row] = max(added.get(row, 0), legend.get_window_extent().height / figure.dpi + 0.15)
    figure.set_figheight(figure.get_figheight() + sum(added.values()))


def covers_a_curve(axes: Axes, legend: Legend) -> bool:
    """Once the figure is laid out. A legend that is larger than its panel counts too."""
    box = legend.get_window_extent()
    paths = (line.get_transform().transform_path(line.get_path()) for line in axes.lines)
    is_crossed = any(len(path) and path.intersects_bbox(box, filled=False) for path in paths)
    return is_crossed or box.width > axes.bbox.width or box.height > axes.bbox.height
