"""Sliders around a function that draws.

A widget lives in the kernel, so a saved notebook cannot bring it back. An Explore cell therefore
has two outputs: the widget, and a still figure that is saved like any other. A style rule inside
the widget hides the still figure, so the page shows exactly one of them, with any settings.
"""

import html
import inspect
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import ipywidgets
from IPython.display import display

from helpers.views.canvas import Picture

_WIDGET = "application/vnd.jupyter.widget-view+json"
NO_SLIDERS = (
    "This is a saved figure. To get the sliders, run this notebook's cells from the top "
    "down to this one (in JupyterLab: Run, Run All Cells)."
)
DEAD_SLIDERS = (
    "The kernel has restarted, so these sliders do nothing. "
    "Run this notebook's cells again, from the top down to this one."
)
# A widget is told when its kernel restarts, but not when it is shut down. So this is always shown.
IF_STUCK = "If the figure does not change, run the cells again, from the top down to this one."

# In place of a widget whose kernel has gone, JupyterLab writes "Error displaying widget" as the
# bare text of a panel. This rule hides such a panel, only in a cell that holds our still figure.
_HIDE_MISSING_WIDGET = """<style>
.jp-OutputArea:has(.batchlab-still) .jp-OutputArea-output.lm-Panel:not(:has(*)) { display: none; }
</style>"""

# The first rule keeps the still figure of a copy of the lesson that is open in another tab.
# The others use the class that a widget gets when its kernel restarts, since no Python can react.
_WIDGET_STYLE = """<style>
.jp-OutputArea:not(:has(.batchlab-explore)) .batchlab-still { display: block; }
.batchlab-dead { display: none; }
.jupyter-widgets-disconnected .batchlab-dead { display: block; }
.batchlab-explore.jupyter-widgets-disconnected .batchlab-hint,
.batchlab-explore.jupyter-widgets-disconnected::before,
.batchlab-explore .jupyter-widgets-disconnected::before { display: none; }
.batchlab-explore.jupyter-widgets-disconnected .batchlab-control
  { opacity: 0.4; pointer-events: none; }
</style>"""


@dataclass(frozen=True)
class Control:
    """One argument of `draw`. The widgets here and the controls on the site are made from this."""

    name: str
    options: list[object]
    start: int  # An index into `options`.

    @property
    def label(self) -> str:
        return self.name.replace("_", " ")

    @property
    def is_slider(self) -> bool:
        return all(isinstance(o, int | float) and not isinstance(o, bool) for o in self.options)


def controls_of(
    draw: Callable[..., Picture], choices: dict[str, Sequence[object]]
) -> list[Control]:
    parameters = inspect.signature(draw).parameters
    if unknown := set(choices) - set(parameters):
        raise TypeError(f"{draw.__name__} has no parameter named {', '.join(sorted(unknown))}")
    controls = []
    for name, values in choices.items():
        if not (options := list(values)):
            raise ValueError(f"{name} needs at least one value to choose from")
        default = parameters[name].default
        controls.append(Control(name, options, options.index(default) if default in options else 0))
    return controls


class Explorer:
    """The controls, and the picture that follows them."""

    def __init__(self, draw: Callable[..., Picture], choices: dict[str, Sequence[object]]) -> None:
        self._draw = draw
        self.controls = {control.name: _widget(control) for control in controls_of(draw, choices)}
        self._still, self._metadata = self._current()._repr_mimebundle_()
        # A style rule applies to the whole page, so each still figure has a class of its own. It
        # is not random, so that running a lesson again stores the same output.
        self._still_class = f"batchlab-still-{zlib.crc32(self._still['text/plain'].encode()):x}"
        notice = ipywidgets.HTML(
            f"<style>.{self._still_class} {{ display: none; }}</style>{_WIDGET_STYLE}"
            f'<b class="batchlab-dead">{DEAD_SLIDERS}</b>'
            f'<small class="batchlab-hint">{IF_STUCK}</small>'
        )
        self.image = ipywidgets.HTML(self._still["text/html"])  # An Image widget has no alt text.
        self.problem = ipywidgets.HTML()
        self._box = ipywidgets.VBox([notice, *self.controls.values(), self.problem, self.image])
        self._box.add_class("batchlab-explore")
        for control in self.controls.values():
            control.observe(self._redraw, "value")

    def _current(self) -> Picture:
        return self._draw(**{name: control.value for name, control in self.controls.items()})

    def _redraw(self, _: object) -> None:
        try:
            self.image.value, self.problem.value = self._current().img_tag(), ""
        except Exception as error:  # A callback's traceback would reach only the browser's log.
            self.problem.value = f"<b>{type(error).__name__}:</b> {html.escape(str(error))}"
        self.image.layout.visibility = "hidden" if self.problem.value else "visible"

    def show(self) -> None:
        """Display the widget, and then its first picture for any reader that has no kernel."""
        # A plain `display` would add the widget's text, which has all of the image in it.
        view = {"version_major": 2, "version_minor": 0, "model_id": self._box.model_id}
        display({_WIDGET: view}, raw=True)
        page = (
            f'<div class="batchlab-still {self._still_class}">{self._still["text/html"]}'
            f"<p><i>{NO_SLIDERS}</i></p></div>{_HIDE_MISSING_WIDGET}"
        )
        display(self._still | {"text/html": page}, metadata=self._metadata, raw=True)


def explore(draw: Callable[..., Picture], /, **choices: Sequence[object]) -> None:
    """Show `draw(...)` with one control for each keyword, which lists that argument's values.

    Numbers get a slider, and anything else a menu. A control starts at the argument's default.
    """
    Explorer(draw, choices).show()


def _widget(control: Control) -> ipywidgets.Widget:
    widget = (ipywidgets.SelectionSlider if control.is_slider else ipywidgets.Dropdown)(
        options=[(str(option), option) for option in control.options],
        value=control.options[control.start],
        description=control.label,
        style={"description_width": "130px"},
        layout={"width": "480px", "max_width": "100%"},
    )
    return widget.add_class("batchlab-control")
