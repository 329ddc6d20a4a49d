"""The program that is captured. It calls each case that it is given, once."""

import sys
import traceback

from cases import CASES

if __name__ == "__main__":
    for name in sys.argv[1:]:
        try:
            CASES[name].call()()
        except Exception:
            print(f"{name}: {traceback.format_exc()}", file=sys.stderr)
