"""What the released version offered and documented, as `record.py` wrote it down."""

import json
from pathlib import Path

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text())
