"""Drops what importing torchao logs. diffusers and transformers import it whenever it is there."""

from __future__ import annotations

import contextlib
import logging
import re
from collections.abc import Iterator

_LOGGERS = ("torchao", "torch.utils._pytree", "diffusers.quantizers.torchao.torchao_quantizer")
_NOISE = re.compile(
    r"Failed to load .*torchao|Skipping import of cpp extensions"
    r"|is an Enum subclass and is now natively|Unable to import `torchao` Tensor"
)


@contextlib.contextmanager
def without_import_noise() -> Iterator[None]:
    loggers = list(map(logging.getLogger, _LOGGERS))
    for logger in loggers:
        logger.addFilter(_is_news)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(_is_news)


def _is_news(record: logging.LogRecord) -> bool:
    return not _NOISE.search(record.getMessage())
