"""`python -m flydsl`."""

import sys

from flydsl.cli import main

sys.exit(main())
