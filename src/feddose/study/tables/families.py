"""Relatives in a participants table: the columns that look like a family's id, and warnings."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import median

from feddose.core.wording import Caution, counted, quote, shareable, some
from feddose.study.cells import code, column_key, is_missing
from feddose.study.records import Participant
from feddose.study.tables.sheets import Sheet

_FAMILY = "family|fam|familie|twinpair|twinset|pair|sibpair|sibship|household|pedigree|kindred"
#: Without an id's suffix, these head a count or a yes and no.
_RELATIVE = "twins?|siblings?|sib|mother|father|parent|kin|kinship|ped|hh"
_ID = "id|ids|identifier|no|nr|num|number|code|key|label|group|index"
_HEADING = re.compile(rf"fid|(?:{_FAMILY})|\w*(?:{_FAMILY})(?:{_ID})|(?:{_RELATIVE})(?:{_ID})")
#: More people than this under one id are likelier a code than a family.
_LARGEST_FAMILY = 20
_USUAL_FAMILY = 5


def family_columns(sheet: Sheet, id_place: int) -> list[str]:
    """Return the headings that are named like a family's id, and whose values some people share."""
    headings = []
    for place, heading in enumerate(sheet.header):
        if place != id_place and _HEADING.fullmatch(column_key(heading)[:100]):
            members = defaultdict(set)
            for row in sheet.rows:
                if not is_missing(row.cells[place]):
                    members[code(row.cells[place])].add(code(row.cells[id_place]))
            sizes = sorted(map(len, members.values()))
            if len(sizes) > 2 and sizes[-1] > 1 and sizes[len(sizes) // 2] <= _LARGEST_FAMILY:
                headings.append(heading)
    return headings


def likeliest_family(sheet: Sheet, id_place: int) -> tuple[str, bool] | None:
    """Return the heading that is likeliest the families', and whether it plainly is.

    It plainly is if most of its ids join only a few people, and nobody has two.
    """
    # A family is wider than one parent's children, or a pair of twins.
    headings = sorted(
        family_columns(sheet, id_place), key=lambda name: "fam" not in name.casefold()
    )
    if not headings:
        return None
    cells = zip(sheet.column(id_place), sheet.column(sheet.header.index(headings[0])), strict=True)
    pairs = {(code(person), code(family)) for person, family in cells if not is_missing(family)}
    usual_size = median(Counter(family for _, family in pairs).values())
    return headings[0], len(pairs) == len(dict(pairs)) and usual_size <= _USUAL_FAMILY


def family_note(heading: str, *, is_used: bool) -> Caution:
    """Word what became of a column that looks like a family's id, in a study that names none."""
    outcome = (
        "so relatives are kept together"
        if is_used
        else "and is not used. Relatives who count as strangers make results look too good"
    )
    return shareable(
        f"The column {quote(heading)} looks like a family's id, {outcome}. Write family = "
        f'{quote(heading)} under [columns], or family = "" if it is none.',
        bears_on="check" if is_used else "any run",
    )


def family_warnings(rows: Sequence[Participant]) -> list[str]:
    """Warn of families that span sites, and of ids that are too common to be a family's."""
    members: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for row in rows:
        if row.family is not None:
            members[row.family][row.site].add(row.participant_id)
    warnings: list[str] = []
    if spanning := sorted(family for family, sites in members.items() if len(sites) > 1):
        text = (
            f"{counted(len(spanning), 'family is', 'families are')} at two sites or more: "
            f"{some(spanning, 5)}. Relatives are kept together within a site only, so these count "
            "as strangers, and results may look better than they are. Keep each family's people "
            "of one site, and list the others under exclude.participants. If sites number their "
            "own families, put the site before each id."
        )
        warnings.append(Caution(text, "Relatives at different sites count as strangers."))
    sizes = {family: max(map(len, sites.values())) for family, sites in members.items()}
    if large := sorted(family for family, size in sizes.items() if size > _LARGEST_FAMILY):
        warnings.append(
            f"The family {quote(large[0])} has {sizes[large[0]]:,} people, who are kept together. "
            "If that id stands for no family, list it as family = [...] under [gaps]."
        )
    return warnings
