import sys

from mskmri.cli import main

sys.exit(main())
