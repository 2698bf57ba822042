"""Install bossflow into clean environments outside the checkout, and run a search with the hub switched off.

It installs a wheel, the last commit by its git URL, and the lowest declared versions, on which it also runs the tests.
"""

import os
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def check(work: Path, name: str, *requirements: str) -> Path:
    subprocess.run([sys.executable, "-m", "venv", work / name], check=True)
    python = work / name / "bin" / "python"
    subprocess.run([python, "-m", "pip", "install", "--quiet", *requirements], check=True)
    search = [python.with_name("bossflow"), "search", "demo", "--steps", "4", "--out", f"{name}-out"]
    subprocess.run(search, check=True, cwd=work, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert list((work / name).glob("lib/*/site-packages/bossflow/py.typed"))
    print(f"{name}: passed", flush=True)
    return python


def main() -> None:
    declared = [*PROJECT["dependencies"], *(r for extra in PROJECT["optional-dependencies"].values() for r in extra)]
    lowest, pinned = {r.replace(">=", "==") for r in declared if ">=" in r}, f"--constraint={ROOT}/constraints.txt"
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", work, ROOT], check=True)
        wheel = next(work.glob("*.whl"))
        check(work, "wheel", pinned, str(wheel))
        check(work, "git", pinned, f"git+{ROOT.as_uri()}")
        python = check(work, "lowest", f"{wheel}[dev]", *lowest)
        subprocess.run([python, "-m", "pytest", "-q", "-k", "not killed"], check=True, cwd=ROOT)


if __name__ == "__main__":
    main()
