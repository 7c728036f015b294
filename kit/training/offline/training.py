"""`kit.train_from_logs`: read a log, train on it for some epochs, and save an adapter after each."""

import math
import random
import re
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from tqdm.auto import tqdm

from kit.core.errors import KitError, say
from kit.core.failures import frees_the_gpu
from kit.core.options import Share, Weight, Whole, check_options
from kit.engine.planning import default_image_side, plan
from kit.engine.shapes import located, read_shape
from kit.store.folder import RunFolder, replacing
from kit.store.logs import read_log
from kit.training.advantages import groups_of
from kit.training.config import ALPHA
from kit.training.offline.credit import logged_advantages
from kit.training.offline.samples import Sample, has_pictures, sample_of

if TYPE_CHECKING:
    from kit.engine.policy import Policy
    from kit.training.offline.learning import Student

# How many episodes are scored before and after, to say how their likelihood moved.
WATCHED = 256
# Less than this is what rounding leaves of no advantage.
NOTHING = 1e-9
_KINDS: dict[str, Any] = {"num_epochs": int, "batch_size": int, "learning_rate": float, "clip": float}
_KINDS |= {"seed": Whole, "alpha": Share, "beta": Weight, "format_weight": Weight}


@frees_the_gpu
def train_from_logs(
    corpus_path: str | Path,
    model: str | Path = "HuggingFaceTB/SmolLM3-3B",
    *,
    output_dir: str | Path = "runs/from-logs",
    num_epochs: int = 3,
    batch_size: int = 8,
    lora_rank: int = 32,
    learning_rate: float = 5e-5,
    alpha: float = ALPHA,
    clip: float = 0.2,
    beta: float = 0.3,
    format_weight: float = 0.5,
    seed: int = 0,
    **plan_options: Any,
) -> dict[str, Any]:
    """Train a LoRA adapter on logged episodes, with no environment. Each epoch writes `memory-vN` in `output_dir`.

    corpus_path: JSON Lines, one trajectory a line, such as `run.export_episodes` writes.
    batch_size: trajectories in a step.
    alpha: the share of a turn's advantage that comes from its episode; the rest comes from its own `r_update`.
    clip: how far a token's probability is pushed from the logged one, or else from the starting model's.
    beta: the weight of the KL term, which pulls towards those same probabilities.
    format_weight: as in `kit.train`, where the log says what a grammar allowed.
    plan_options: any of the plan's fields, such as `load_in_4bit`.
    """
    check_options({name: value for name, value in locals().items() if name in _KINDS}, _KINDS, "train_from_logs")
    if clip >= 1:
        raise KitError(f"clip must be a share below 1, not {clip}.")
    trajectories = read_log(corpus_path)
    scored = zip(trajectories, logged_advantages(trajectories, alpha), strict=True)
    telling = [(trajectory, own) for trajectory, own in scored if max(map(abs, own)) > NOTHING]
    if not telling:
        raise KitError(
            f"{corpus_path} has no reward variance: no trajectory's rewards differ from those of the others on its "
            "question, and a missing reward is no difference. Log several rollouts of each question, better and worse."
        )
    if any(has_pictures(trajectory) for trajectory, _ in telling) and not plan_options.get("image_side"):
        plan_options["image_side"] = default_image_side(read_shape(located(model)))
    chosen = plan(model, lora_rank=lora_rank, **plan_options)
    folder = RunFolder(output_dir)
    with folder.locked():
        from kit.engine.models import import_stack, revision_of

        import_stack(chosen)
        from kit.engine.policy import Policy

        policy = Policy(chosen, revision_of(chosen.model), seed)
        samples = [sample_of(policy, trajectory, own) for trajectory, own in telling]
        if not (samples := [sample for sample in samples if set(sample.options) != {1}]):
            raise KitError(f'In {corpus_path}, "allowed" leaves no token to choose. Log replies that could differ.')
        say(f"Training on {len(samples)} of {len(trajectories)} trajectories. Any others have no advantage.")
        from kit.training.offline.learning import Student

        steps = num_epochs * math.ceil(len(samples) / batch_size)
        student = Student(policy, steps, learning_rate, clip, beta, format_weight)
        return _train(student, samples, folder.path, num_epochs, batch_size, random.Random(seed))


def _train(
    student: "Student", samples: list[Sample], out: Path, epochs: int, batch_size: int, rng: random.Random
) -> dict[str, Any]:
    _anchor(student, samples)
    watched = [samples[index] for index in sorted(rng.sample(range(len(samples)), min(WATCHED, len(samples))))]
    before, steps = student.logprobs(watched), 0
    for epoch in range(1, epochs + 1):
        batches = tqdm(groups_of(_shuffled(samples, rng), batch_size), f"Epoch {epoch}", leave=False, unit="step")
        losses = [loss for loss in map(student.step, batches) if loss is not None]
        if not losses:
            raise KitError(
                f'No gradient of epoch {epoch} was finite. Lower the learning rate, or pass dtype="float32".'
            )
        steps += len(losses)
        checkpoint = _save(student.policy, out)
        say(f"Epoch {epoch}: loss {fmean(losses):.4f} over {len(losses)} steps, saved in {checkpoint}.")
    moves = defaultdict(list)
    for sample, old, new in zip(watched, before, student.logprobs(watched), strict=True):
        moves[sum(sample.advantages) > 0].append(sum(new) - sum(old))
    return {
        "final_loss": fmean(losses),
        "steps_trained": steps,
        "epochs": epochs,
        "checkpoint_path": str(checkpoint),
        "trajectories": len(samples),
        "logprob_change": {
            name: fmean(moves[better]) if moves[better] else None
            for name, better in (("better", True), ("worse", False))
        },
    }


def _anchor(student: "Student", samples: list[Sample]) -> None:
    """Where the log has no log-probabilities for this tokenizer, take the starting model's."""
    if lacking := [sample for sample in samples if any(map(math.isnan, sample.anchors))]:
        say(
            f"{len(lacking)} lack log-probabilities of this model's tokens, and are clipped against the starting model."
        )
    for sample, start in zip(lacking, student.logprobs(lacking), strict=True):
        sample.anchors = [
            own if math.isnan(logged) else logged for logged, own in zip(sample.anchors, start, strict=True)
        ]


def _shuffled(samples: list[Sample], rng: random.Random) -> list[Sample]:
    """A group stays together: its better and worse replies then meet in one step, and share their prefixes."""
    places = {group: rng.random() for group in dict.fromkeys(sample.group for sample in samples)}
    return sorted(samples, key=lambda sample: (places[sample.group], rng.random()))


def _save(policy: "Policy", out: Path) -> Path:
    # Numbering goes on from an earlier call's, whose adapters are never overwritten.
    taken = [int(found[1]) for path in out.iterdir() if (found := re.fullmatch(r"memory-v(\d+)", path.name))]
    checkpoint = out / f"memory-v{max(taken, default=0) + 1}"
    try:
        with replacing(checkpoint / "tokenizer") as scratch:
            policy.tokenizer.save_pretrained(str(scratch))
        with replacing(checkpoint / "adapter") as scratch:
            policy.save_adapter(scratch)
    except OSError as error:
        raise KitError(
            f"Cannot write {checkpoint} ({error.strerror}). Free some space, or change output_dir."
        ) from None
    return checkpoint
