"""Holds the includes in src/ and python/ to the table of folders in docs/architecture.md."""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
KNOW_NO_INSIDES = ("cli", "detect", "python", "server")


def allowed_folders():
    allowed = {}
    table = (ROOT / "docs/architecture.md").read_text().partition("| Folder in `src/` |")[2].partition("\n\n")[0]
    for folder, used in re.findall(r"^\| `(\w+)/` \|.*\|(.*)\|$", table, re.MULTILINE):
        allowed[folder] = {folder, "anybatch"}.union(*(allowed[each] for each in re.findall(r"\w+", used)))
    return allowed | {"python": allowed["cli"] - {"cli"}}


def faults():
    allowed = allowed_folders()
    for file in [*(ROOT / "src").rglob("*.?pp"), *(ROOT / "python").glob("*.?pp")]:
        name = file.relative_to(ROOT)
        folder = name.parts[1] if name.parts[0] == "src" else "python"
        for header, used in re.findall(r'^#include "((\w+)/.*)"', file.read_text(), re.MULTILINE):
            if used not in allowed.get(folder, ()):
                yield f"{name}: {folder}/ may not use {header}"
            elif folder in KNOW_NO_INSIDES and header == "engine/engine_state.hpp":
                yield f"{name}: use engine/access.hpp, not {header}"


if __name__ == "__main__":
    sys.exit("\n".join(faults()) or None)
