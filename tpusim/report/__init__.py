"""Views of results and chips, for people to read. Nothing here computes a cycle."""

TRACE_SUFFIXES, PAGE_SUFFIXES, PICTURE_SUFFIXES = (".json",), (".html", ".htm"), (".png", ".svg")
