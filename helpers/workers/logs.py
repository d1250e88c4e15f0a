"""Giving a rank the `logging` set-up of the caller, so that `log.info` in a rank is seen."""

import functools
import logging
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

HandlerMaker = Callable[[], logging.Handler]  # Unlike a handler, it can be pickled.


@dataclass(frozen=True)
class LoggerSettings:
    name: str
    level: int
    propagate: bool
    handlers: tuple[HandlerMaker, ...]


def read_settings() -> list[LoggerSettings]:
    """In the caller: describe each logger that somebody has configured."""
    settings = []
    for logger in (logging.root, *list(logging.root.manager.loggerDict.values())):
        if not isinstance(logger, logging.Logger) or not (logger.level or logger.handlers):
            continue
        package = logger.name.partition(".")[0]
        if package == "torch":  # TORCH_LOGS configures these.
            continue
        if package != "__main__" and package in sys.modules:
            # Importing that module in the rank adds its handlers again.
            settings.append(LoggerSettings(logger.name, logger.level, True, ()))
        else:
            handlers = tuple(filter(None, map(_maker_of, logger.handlers)))
            settings.append(LoggerSettings(logger.name, logger.level, logger.propagate, handlers))
    return settings


def _maker_of(handler: logging.Handler) -> HandlerMaker | None:
    """Return a function that makes a copy of the handler, or None if a rank cannot have one."""
    # Only the two plain kinds are copied: any other may hold a connection or a widget.
    if type(handler) is logging.FileHandler:
        target = handler.baseFilename
    elif type(handler) is logging.StreamHandler and handler.stream in (sys.stdout, sys.stderr):
        target = "stdout" if handler.stream is sys.stdout else "stderr"
    else:
        return None
    plain = type(handler.formatter) is logging.Formatter
    formatter = handler.formatter if plain else None
    return functools.partial(_make_handler, target, handler.level, formatter)


def apply_settings(settings: list[LoggerSettings]) -> None:
    """In a rank: configure the same loggers."""
    for entry in settings:
        logger = logging.getLogger(entry.name)
        logger.setLevel(entry.level)
        for make_handler in entry.handlers:
            logger.addHandler(make_handler())
            logger.propagate = entry.propagate
    if logging.root.handlers:
        _let_basic_config_replace(list(logging.root.handlers))


def _make_handler(target: str, level: int, formatter: logging.Formatter | None) -> logging.Handler:
    """Make a handler that writes to "stdout", to "stderr", or to the file at an absolute path."""
    handler: logging.Handler
    if target in ("stdout", "stderr"):
        handler = logging.StreamHandler(getattr(sys, target))
    else:
        handler = logging.FileHandler(target, encoding="utf-8", delay=True)
    handler.setLevel(level)
    handler.setFormatter(formatter)
    return handler


def _let_basic_config_replace(inherited: list[logging.Handler]) -> None:
    """Make a rank's own `logging.basicConfig` replace the handlers that it inherited."""
    # `basicConfig` does nothing once the root has a handler. A rank's own call must still work.
    stock = logging.basicConfig

    @functools.wraps(stock)
    def basic_config(**options: Any) -> None:
        for handler in inherited:
            logging.root.removeHandler(handler)
        stock(**options)

    logging.basicConfig = basic_config
