"""Where the tests find the repository and their own stored files."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
SUPPORT = Path(__file__).parent
FORMAT1 = SUPPORT / "format1"
"""A release that version 0.1 wrote (`out`), and what it answered then (`answers.json`). Never change these files."""
FORMAT2 = SUPPORT / "format2"
"""The same from version 0.2. Its source has another width than its target, and a shift for each cluster."""
FORMAT3 = SUPPORT / "format3"
"""The same with 520 dimensions, so that its maps are of low rank."""
