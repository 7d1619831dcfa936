"""The functions behind a library's C interface. They are only ever compiled ahead of time."""
