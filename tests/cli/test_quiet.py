import logging

from accel.cli.quiet import without_import_noise


def test_only_the_noise_is_dropped_and_only_meanwhile(caplog):
    logger, noise = logging.getLogger("torchao"), "Failed to load torchao/_C.so"
    with without_import_noise():
        logger.warning(noise)
        logger.warning("news")
    logger.warning(noise)
    assert caplog.messages == ["news", noise]
