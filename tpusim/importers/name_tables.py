"""Compact tables of the parameters or attributes that operations may have."""

NameTable = dict[str, str]  # from operations to names, both separated by spaces


def names_for(operation: str, *tables: NameTable) -> set[str]:
    """The names in every row that lists `operation`."""
    rows = (names for table in tables for key, names in table.items() if operation in key.split())
    return {name for names in rows for name in names.split()}
