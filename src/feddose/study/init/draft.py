"""The text of a first study file, with comments that say what to decide."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import tomli_w

from feddose.core.wording import counted, quote
from feddose.study.cells import code
from feddose.study.public_data import ABIDE_SEX, ADHD200_SEX
from feddose.study.spec.schema import FORMAT_VERSION, Kind
from feddose.study.tables.meanings import SEX_WORDS
from feddose.study.tables.sheets import Sheet

#: The names that each standard column goes by, the likeliest first.
USUAL_NAMES = {
    "participant_id": (
        "participant_id, sub_id, subject_id, subj_id, scandir id, src_subject_id, participant, "
        "subject, subj, sub, patient_id, id, subjectkey, record_id, bids_id, participant_label"
    ),
    "site": (
        "site, site_id, site_name, centre, center, institution, hospital, "
        "redcap_data_access_group, data access group"
    ),
    "diagnosis": "diagnosis, dx_group, dx, diagnostic_group, research_group, group, status, label",
    "timeseries": "timeseries",
    "tr": "tr, repetition_time, tr_s, tr_seconds, tr_ms",
    "age": (
        "age, age_at_scan, age_years, age_yrs, age_in_years, age_at_first_scan_years, "
        "interview_age, age_months, age_in_months, age_mo, age_weeks, age_days"
    ),
    "sex": "sex, gender, sex_at_birth",
    "iq": "iq, fiq, fsiq, full4 iq, full_scale_iq",
    "mean_fd": (
        "mean_fd, func_mean_fd, fd_mean, mean_framewise_displacement, mean_fd_power, "
        "mean_fd_jenkinson, mean_fd_mm, avg_fd, average_fd, framewise_displacement, fd"
    ),
    "scanner_vendor": "scanner_vendor, manufacturer, vendor",
    "field_strength": "field_strength, magnetic_field_strength",
    "echo_time": "echo_time",
    "flip_angle": "flip_angle",
}
EVERY_USUAL_NAME = [name for names in USUAL_NAMES.values() for name in names.split(", ")]

_ANY_ID = re.compile(r"(?i:(?<![a-z])id$|bids)|(?<=[a-z])I[Dd]$")
_NO_PERSON = re.compile(
    r"site|cent(er|re)|fam|[mf][ao]ther|twin|group|ses|visit|event|scan|run|task|dx|diag",
    re.IGNORECASE,
)

_LISTED = 20

EXCLUSIONS = """\
[exclude]
# mean_fd_above = 0.5      # millimetres
# seconds_below = 180      # of usable volumes
# age_below = 6
# age_above = 65
# sites = []
# participants = []
"""


@dataclass
class Draft:
    """What ``init`` found. ``trs`` is ``None`` when the table or the sidecars give every TR."""

    name: str
    participants: str
    columns: dict[str, str]
    diagnoses: Counter[str]
    sexes: Counter[str]
    sex_codes: Mapping[str, str]
    described_sexes: Mapping[str, str]
    regions: str | None = None
    #: A column that looks like the families'.
    family: str | None = None
    files: str | None = None
    #: One file with everybody's scans, and whether its own ids show whose each is.
    stack: str | None = None
    is_in_order: bool = False
    #: Whether the files are named as matrices that their pipeline shrinks.
    shrunk: bool = False
    passed_over: list[str] = field(default_factory=list)
    scan_questions: list[str] = field(default_factory=list)
    trs: dict[str, float] | None = None
    without_tr: int = 0
    #: ``None`` for matrices that could be of either kind.
    kind: Kind | None = "series"
    #: A column of numbers to predict.
    outcome: str | None = None

    def undeclared_sexes(self) -> list[str]:
        """Return the codes for sex whose meaning nothing states."""
        known = {*SEX_WORDS, *self.sex_codes, *self.described_sexes}
        return [text for text in self.sexes if code(text) not in known]

    def to_do(self) -> list[str]:
        """Return what the user must decide before the study can run."""
        steps = []
        if "diagnosis" in self.columns and not self.outcome:
            held = ", ".join(quote(text) for text, _ in self.diagnoses.most_common(_LISTED))
            steps.append(
                "Under [diagnosis], say which codes mean a case and which a control"
                + (f": {held}." if held else ".")
            )
        if self.stack and not self.is_in_order:
            steps.append(
                "Under [scans], confirm that the stack's scans are in the order of the table's "
                "rows, by taking the # from its line."
            )
        if self.undeclared_sexes():
            steps.append("Under [sex], say which code means female and which male.")
        if self.family:
            steps.append(f"Under [columns], say whether {quote(self.family)} marks relatives.")
        if self.kind is None:
            steps.append("Under [scans], say whether the matrices hold correlations or Fisher's z.")
        if self.without_tr:
            steps.append(f"Under [scans], give the TR: {self.without_tr:,} scans have none.")
        return steps + self.scan_questions

    def text(self) -> str:
        """Return the study file, as TOML with comments."""
        sections = [self._top(), self._diagnosis(), self._columns(), self._sex(), self._scans()]
        if self.kind != "series":
            sections.append(["[model]", "dynamic = false   # a matrix has no dynamics"])
        return "".join("\n".join(lines) + "\n\n" for lines in sections if lines) + EXCLUSIONS

    def _top(self) -> list[str]:
        lines = [
            "# Settle each line marked TO DO, then run `feddose check` on this file."
            if self.to_do()
            else "# Run `feddose check` on this file.",
            "# Paths are relative to this file.",
            f"format_version = {FORMAT_VERSION}",
            f"name = {literal(self.name)}",
            f"participants = {literal(self.participants)}",
            f"regions = {literal(self.regions)}"
            if self.regions
            else '# regions = "regions.tsv"   # optional: id, name, network, x, y, z',
        ]
        if "site" not in self.columns:
            lines.append(f"site = {literal(self.name)}   # the table names no site")
        return lines

    def _outcome(self, column: str) -> list[str]:
        lines = ["[outcome]", f"column = {literal(column)}"]
        lines.append("# range = [0, 100]   # public bounds, needed only with epsilon")
        if "diagnosis" in self.columns:
            lines += ["", "# Optional: for the metrics within each diagnosis.", "# [diagnosis]"]
            lines += [*_tally(self.diagnoses), "# case = []", "# control = []"]
        return lines

    def _diagnosis(self) -> list[str]:
        if self.outcome:
            return self._outcome(self.outcome)
        if "diagnosis" not in self.columns:
            advice = "# Optional: to tell cases from controls, name their column under [columns]."
            return [advice, "# [diagnosis]", "# case = []", "# control = []"]
        return [
            "[diagnosis]",
            "# TO DO: put each code in one list. Those under exclude are left out.",
            *_tally(self.diagnoses),
            "case = []",
            "control = []",
            "exclude = []",
        ]

    def _columns(self) -> list[str]:
        family = f"# family = {literal(self.family or '')}   # TO DO: keeps relatives in one fold"
        return [
            "[columns]",
            '# The table\'s own name for each. "" ignores a column.',
            *(f"{key} = {literal(name)}" for key, name in self.columns.items()),
            *[f'{family}; "" if these are no families'] * bool(self.family),
        ]

    def _sex(self) -> list[str]:
        if all(code(text) in {*SEX_WORDS, *self.described_sexes} for text in self.sexes):
            return []
        advice = (
            ["# TO DO: put each code in one list.", *_tally(self.sexes)]
            if self.undeclared_sexes()
            else ["# As the collection defines them."]
        )
        lists = [
            f"{word} = {_list(key for key, sex in self.sex_codes.items() if sex == letter)}"
            for word, letter in (("female", "F"), ("male", "M"))
        ]
        return ["[sex]", *advice, *lists]

    def _scans(self) -> list[str]:
        lines = ["[scans]", *([f"files = {literal(self.files)}"] if self.files else [])]
        if self.stack:
            line, doubt = f"stack = {literal(self.stack)}", "TO DO: if it follows the table's rows"
            lines.append(line if self.is_in_order else f"# {line}   # {doubt}")
        if self.kind is None:
            lines.append('# kind = "correlation"   # TO DO: or "fisher-z"')
        elif self.kind != "series":
            lines.append(f"kind = {literal(self.kind)}")
        if self.shrunk:
            lines.append("# shrunk = true   # to use shrunk matrices that have no series")
        lines += [f"# TO DO: {literal(question)}" for question in self.scan_questions]
        if self.passed_over:
            lines.append(
                "# Sets of files that were passed over. Another atlas needs its own regions."
            )
            lines += [f"#   {literal(other)}" for other in self.passed_over]
        if self.trs and "*" in self.trs:
            lines.append(f"tr = {literal(self.trs['*'])}")
        elif self.trs:
            lines += ["", "[scans.tr]", "# In seconds, as the collection publishes them."]
            lines += [f"{literal(key)} = {literal(tr)}" for key, tr in sorted(self.trs.items())]
            lines += ['# "SITE" = 2.0   # TO DO: the other sites'] * bool(self.without_tr)
        elif self.without_tr:
            lines.append(
                "# TO DO: the TR in seconds, or one for each site: { NYU = 2.0, KKI = 2.5 }"
            )
            lines.append("# tr = 2.0")
        return lines


def candidate_columns(sheet: Sheet) -> dict[str, list[int]]:
    """Return the places of the columns that could be each standard one, the likeliest first."""
    by_column = {key: sheet.find_all(*names.split(", ")) for key, names in USUAL_NAMES.items()}
    return {key: places for key, places in by_column.items() if places}


def other_id_columns(sheet: Sheet) -> list[int]:
    """Return the places of the columns that are headed as people's ids of any kind."""
    return [
        place
        for place, heading in enumerate(sheet.header)
        if _ANY_ID.search(heading) and not _NO_PERSON.search(heading)
    ]


def is_adhd200(sheet: Sheet) -> bool:
    """Return whether a table is ADHD-200's own."""
    # A lab's own table may well have ID, Site, Gender and DX, with other codes.
    has_its_headings = sheet.find_all("ScanDir ID") or (
        sheet.find_all("ID") and sheet.find_all("ADHD Measure", "Secondary Dx", "QC_Athena")
    )
    return bool(has_its_headings) and len(sheet.find_all("Site", "Gender", "DX")) == 3


def published_sex_codes(sheet: Sheet) -> Mapping[str, str]:
    """Return the codes of a table that is ABIDE's or ADHD-200's own, and otherwise none."""
    if all(sheet.find(name) is not None for name in ("SUB_ID", "SITE_ID", "DX_GROUP", "SEX")):
        return ABIDE_SEX
    return ADHD200_SEX if is_adhd200(sheet) else {}


def literal(value: str | float) -> str:
    """Return a TOML value on one line, so that it is also safe inside a comment."""
    return tomli_w.dumps({"v": value}).removeprefix("v = ").rstrip("\n")


def _list(codes: Iterable[str]) -> str:
    return f"[{', '.join(map(literal, codes))}]"


def _tally(cells: Counter[str]) -> list[str]:
    """Return comments that count the people with each code."""
    lines = [
        f"#   {literal(text[:80])} for {counted(n, 'person', 'people')}"
        for text, n in cells.most_common(_LISTED)
    ]
    return lines + [f"#   and {len(cells) - _LISTED:,} more"] * (len(cells) > _LISTED)
