#!/usr/bin/env python3
"""`streampack shard`, from a checkout that is not installed."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from streampack.cli import main

if __name__ == "__main__":
    sys.exit(main(["shard", *sys.argv[1:]]))
