"""Checking collectives.

In a rank, `operators` sees each one, `announcing` tells the caller of it, and `waits` says whether
the rank is blocked. In the caller, `checker` finds mismatches (by `matching`) and deadlocks.
`reports` words them, with the fix that `advice` chooses.
"""

from helpers.workers.collectives.recording import Collective, record_collectives

__all__ = ["Collective", "record_collectives"]
