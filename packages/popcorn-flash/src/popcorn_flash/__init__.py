"""The `flash` backend, which is FlashAttention 4, and `flash2` and `flash3` for those who have built them."""

from popcorn.plugin import Backend, hookimpl
from popcorn_flash._built import FLASH2, FLASH3
from popcorn_flash._cute import FLASH


@hookimpl
def popcorn_backends() -> list[Backend]:
    return [FLASH, FLASH2, FLASH3]
