"""Runs the programs that the conformance tests left, in one process, for compute-sanitizer.

Each buffer is an allocation of its own, since the sanitizer sees no overrun inside an arena.
"""

import argparse
from pathlib import Path

from capi import CHECK_ON, DEVICES, open_session


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="pytest's --basetemp, or a folder in it")
    parser.add_argument("--device", choices=DEVICES, default="cuda")
    arguments = parser.parse_args(words)
    # pytest also links to the latest folder of each test.
    programs = sorted({path.resolve() for path in arguments.folder.rglob("case.mopt")})
    if not programs:
        parser.error(f"there is no case.mopt under {arguments.folder}")
    for program in programs:
        print(program.parent.name, flush=True)
        with open_session(program, program.with_name("rows"), arguments.device, CHECK_ON) as run:
            run.predict(program.with_name("replayed"))
            run.train_step(1e-3)
    print(f"ran {len(programs)} programs")


if __name__ == "__main__":
    main()
