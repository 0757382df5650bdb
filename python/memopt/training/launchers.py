"""Finds this process's rank, from the same variables as the runtime's Placement."""

import os

# The innermost launcher comes first, since an outer one's variables stay set.
_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


def find_rank(gpus: int) -> int | None:
    """None unless a launcher started this among others. A run on one GPU is always alone."""
    for names in _VARIABLES:
        rank, ranks = (os.environ.get(name, "") for name in names)
        if gpus > 1 and rank.isdecimal() and ranks.isdecimal() and int(ranks) > 1:
            return int(rank)
    return None
