"""Statistics of a whole archive, over calendar periods, a cycle or a whole axis.

request.py      what the user asks for
grouping.py     which group each step falls in, and the labels and bounds of the groups
unsupplied.py   the steps that only some variables or members have
stamps.py       the check for steps that are stamped when they end
statistics.py   the arithmetic: partial results, and how they merge
tiling.py       which task reads which steps
fields.py       one variable that is reduced, and its lazy result
attributes.py   what CF says of the results
results.py      the datasets that come out
planning.py     the plan
tasks.py        the job that runs it
static.py       the job for a store without times
"""
