"""Making a ready study of a public collection."""

import re
from collections.abc import Sequence
from pathlib import Path

from feddose.core.errors import InputError
from feddose.core.files import format_table, write_atomically
from feddose.core.paths import user_path
from feddose.core.progress import Progress, silent
from feddose.core.wording import counted, quote, some, suggestion
from feddose.study.fetch import abide
from feddose.study.fetch.adhd200 import HOW_TO_GET, gather_adhd200
from feddose.study.fetch.phenotypes import Gathered
from feddose.study.fetch.sources import Disk, Source, Web
from feddose.study.files import write_once
from feddose.study.init import NewStudy
from feddose.study.init.draft import EXCLUSIONS, literal
from feddose.study.public_data import Scanner
from feddose.study.spec.schema import FORMAT_VERSION
from feddose.study.tables.regions import format_atlas

_ABIDE = (
    "is for non-commercial use under CC BY-NC-SA. Its owners ask users to register with NITRC "
    "and INDI, and to credit its funders: https://fcon_1000.projects.nitrc.org/indi/abide/"
)

TERMS = {
    "abide1": f"ABIDE-I {_ABIDE}\n"
    "Cite Di Martino et al. (2014), Molecular Psychiatry 19, 659-667, for the data; Craddock et "
    "al. (2013), Frontiers in Neuroinformatics, for the preprocessing; and Yeo et al. (2011), "
    "Journal of Neurophysiology 106, 1125-1165, for the networks.",
    "abide2": f"ABIDE-II {_ABIDE}\n"
    "Cite Di Martino et al. (2017), Scientific Data 4, 170010, for the data; the DCAN Labs "
    "pipeline for the preprocessing; and Gordon et al. (2016), Cerebral Cortex 26, 288-303, for "
    "the parcels.",
    "adhd200": "ADHD-200 is for non-commercial research. Its owners ask users to register with "
    "NITRC and INDI: https://fcon_1000.projects.nitrc.org/indi/adhd200/\n"
    "Cite the ADHD-200 Consortium (2012), Frontiers in Systems Neuroscience 6, 62, for the data, "
    "and Bellec et al. (2017), NeuroImage 144, 275-286, for the preprocessing.",
}


_CHOICES = {
    "abide1": {
        "atlas": ("cc200", "aal", "cc400", "dosenbach160", "ez", "ho", "tt"),
        "pipeline": ("cpac", "ccs", "dparsf", "niak"),
        "strategy": ("filt_noglobal", "filt_global", "nofilt_noglobal", "nofilt_global"),
    },
    "abide2": {"atlas": ("gordon",), "pipeline": ("dcan",), "strategy": ()},
    "adhd200": {"atlas": ("cc200", "aal"), "pipeline": ("athena",), "strategy": ()},
}
_FIELDS = "participant_id", "site", "diagnosis", "timeseries", "age", "sex", "iq", "mean_fd"


def fetch_study(
    collection: str,
    out: Path | str,
    *,
    source: Path | str | None = None,
    participants: Path | str | None = None,
    atlas: str | None = None,
    pipeline: str | None = None,
    strategy: str | None = None,
    sites: Sequence[str] = (),
    mirror: str | None = None,
    progress: Progress = silent,
) -> NewStudy:
    """Fill the folder ``out`` with ``abide1``, ``abide2`` or ``adhd200`` and its study file.

    With ``source``, a folder or ADHD-200's archive, nothing is downloaded. ``mirror`` replaces the
    collection's address. Calling again goes on where an interrupted call stopped.
    """
    out = user_path(out)
    collection = _chosen("The collection", collection, tuple(_CHOICES)) or ""
    atlas, pipeline, strategy = (
        _chosen(f"For {collection}, --{option}", value, _CHOICES[collection][option])
        for option, value in (("atlas", atlas), ("pipeline", pipeline), ("strategy", strategy))
    )
    if source and mirror:
        raise InputError("Give --from or --mirror, not both.")
    table = user_path(participants) if participants else None
    if collection == "adhd200":
        if not source:
            raise InputError(HOW_TO_GET)
        gathered = gather_adhd200(
            user_path(source), out, atlas=atlas, sites=sites, table=table, progress=progress
        )
    else:
        files = _source(collection, source, mirror)
        if collection == "abide1":
            variant = pipeline or "cpac", strategy or "filt_noglobal", atlas or "cc200"
            gathered = abide.gather_abide1(
                files, out, variant=variant, sites=sites, table=table, progress=progress
            )
        else:
            gathered = abide.gather_abide2(files, out, sites=sites, table=table, progress=progress)
    if not gathered.people:
        raise InputError(
            f"No usable scan of {gathered.name} was found in {source or mirror or 'the bucket'}. "
            + " ".join([*gathered.notes, "Check --from, --atlas, --pipeline and --strategy."])
        )
    return _write_study(gathered, out, TERMS[collection])


def _chosen(what: str, value: str | None, choices: Sequence[str]) -> str | None:
    """Return a choice in lower case, or refuse one that is not among ``choices``."""
    if value is not None and value.casefold() not in choices:
        allowed = f"one of {', '.join(choices)}" if choices else "left out"
        raise InputError(
            f"{what} must be {allowed}, not {quote(value)}.{suggestion(value, choices)}"
        )
    return value and value.casefold()


def _source(collection: str, folder: Path | str | None, mirror: str | None) -> Source:
    if folder:
        return Disk(Path(folder))
    if mirror:
        return Web(mirror, {})
    if collection == "abide1":
        return Web(abide.ABIDE1_ADDRESS, {})
    return Web(abide.ABIDE2_ADDRESS, {abide.ABIDE2_TABLE: abide.ABIDE2_TABLE_ADDRESS})


def _write_study(gathered: Gathered, out: Path, terms: str) -> NewStudy:
    """Write the tables, the terms of use and, unless it is there already, the study file."""
    people = sorted(gathered.people, key=lambda person: (person.participant_id, person.timeseries))
    tables = {
        "participants.tsv": format_table(
            [*_FIELDS, *Scanner._fields, "institution"],
            (
                # Samples such as UM_1 and UM_2 share a scanner, and are best held out together.
                [*(getattr(p, name) for name in _FIELDS), *p.scanner, re.sub(r"_\d$", "", p.site)]
                for p in people
            ),
        ),
        **({"regions.tsv": format_atlas(gathered.atlas)} if gathered.atlas else {}),
        "TERMS.txt": terms + "\n",
    }
    for name, text in tables.items():
        write_once(out / name, text.encode())

    ids = {person.participant_id for person in people}
    cases = {person.participant_id for person in people if person.diagnosis == gathered.case}
    notes = [
        f"{gathered.name}: {counted(len(ids), 'person', 'people')} ({len(cases):,} with "
        f"{gathered.case}) at {counted(len({person.site for person in people}), 'site')}.",
        *gathered.notes,
    ]
    if gathered.without_scan:
        notes.append(f"Left out, their scans being absent: {some(gathered.without_scan, 5)}.")
    path = out / "study.toml"
    if path.exists():
        notes.append(f"{path} was already there, and is unchanged.")
    else:
        write_atomically(path, _study_text(gathered))
    return NewStudy(path, notes, to_do=[])


def _study_text(gathered: Gathered) -> str:
    lines = [
        "# TERMS.txt has the terms of use and what to cite.",
        f"format_version = {FORMAT_VERSION}",
        f"name = {literal(gathered.name)}",
        'participants = "participants.tsv"',
        *['regions = "regions.tsv"'] * bool(gathered.atlas),
        "",
        "[diagnosis]",
        f"case = [{literal(gathered.case)}]",
        'control = ["control"]',
        "",
        EXCLUSIONS,
    ]
    return "\n".join(lines)
