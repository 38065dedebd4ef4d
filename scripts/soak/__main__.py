"""Runs the parts of the soak: `python -m scripts.soak`, or with `--only tenants`, one of them."""

import argparse
import resource

from scripts.soak import levels, tenants


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["levels", "tenants"])
    parser.add_argument("--cycles", type=int, default=300, help="levels: loads and unloads")
    parser.add_argument("--minutes", type=float, default=10, help="levels: of mixed load")
    parser.add_argument("--burst", type=int, default=800, help="levels: connections at once")
    parser.add_argument("--budget-mb", type=int, default=400, help="tenants: the models total three times this")
    parser.add_argument("--seconds", type=float, default=5, help="tenants: for each fault")
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    problems = []
    if options.only != "tenants":
        problems += levels.soak(options.cycles, options.minutes, options.burst)
    if options.only != "levels":
        problems += tenants.soak(options.budget_mb, options.seconds)
    raise SystemExit("\n".join(problems) or 0)


if __name__ == "__main__":
    main()
