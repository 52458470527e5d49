import sys

from ucan_dist.cli import main

sys.exit(main())
