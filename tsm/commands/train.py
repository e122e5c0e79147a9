"""Train a model on labelled videos."""

from jsonargparse import ArgumentParser, Namespace

from tsm.commands import DATA_HELP, OUT_HELP
from tsm.config import add_settings, given_settings, recipes


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("DATA", help=DATA_HELP)
    parser.add_argument("--out", metavar="DIR", help=OUT_HELP)
    parser.add_argument(
        "--config",
        metavar="NAME_OR_FILE",
        help=f"A YAML file or a built-in recipe ({', '.join(recipes())}). Flags win over it.",
    )
    parser.add_argument(
        "--resume",
        action="store_true",
        help="Continue the run in --out with its settings, or start it.",
    )
    add_settings(parser)


def run(arguments: Namespace) -> int:
    flags = arguments.as_dict()
    folder, out, recipe = flags.pop("DATA"), flags.pop("out", None), flags.pop("config", None)
    resume = flags.pop("resume", False)
    config = given_settings(recipe, flags)

    from tsm.distributed import rank
    from tsm.training import train

    run_folder = train(folder, out, config=config, resume=resume)
    if rank() == 0:
        print(run_folder)
    return 0
