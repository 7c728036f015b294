"""The running kit as a wheel. A build backend would need the network, and an installed kit has no project to build."""

import base64
import hashlib
import io
import re
import tomllib
import zipfile
from importlib import metadata

from kit.app.notebook import files
from kit.core.version import __version__

WHEEL_NAME = f"grpo_kit-{__version__}-py3-none-any.whl"
_INFO = f"grpo_kit-{__version__}.dist-info"
_LEFT_OUT = re.compile(r"/\.|/__pycache__/|^kit/app/notebook/shipped")


def build_wheel() -> bytes:
    """The same source gives the same bytes. They are not compressed: that is better done to the whole."""
    paths = {path.relative_to(files.PACKAGE.parent).as_posix(): path for path in files.PACKAGE.rglob("*")}
    contents = {
        name: path.read_bytes() for name, path in paths.items() if path.is_file() and not _LEFT_OUT.search(name)
    }
    for path in files.shipped():
        notebook = files.without_outputs(files.read(path))
        contents[f"kit/app/notebook/shipped/{path.name}"] = files.text_of(notebook).encode()
    description, licence = _description()
    contents[f"{_INFO}/METADATA"] = description.encode()
    contents[f"{_INFO}/WHEEL"] = b"Wheel-Version: 1.0\nGenerator: grpo-kit\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    contents[f"{_INFO}/licenses/LICENSE"] = licence.encode()
    record = [f"{name},sha256={_hash(content)},{len(content)}\n" for name, content in sorted(contents.items())]
    contents[f"{_INFO}/RECORD"] = "".join([*record, f"{_INFO}/RECORD,,\n"]).encode()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in sorted(contents, key=lambda name: (name.startswith(_INFO), name)):
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, contents[name])
    return buffer.getvalue()


def _description() -> tuple[str, str]:
    """The metadata and the licence. A checkout's may be newer than its installed record."""
    if not (root := files.checkout()):
        installed = metadata.distribution("grpo-kit")
        return installed.read_text("METADATA") or "", installed.read_text("licenses/LICENSE") or ""
    project = tomllib.loads((root / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    lines = ["Metadata-Version: 2.1", "Name: grpo-kit", f"Version: {__version__}"]
    lines += [f"Requires-Python: {project['requires-python']}"]
    lines += [f"Requires-Dist: {own}" for own in project["dependencies"]]
    for extra, requirements in project["optional-dependencies"].items():
        lines += [f"Provides-Extra: {extra}", *(f'Requires-Dist: {own}; extra == "{extra}"' for own in requirements)]
    return "\n".join(lines) + "\n", (root / "LICENSE").read_text(encoding="utf-8")


def _hash(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
