"""Opens files as lazy datasets (`opening`), and describes those for the writer (`describing`)."""
