"""The process behind the `zkcred` command."""

import gc

from zkcred_cli.signals import stopping_cleanly


def run() -> None:
    with stopping_cleanly():
        try:
            from zkcred_cli.main import main  # here, since a signal may come during the imports

            main(prog_name="zkcred")
        finally:
            gc.freeze()  # collecting Numba's objects at exit would take a third of a short command


if __name__ == "__main__":
    run()
