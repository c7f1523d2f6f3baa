"""The grid's workers import this module, which registers the candidate that is being promoted."""

import json
import os
from pathlib import Path

from popcorn._loop.promotion import VARIABLE, enlist

if _named := os.environ.get(VARIABLE):
    _op, _path = json.loads(_named)
    enlist(_op, Path(_path))
