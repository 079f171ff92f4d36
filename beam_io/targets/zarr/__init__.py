"""A plain Zarr store as a target.

Zarr has no transactions, so this package builds one on the rule that readers cannot open a store
until its root metadata exists. `target` decides what a job does, `takeover` writes the job's
`claim`, tasks write chunks through `transaction`, and `commit` writes the root last. A store that
replaces another is built aside and put in place by `swap`. A `small_store` in a vacant place needs
none of that, since one worker builds it aside and one rename publishes it.

A try is one execution of a step. A runner may start a second try while the first is only stalled,
so every step must be safe to repeat, and `fence` keeps a stalled try's requests from doing harm.
"""
