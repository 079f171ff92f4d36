"""A route is the way in which one array group's values travel from the sources to its chunks.

It knows its tasks, the memory that they take, and how to run them. `route.py` has the ordinary one,
in one pass or two. `spliced.py`, `columns.py`, `permuted.py`, `derived.py` and `by_reference.py`
each change a part of that, and `choosing.py` picks a route for a group.
"""
