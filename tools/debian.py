"""Data from Debian's packages, without installing them."""

import subprocess
from pathlib import Path


def unpacked(packages: list[str], folder: Path) -> Path:
    """The folder that stands for /usr/share. It needs no root, and a package that lies in `folder` is kept."""
    folder.mkdir(parents=True, exist_ok=True)
    if missing := [name for name in packages if not any(folder.glob(f"{name}_*.deb"))]:
        subprocess.run(["apt-get", "download", *missing], cwd=folder, check=True)
    for name in packages:
        subprocess.run(["dpkg", "--extract", max(folder.glob(f"{name}_*.deb")), folder / "files"], check=True)
    return folder / "files/usr/share"
