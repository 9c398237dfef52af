"""The other half of the account: images that no row names."""

from collections.abc import Iterator
from contextlib import suppress

from wardround.errors import InputError
from wardround_client.dataset.class_folders import is_image
from wardround_client.dataset.listing import Listing
from wardround_client.dataset.loader import Loader
from wardround_client.dataset.records import Problem

MAX_NAMED_PER_DIRECTORY = 10


def unlisted_images(listing: Listing, loader: Loader) -> Iterator[Problem]:
    """Many images in one directory, a series say, make one problem."""
    folder, listed = listing.folder, set(_listed(listing, loader))
    remedy = "Give it a row or a class folder, if it is meant to be used."
    for directory, files in folder.walk(skip=listed):
        images = [file for file in files if file not in listed and is_image(folder, file)]
        if len(images) > MAX_NAMED_PER_DIRECTORY:
            cause = f"{len(images)} image files here belong to no case, such as {images[0]}."
            yield Problem("unlisted", None, directory or ".", cause, remedy)
        else:
            yield from (Problem("unlisted", None, file, "It belongs to no case.", remedy) for file in images)


def _listed(listing: Listing, loader: Loader) -> Iterator[str]:
    """The files and directories that rows name, whether or not they became cases."""
    for row in listing.typed_rows():
        for path in filter(None, [row.path] if isinstance(row, Problem) else row.paths):
            with suppress(InputError):
                yield listing.folder.find(path)
        if not isinstance(row, Problem):
            with suppress(InputError):
                yield from loader.examination(row)
