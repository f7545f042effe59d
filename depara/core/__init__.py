"""Small things that every layer uses. None of them needs torch or an image."""
