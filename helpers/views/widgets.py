"""Sliders around a function that draws."""

import html
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets
from IPython.display import display

from helpers.views.canvas import SHOWN_DPI, WIDTH, Picture


class Explorer:
    """The controls, and the picture that follows them."""

    def __init__(self, draw: Callable[..., Picture], choices: dict[str, Sequence[Any]]) -> None:
        parameters = inspect.signature(draw).parameters
        if unknown := set(choices) - set(parameters):
            raise TypeError(f"{draw.__name__} has no parameter named {', '.join(sorted(unknown))}")
        self._draw = draw
        self.controls = {
            name: _control(name, list(options), parameters[name].default)
            for name, options in choices.items()
        }
        first = self._current()
        self._bundle, self._metadata = first._repr_mimebundle_()
        size = {"width": f"{round(WIDTH * SHOWN_DPI)}px", "max_width": "100%"}
        self.image = ipywidgets.Image(value=self._bundle["image/png"], layout=size)
        self.problem = ipywidgets.HTML()
        self._box = ipywidgets.VBox([*self.controls.values(), self.problem, self.image])
        for control in self.controls.values():
            control.observe(self._redraw, "value")

    def _current(self) -> Picture:
        return self._draw(**{name: control.value for name, control in self.controls.items()})

    def _redraw(self, _: Any) -> None:
        try:
            self.image.value, self.problem.value = self._current().png(), ""
        except Exception as error:  # A callback's traceback would reach only the browser's log.
            self.problem.value = f"<b>{type(error).__name__}:</b> {html.escape(str(error))}"
        self.image.layout.visibility = "hidden" if self.problem.value else "visible"

    def show(self) -> None:
        """Display the widget, with its first picture for any reader that has no kernel."""
        bundle = self._box._repr_mimebundle_() | self._bundle
        display(bundle, metadata=self._metadata, raw=True)


def explore(draw: Callable[..., Picture], /, **choices: Sequence[Any]) -> None:
    """Show `draw(...)` with one control for each keyword, which lists that argument's values.

    Numbers get a slider, and anything else a menu. A control starts at the argument's default.
    """
    Explorer(draw, choices).show()


def _control(name: str, options: list[Any], default: Any) -> Any:
    if not options:
        raise ValueError(f"{name} needs at least one value to choose from")
    numeric = all(isinstance(o, int | float) and not isinstance(o, bool) for o in options)
    return (ipywidgets.SelectionSlider if numeric else ipywidgets.Dropdown)(
        options=[(str(option), option) for option in options],
        value=default if default in options else options[0],
        description=name.replace("_", " "),
        style={"description_width": "130px"},
        layout={"width": "480px", "max_width": "100%"},
    )
