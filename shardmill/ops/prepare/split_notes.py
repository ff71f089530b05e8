"""The lines of prep's summary that say how the documents were split into train and val."""

from shardmill.errors import named
from shardmill.readers import Listing
from shardmill.shards.manifest.manifest import Manifest

# The key under which a job counts the documents whose file or row states their split.
STATED = "with_stated_split"


def split_lines(listing: Listing, manifest: Manifest) -> list[str]:
    """Say where the val split came from or why there is none, and which test files stayed out."""
    lines, fraction = [], manifest.settings["val_fraction"]
    has_val = any(shard.split == "val" for shard in manifest.shards)
    if names := listing.names("val"):
        more = f", and {100 * fraction:g}% of the other documents" if fraction else ""
        lines.append(f"val is {names}{more}")
    elif manifest.counts.get(STATED) and has_val:
        lines.append("val has the rows whose split field says so")
    elif manifest.counts.get(STATED):
        lines.append(
            f"there is no val split, since no row's split is val: give {named('val_fraction')}"
        )
    elif fraction and not has_val:
        lines.append(
            f"there is no val split: {100 * fraction:g}% of so few documents is none. To get one, "
            f"raise {named('val_fraction')}"
        )
    if names := listing.names("test"):
        lines.append(f"left out {names}, as test data")
    return lines
