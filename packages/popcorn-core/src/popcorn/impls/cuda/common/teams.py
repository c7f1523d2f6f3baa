"""How many threads and blocks share a row. The device's side of this is `team.cuh`."""

import functools
from typing import NamedTuple

import torch

from popcorn.impls._layout import block_for, multiprocessors
from popcorn.impls.cuda.common.kernel import PACK

WARP, MOST_THREADS = 32, 512
LINE = 8  # packs in a cache line, and so the fewest lanes that read a row well


class Capacity(NamedTuple):
    cluster: int  # blocks
    shared: int  # bytes for each block


@functools.cache
def capacity(device: int) -> Capacity:
    found = torch.cuda.get_device_properties(device)
    # Every GPU with clusters allows 8 blocks in one. Data-centre GPUs allow 16.
    cluster = 1 if found.major < 9 else 16 if found.major in (9, 10) else 8
    return Capacity(cluster, found.shared_memory_per_block_optin)


class Teams(NamedTuple):
    lanes: int  # a team's threads in each block
    per_block: int
    cluster: int

    @property
    def threads(self) -> int:
        return self.lanes * self.per_block

    def shared(self, slots: int) -> int:
        """The bytes that a block needs for so many packs in each thread, two inboxes and two rounds of messages."""
        return PACK * (slots * self.threads + 1 + 2 * self.cluster * self.threads // WARP)

    def most_slots(self, shared: int) -> int:
        return (shared - self.shared(0)) // (PACK * self.threads)


def form_teams(size: int, threads: int, most_cluster: int) -> Teams:
    """Teams of `size` threads or a few more, in blocks of at most `threads`; smaller if no cluster has so many."""
    cluster = min(-(-size // threads), most_cluster)
    lanes = block_for(size) if size < WARP else min(-(-size // (cluster * WARP)) * WARP, threads)
    return Teams(lanes, threads // lanes if cluster == 1 else 1, cluster)


def hold_rows(
    device: int, rows: int, row_packs: int, inputs: int, packs: int, threads: int, slots: int
) -> tuple[Teams, int]:
    """For `HeldRow`: the teams, and how many packs of each input a thread holds at once.

    A thread is to take about `packs` packs of each input, and has at most `slots` slots.
    """
    room = capacity(device)
    spread = max(2, rows * row_packs // (threads * multiprocessors(device)))  # few rows take more threads
    packs = min(packs, spread, -(-row_packs // LINE))
    teams = form_teams(-(-row_packs // packs), threads, room.cluster)
    packs = -(-row_packs // (teams.lanes * teams.cluster))
    return teams, min(packs, min(slots, teams.most_slots(room.shared)) // inputs)
