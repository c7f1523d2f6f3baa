from popcorn.impls._records import RECORDS
from popcorn.plugin import Backend, Rule

POPCORN = Backend("popcorn", library="triton>=3.6", devices=("cuda",), records=RECORDS)


def add(op: str, *limits: Rule) -> None:
    POPCORN.add(op, f"popcorn.impls.{op}_tl:{op}", *limits)
