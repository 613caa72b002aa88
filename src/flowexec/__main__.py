import sys

from flowexec.cli import main

sys.exit(main())
