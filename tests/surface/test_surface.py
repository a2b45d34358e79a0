"""Nothing becomes public, or stops being so, without a change to surface.txt."""

from surface.listing import LISTING, listing


def test_the_public_surface_is_the_listed_one():
    assert listing() == LISTING.read_text(), "if the change is meant, run `make surface`"
