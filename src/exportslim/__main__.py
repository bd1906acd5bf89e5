import sys

from exportslim.cli import main

sys.exit(main())
