"""Entry point for `python -m lusi_engine`, which is equivalent to the `lusi` command."""

from lusi_engine.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
