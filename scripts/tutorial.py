"""Run the commands of docs/tutorial.md, and photograph its reports. It needs Chromium."""

import contextlib
import os
import re
import shlex
import shutil
import tempfile
from pathlib import Path

from feddose.cli import make_app

TUTORIAL = Path(__file__).resolve().parents[1] / "docs" / "tutorial.md"
WIDTH, HEIGHT = 1000, 900


def follow(folder):
    """Run each of the tutorial's ``feddose`` commands in ``folder``, and stop at a failure."""
    with contextlib.chdir(folder):
        for line in re.findall(r"^feddose (.*)", TUTORIAL.read_text(encoding="utf-8"), re.M):
            if status := make_app()(shlex.split(line), standalone_mode=False):
                raise RuntimeError(f"feddose {line} exited with {status}")


def photograph(folder):
    """Each picture is named after the folder of its report, and ends with the first figure."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        program = shutil.which("chromium") or shutil.which("chromium-browser")
        browser = playwright.chromium.launch(executable_path=program)
        page = browser.new_page(viewport={"width": WIDTH, "height": HEIGHT})
        for name in re.findall(r"\(pictures/(\w+)\.png\)", TUTORIAL.read_text(encoding="utf-8")):
            page.goto((folder / name / "report.html").as_uri())
            figure = page.locator("figure").first.bounding_box()
            top = {"x": 0, "y": 0, "width": WIDTH, "height": figure["y"] + figure["height"] + 16}
            path = TUTORIAL.with_name("pictures") / f"{name}.png"
            page.screenshot(path=path, clip=top, full_page=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        os.environ["FEDDOSE_CACHE"] = str(Path(name, "cache"))
        follow(name)
        photograph(Path(name))
