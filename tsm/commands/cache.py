"""Show or empty the cache of decoded frames and features that training keeps."""

from jsonargparse import ArgumentParser, Namespace


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--clear", action="store_true", help="Empty it.")
    parser.add_argument("--data.cache", metavar="DIR", help="If it is not in the usual place.")


def run(arguments: Namespace) -> int:
    from rich.filesize import decimal

    from tsm.cache_folder import cache_folder, clear_cache, copies_in

    folder = cache_folder(arguments.get("data.cache"))
    if arguments.get("clear"):
        print(f"Freed {decimal(clear_cache(folder))} in {folder}")
    else:
        copies = copies_in(folder)
        videos = {copy.name.partition(".")[0] for copy in copies}
        print(f"{folder} holds {decimal(sum(copies.values()))}, of {len(videos)} video(s)")
    return 0
