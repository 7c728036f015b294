"""What is installed, what the machine can do, and what to mend."""

import platform as python
import shutil
from importlib import metadata
from typing import Any

from packaging.requirements import Requirement
from packaging.version import Version

from kit.core.errors import EnvUnavailable, KitError
from kit.core.hardware import detect, platform
from kit.core.version import __version__
from kit.engine.planning import plan
from kit.sandbox import Sandbox

PACKAGES = ("torch", "transformers", "trl", "peft", "datasets", "huggingface_hub", "unsloth", "bitsandbytes", "torchao")


def versions() -> dict[str, str]:
    installed = {name: version for name in PACKAGES if (version := _version(name))}
    return {"grpo-kit": __version__, "python": python.python_version()} | installed


def _version(package: str) -> str | None:
    return next((own.version for own in metadata.distributions(name=package)), None)


def diagnose() -> dict[str, Any]:
    hardware, installed = detect(), versions()
    problems = _unmet_requirements("gpu" if hardware.is_gpu else "")
    if "torchao" in installed and Version(installed["torchao"]) < Version("0.16"):
        problems.append(f"torchao {installed['torchao']} breaks peft. Run `pip uninstall -y torchao`.")
    if not hardware.is_gpu and platform() != "local":
        menu = (
            "Runtime > Change runtime type > T4 GPU" if platform() == "colab" else "Settings > Accelerator > GPU T4 x2"
        )
        problems.append(f"The GPU is off. Choose {menu}.")
    elif not hardware.is_gpu and shutil.which("nvidia-smi") and "+cpu" in installed["torch"]:
        problems.append("This machine has an NVIDIA driver, but torch is a CPU build. Install a CUDA build of torch.")
    try:
        default = str(plan(hardware=hardware))
    except KitError as refusal:
        default = None
        problems.append(str(refusal))
    try:
        sandbox = Sandbox.protections()
    except (KitError, EnvUnavailable) as refusal:
        # Only two of the tasks need it, so this is no problem of the installation.
        sandbox = {"unavailable": str(refusal)}
    return {"hardware": str(hardware), "versions": installed, "plan": default, "sandbox": sandbox, "problems": problems}


def _unmet_requirements(extra: str) -> list[str]:
    declared = metadata.requires("grpo-kit") if _version("grpo-kit") else None
    problems = []
    for requirement in map(Requirement, declared or []):
        if requirement.marker and not requirement.marker.evaluate({"extra": extra}):
            continue
        version = _version(requirement.name)
        if version is None or not requirement.specifier.contains(version, prereleases=True):
            state = f"{version} is not supported" if version else "is missing"
            problems.append(
                f'{requirement.name} {state}. Run `pip install "{requirement.name}{requirement.specifier}"`.'
            )
    return problems
