"""ONNX Runtime's severities, on top of Python's logging."""

from __future__ import annotations

from typing import NamedTuple

VERBOSE, INFO, WARNING = 0, 1, 2

_defaults = {"severity": WARNING, "verbosity": 0}


def set_default_logger_severity(severity: int) -> None:
    """For later sessions that set none: 0 verbose, 1 info, 2 warning, 3 error, 4 fatal."""
    _defaults["severity"] = severity


def set_default_logger_verbosity(verbosity: int) -> None:
    _defaults["verbosity"] = verbosity


class Log(NamedTuple):
    """Writes to the logger `onnxkiln`, or `onnxkiln.LOGID`."""

    logid: str
    severity: int
    verbosity: int

    @classmethod
    def default(cls) -> Log:
        return cls("", **_defaults)

    def refined(self, logid: str, severity: int, verbosity: int) -> Log:
        """This log, with whichever of the settings are not at their default."""
        severity = self.severity if severity < 0 else severity
        return Log(logid or self.logid, severity, verbosity or self.verbosity)

    def write(self, severity: int, message: str, verbosity: int = 0) -> None:
        if severity < self.severity or verbosity > self.verbosity:
            return
        import logging

        logger = logging.getLogger(f"onnxkiln.{self.logid}" if self.logid else "onnxkiln")
        record = logger.makeRecord(logger.name, 10 * (severity + 1), "", 0, message, (), None)
        # The user chose a severity, so the loggers' own levels must not filter it a second time.
        (logger if logger.hasHandlers() else logging.StreamHandler()).handle(record)
