import sys

from mmveca.cli import main

sys.exit(main())
