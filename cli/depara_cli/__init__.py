"""The depara command. Modules here import the library only when a command runs."""
