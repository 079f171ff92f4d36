"""Appending to a store and updating it. An append is an update that overwrites nothing.

    recognition.py   matches each listed file with the sources that the store records, and asks
                     for the values that a name and a version cannot settle
    slots.py         finds each file's place along the concat dimensions that do not grow
    comparison.py    answers that, on the workers
    verdicts.py      reads the answers, and gives an `Update`: the files to draft, and where they
                     differ from the store
    constraints.py   holds the draft of those files to what an update may do
    records.py       says what the manifest records afterwards

Throughout, a listed file is known by its input's id, a source of the store by its number in the
manifest, and a step by its position along the store's axis.
"""
