"""Checksums of weights."""

import zlib

from ..system.mapping import blocks

# A prime, so that no two words which a disk or a tensor's layout might swap share a column.
COLUMNS, ROWS = 509, 512
_ROW_BYTES = 8 * COLUMNS


def column_checksum(content: memoryview) -> int:
    """The CRC-32 of each block's column sums, which NumPy adds as fast as memory gives them."""
    checksum = 0
    for block in blocks(content, ROWS * _ROW_BYTES):
        whole = len(block) - len(block) % _ROW_BYTES
        sums = block[:whole].view("<u8").reshape(-1, COLUMNS).sum(axis=0)
        checksum = zlib.crc32(block[whole:].data, zlib.crc32(sums.data, checksum))
    return checksum


def crc32(content: memoryview) -> int:
    checksum = 0
    for block in blocks(content):
        checksum = zlib.crc32(block.data, checksum)
    return checksum
