"""Options in, exit status out."""

import gc
from typing import NoReturn


def main() -> NoReturn:
    # Loading modules makes no garbage, and looking for some is a tenth of a small audit's time.
    gc.disable()
    from specaudit.cli.app import run

    run()
