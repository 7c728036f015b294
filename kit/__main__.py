import sys

from kit.app.cli import main

sys.exit(main())
