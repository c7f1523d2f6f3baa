import sys

from popcorn._cli import main

raise SystemExit(main(["bench", *sys.argv[1:]]))
