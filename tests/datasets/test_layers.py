"""The order of imports that the package's docstring gives."""

import re
from pathlib import Path

import gpubuf.datasets


def test_imports_only_point_down():
    lines = re.findall(r"^    (\w+(?:, \w+)*)  ", gpubuf.datasets.__doc__, re.MULTILINE)
    depth = {name: number for number, line in enumerate(lines) for name in line.split(", ")}
    root = Path(gpubuf.datasets.__file__).parent
    for path in set(root.rglob("*.py")) - {root / "__init__.py"}:
        own = path.relative_to(root).parts[0].removesuffix(".py")
        imported = re.findall(r"from gpubuf\.datasets(?:\.| import )(\w+)", path.read_text("utf-8"))
        assert not [name for name in imported if name != own and depth[name] <= depth[own]], path
