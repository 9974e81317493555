"""The card of an adapted model: what changed, whose data it now holds, and the card before it."""

import re
from pathlib import Path

from feddose.analyses.adapt.fit import CAUTION, FOLDS, REPEATS, Adaptation
from feddose.core.files import write_atomically
from feddose.learning.trained import SavedModel
from feddose.report.card import CARD
from feddose.report.page import render

_EARLIER = "earlier"


def write_adapted_card(
    folder: Path, done: Adaptation, given: SavedModel, source: Path, *, exact: bool
) -> None:
    """The cards of the models that it came from are kept, numbered from the oldest.

    Their warnings are not, since those of an earlier release may name people.
    """
    cards = [*sorted((source / _EARLIER).glob("*.md")), *source.glob(CARD)]
    names = [f"{_EARLIER}/{number:03d}.md" for number, _ in enumerate(cards, 1)]
    for name, card in zip(names, cards, strict=True):
        write_atomically(folder / name, re.sub(rb"(?m)^Warning: .*\n\n?", b"", card.read_bytes()))
    context = {"caution": CAUTION, "folds": FOLDS, "repeats": REPEATS, "earlier": names}
    text = render(
        Path(__file__).with_name("adapted_card.md.j2"),
        done=done,
        given=given,
        exact=exact,
        **context,
    )
    write_atomically(folder / CARD, text)
