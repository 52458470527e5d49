"""Files: reading users' input, and the layout of an output folder."""
