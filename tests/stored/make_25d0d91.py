"""How ``25d0d91/`` was made. Run it under that commit's code, in a new, empty folder.

All data is synthetic. Only paths are changed afterwards, so that none names the writer's folders.
"""

import json
import shutil
from pathlib import Path

import numpy as np

import feddose
from feddose.consortium import member
from feddose.consortium.lead.proposal import read_proposal
from feddose.consortium.shared.folders import Membership, SiteFolder
from feddose.consortium.site.founding import found_site, own_key
from feddose.consortium.site.holdings import read_holdings

SITES = {name: SiteFolder(Path(name)) for name in ("site01", "site02", "site03")}
STUDY = "study/study.toml"
PLAN = """regions = 'study/regions.tsv'
[training]
rounds = 2
head_rounds = 3
[tasks.associate]
formula = "diagnosis + age"
permutations = 20
[tasks.export]
harmonise = true
keep = ["age"]
"""

shutil.copytree(Path(__file__).parent / "v1" / "consortium" / "study", "study")
feddose.train(STUDY, "model", outcome="age", jobs=1)
feddose.evaluate(STUDY, "results", folds=2, outcome="age", jobs=1)
feddose.associate(STUDY, "association", formula="age", permutations=20, jobs=1)
feddose.states(STUDY, "states", states=2, jobs=1)
feddose.export(STUDY, "export", harmonise=True, keep=["age"], jobs=1)

for site, folder in SITES.items():
    found_site(folder, Membership(site=site, study=STUDY, secret=f"secret of {site}"), 5)
Path("lead.toml").write_text(PLAN)
keys = {site: own_key(folder).key for site, folder in SITES.items()}
plan = read_proposal(Path("lead.toml"), tuple(SITES), keys)
plan.write(Path("plan.json"))
for site, folder in SITES.items():
    member.preview(site, "plan.json")
    member.approve(site, "plan.json", code=plan.code, by="The officer")
    emptied = read_holdings(folder, plan.digest).model_copy(update={"cached": ()})
    emptied.write(folder.study(plan.digest) / "holdings.json")

expected = {
    "plan": plan.digest,
    "ages": [each.prediction for each in feddose.predict("model", STUDY, jobs=1).scores[::14]],
    "edges": np.load("export/edges.npy")[::14, 0].tolist(),
}
Path("expected.json").write_text(json.dumps(expected, indent=1))

unread = ["lead*", "study", "*/*.lock", "*/figures", "*/*.html", "*/*.md", "*/*.tsv", "*/*.npy"]
for pattern in *unread, "site*/pages", "states/results.json":
    for path in list(Path().glob(pattern)):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
