"""`python -m tmcy` is the `tmcy` command."""

import sys

from tmcy.cli.main import main

sys.exit(main())
