"""Giving a rank the `logging` set-up of the caller, so that `log.info` in a rank is seen."""

import functools
import logging
import sys
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class HandlerSettings:
    target: str  # "stdout", "stderr" or the absolute path of a file.
    level: int
    formatter: logging.Formatter | None


@dataclass(frozen=True)
class LoggerSettings:
    name: str
    level: int
    propagate: bool
    handlers: tuple[HandlerSettings, ...]


def read_settings() -> list[LoggerSettings]:
    """In the caller: describe each logger that somebody has configured."""
    settings = []
    for logger in (logging.root, *list(logging.root.manager.loggerDict.values())):
        if not isinstance(logger, logging.Logger) or not (logger.level or logger.handlers):
            continue
        if logger.name.partition(".")[0] == "torch":  # TORCH_LOGS configures these.
            continue
        if _belongs_to_a_module(logger):  # Importing it in the rank adds its handlers again.
            settings.append(LoggerSettings(logger.name, logger.level, True, ()))
        else:
            handlers = tuple(filter(None, map(_describe, logger.handlers)))
            settings.append(LoggerSettings(logger.name, logger.level, logger.propagate, handlers))
    return settings


def _belongs_to_a_module(logger: logging.Logger) -> bool:
    package = logger.name.partition(".")[0]
    return package != "__main__" and package in sys.modules


def _describe(handler: logging.Handler) -> HandlerSettings | None:
    """Return a handler's settings, or None if a rank cannot have a copy of it."""
    # Only the two plain kinds are copied: any other may hold a connection or a widget.
    if type(handler) is logging.FileHandler:
        target = handler.baseFilename
    elif type(handler) is logging.StreamHandler and handler.stream in (sys.stdout, sys.stderr):
        target = "stdout" if handler.stream is sys.stdout else "stderr"
    else:
        return None
    plain = type(handler.formatter) is logging.Formatter
    return HandlerSettings(target, handler.level, handler.formatter if plain else None)


def apply_settings(settings: list[LoggerSettings]) -> None:
    """In a rank: configure the same loggers."""
    for entry in settings:
        logger = logging.getLogger(entry.name)
        logger.setLevel(entry.level)
        for handler in entry.handlers:
            logger.addHandler(_make_handler(handler))
            logger.propagate = entry.propagate
    if logging.root.handlers:
        _let_basic_config_replace(list(logging.root.handlers))


def _make_handler(settings: HandlerSettings) -> logging.Handler:
    handler: logging.Handler
    if settings.target in ("stdout", "stderr"):
        handler = logging.StreamHandler(getattr(sys, settings.target))
    else:
        handler = logging.FileHandler(settings.target, encoding="utf-8", delay=True)
    handler.setLevel(settings.level)
    handler.setFormatter(settings.formatter)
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
