"""What MkDocs needs to build the manual's site. It is not a part of the package."""
