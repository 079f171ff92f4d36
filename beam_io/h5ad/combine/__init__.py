"""This package holds the rules that stack AnnData objects. It opens no source itself."""
