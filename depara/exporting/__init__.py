"""The ``export`` command and its file formats."""
