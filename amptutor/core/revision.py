"""A counter of the edits that might outdate a compiled graph.

Checking all that a trace depended on takes a walk over the model. A graph makes that walk only
when this counter has moved since its last call.
"""

import itertools

_counter = itertools.count(1)
current = 0


def bump() -> None:
    global current
    current = next(_counter)
