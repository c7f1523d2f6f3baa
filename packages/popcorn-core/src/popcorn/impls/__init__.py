"""The implementations that ship in the core. They arrive through the same entry point as any plugin's."""

from popcorn.impls._inductor import INDUCTOR
from popcorn.impls.aten import ATEN
from popcorn.impls.chunked import CHUNKED
from popcorn.impls.cuda import POPCORN_CUDA
from popcorn.impls.flex import FLEX
from popcorn.impls.stock import STOCK
from popcorn.impls.triton import POPCORN
from popcorn.plugin import Backend, hookimpl

FIRST_PARTY = (POPCORN.name, POPCORN_CUDA.name)


@hookimpl
def popcorn_backends() -> list[Backend]:
    return [POPCORN, POPCORN_CUDA, ATEN, CHUNKED, INDUCTOR, FLEX, STOCK]
