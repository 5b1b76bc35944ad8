"""Facts about a program. Nothing here changes one, or decides anything."""
