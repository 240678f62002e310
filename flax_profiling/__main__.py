"""`python -m flax_profiling`, which is the `flax-profiling` command."""

import os
import sys

if __name__ == "__main__":
    if not sys.flags.safe_path:
        # As for the command: a random.py in the current folder is not ours to import.
        sys.path[0] = os.path.dirname(sys.executable)
    from flax_profiling._cli.main import main

    sys.exit(main())
