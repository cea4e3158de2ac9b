"""The garbage collector's pace, in a process that is mcpwire's own."""

import gc

# Higher is hardly faster, and lets the garbage of failed calls, with their arguments, pile up.
_YOUNG_OBJECTS = 10_000


def calm_collector() -> None:
    """By default it runs in the middle of every batch of calls or notices, and finds nothing.

    What it then sees alive it promotes, until each fan-out pays for a scan of all subscribers.
    """
    young, *older = gc.get_threshold()
    if 0 < young < _YOUNG_OBJECTS:
        gc.set_threshold(_YOUNG_OBJECTS, *older)
