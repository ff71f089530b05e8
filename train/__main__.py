"""python -m train"""

from collections.abc import Sequence

from shardmill.console import run_command, say
from train.flags import parse_command


def main(arguments: Sequence[str] | None = None) -> int:
    given, folder, dry_run = parse_command(arguments)

    from train.device import pick_device
    from train.loop import train
    from train.parallel import join_ranks
    from train.plan import describe, make_plan

    with join_ranks(pick_device(given.device or "auto", given.precision or "auto")) as ranks:
        plan = make_plan(given, folder, ranks)
        if ranks.leads:
            (print if dry_run else say)(describe(plan))
        return 0 if dry_run else train(plan)


if __name__ == "__main__":
    run_command(main)
