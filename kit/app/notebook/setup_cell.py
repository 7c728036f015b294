# @title Set-up: installs the kit, and keeps this machine's torch
import glob
import os
import subprocess
import sys
from importlib import metadata

KIT_SOURCE = ""  # A repository, as git+https://..., for when there is no wheel here and no checkout.

os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")  # Of Kaggle's two T4s, one.
on_kaggle, has_gpu = "KAGGLE_KERNEL_RUN_TYPE" in os.environ, subprocess.getstatusoutput("nvidia-smi")[0] == 0
if not has_gpu and (on_kaggle or "COLAB_RELEASE_TAG" in os.environ):
    menu = "Settings > Accelerator > GPU T4 x2" if on_kaggle else "Runtime > Change runtime type > T4 GPU"
    print(f"The GPU is off, so a tiny model will train, slowly. Choose {menu}, and Run all again.")
# Reversed, so that of two copies the one that Python imports is kept.
present = {(own.name or "").lower().replace("_", "-"): own.version for own in [*metadata.distributions()][::-1]}
# An old torchao breaks peft.
unwanted = ["torchao"] * (tuple(map(int, present.get("torchao", "1.0").split(".")[:2])) < (0, 16))
pip = [sys.executable, "-m", "pip", "--quiet", "--retries=2"]
if "grpo-kit" not in present or (has_gpu and "unsloth" not in present):
    found = sorted(glob.glob("grpo_kit-*.whl"), key=os.path.getmtime)[::-1] + [".."] * os.path.exists("../kit/py.typed")
    if not (source := f"file://{os.path.abspath(found[0])}".replace(" ", "%20") if found else KIT_SOURCE):
        raise SystemExit("This copy cannot find the kit. Set KIT_SOURCE above, or open one in notebooks/standalone.")
    # The kernel has loaded these, or they are built for this machine's GPU.
    kept = ("torch", "torchvision", "torchaudio", "numpy", "pillow", "matplotlib", "ipywidgets", "ipython")
    pins = [f"{name}=={present[name]}" for name in kept if name in present]
    print("Installing. This takes a few minutes, and needs no restart.")
    done = subprocess.run([*pip, "install", f"grpo-kit{'[gpu]' * has_gpu} @ {source}", *pins], capture_output=True)
    if done.returncode:
        print(done.stderr.decode(errors="replace")[-1500:])
        remedy = "Switch on Settings > Internet (it needs a verified phone)" if on_kaggle else "Check the connection"
        raise SystemExit(f"The install failed. {remedy}, and Run all again.")
    # Unsloth brings builds of these for another torch, and does without them.
    unwanted += [name for name in ("torchao", "xformers") if has_gpu and name not in present]
if unwanted:
    subprocess.run([*pip, "uninstall", "--yes", *unwanted], check=True, capture_output=True)
