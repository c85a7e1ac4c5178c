"""Python's cycle collector, in the processes that are lorafit's own.

torch and transformers make some hundred thousand objects that live as long as the process. Searching them again and
again for garbage takes a second of its start, and another of its end.
"""

import atexit
import gc


def skip_collection_at_exit() -> None:
    atexit.register(gc.freeze)


def collect_rarely() -> None:
    """Not for a rank, whose garbage may hold a GPU's memory."""
    gc.set_threshold(100_000)
    skip_collection_at_exit()
