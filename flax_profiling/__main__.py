"""`python -m flax_profiling`, which is the `flax-profiling` command."""

import sys

from flax_profiling._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
