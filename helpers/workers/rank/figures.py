"""The matplotlib backend of a notebook's ranks: `plt.show()` sends the figures to the cell."""

from matplotlib.backend_bases import FigureManagerBase
from matplotlib.backends.backend_agg import FigureCanvasAgg

from helpers.workers.rank import output


class FigureManager(FigureManagerBase):
    @classmethod
    def pyplot_show(cls, **_: object) -> None:
        import matplotlib.pyplot as plt  # It imports this module, so it cannot be imported above.

        for number in plt.get_fignums():
            output.display(plt.figure(number))
        plt.close("all")

    def show(self) -> None:
        output.display(self.canvas.figure)


class FigureCanvas(FigureCanvasAgg):
    manager_class = FigureManager  # type: ignore[assignment]
