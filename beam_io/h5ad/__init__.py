"""This package turns h5ad files and AnnData objects into one AnnData store, called an atlas.

`read` opens and describes each input, `combine` holds the rules for stacking them, and `cells`
holds the metrics and filters. A sample is the cells that one input gives to the atlas.
"""
