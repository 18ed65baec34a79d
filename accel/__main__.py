import sys

from accel._cli import main

sys.exit(main())
