import numpy as np

from feddose.study.simulate import simulate


def test_a_site_with_its_regions_out_of_order_is_told_so_at_home(tmp_path, make_direct):
    study = simulate(tmp_path / "study", sites=3, people_per_site=12, regions=36, volumes=120)
    order = np.random.default_rng(0).permutation(36)
    for path in (study.parent / "series").glob("*site02*"):
        np.save(path, np.load(path)[:, order])
    direct = make_direct(tmp_path, study)
    direct.propose('[tasks.train]\nmethod = "confounds"')
    run = direct.run()
    told = [
        name
        for name, folder in direct.sites.items()
        for path in folder.results(run.root.name).glob("warnings.txt")
        if "unlike the rest of the consortium" in path.read_text()
    ]
    assert (told, run.status().warnings) == (["site02"], ())
