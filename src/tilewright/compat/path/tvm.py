"""What `import tvm` finds under `run-tvm`. It is a file so that the processes a script spawns find it too."""

import sys

from tilewright.compat import tvm
from tilewright.compat.importing import Aliases

sys.meta_path.insert(0, Aliases())
sys.modules[__name__] = tvm
