"""The `lowbeam` command."""

import os
import signal
import sys

from . import _native, _nvrtc


def main() -> int:
    if sys.argv[1:2] == ["cluster"]:
        from . import _cluster_command

        return _cluster_command.main(sys.argv[2:])
    if sys.argv[1:2] == ["distill"]:
        from ._distill import command

        return command.main(sys.argv[2:])
    # Python's handler only sets a flag, which the command would never see.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.environ.update(_native.environment())
    _nvrtc.preload()
    return _native.main(["lowbeam", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
