"""The options of every command, each declared once for Python and for the command line."""
