"""plait.launch puts this directory on PYTHONPATH, so that every Python runs this at start-up."""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
_root = os.path.dirname(os.path.dirname(_here))
sys.path[:] = [each for each in sys.path if os.path.abspath(each) != _here]

# A program may start a tool that runs on an older Python than Plait does.
if sys.version_info >= (3, 10):  # noqa: UP036
    sys.path.insert(0, _root)
    import _plait_startup

    sys.path.remove(_root)
    _plait_startup.start()

# Run the sitecustomize that this one hides. If there is none, Python ignores the ImportError.
_this = sys.modules.pop(__name__)
__import__(__name__)
