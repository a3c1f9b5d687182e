"""A wheel holds everything, and works away from the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
USE = """
import os, gpubuf, gpubuf_kernels
assert all(m.__file__.startswith(os.environ["PYTHONPATH"]) for m in (gpubuf, gpubuf_kernels))
buffer = gpubuf.Buffer({"x": gpubuf.Field()}, 4)
buffer.add({"x": [3]})
buffer.save("saved")
assert gpubuf.Windows(gpubuf.Buffer.load("saved"), 1).sample(1)["x"].item() == 3
"""


def test_a_wheel_works_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    for folder in ("gpubuf", "kernels"):
        shutil.copytree(ROOT / folder, source / folder)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools.build_meta import build_wheel; build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)

    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        held = {name for name in wheel.namelist() if ".dist-info" not in name}
    modules = [*ROOT.glob("gpubuf/**/*.py"), *ROOT.glob("kernels/**/*.py")]
    expected = {path.relative_to(ROOT).as_posix().removeprefix("kernels/") for path in modules}
    assert held == expected | {"gpubuf/py.typed", "gpubuf_kernels/py.typed"}
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    subprocess.run([sys.executable, "-c", USE], cwd=tmp_path, env=environment, check=True)
