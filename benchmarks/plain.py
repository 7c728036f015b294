"""A run's merged model on its test rows, by Transformers' `generate` alone, with no grammar. Prints its success rate.

python -m benchmarks.plain RUN
"""

import sys
from statistics import fmean

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kit
from kit.core.episodes import Turn
from kit.envs.games import Game


def success_of(run: kit.Run) -> float:
    """For an environment that shows a whole chat each turn, as ad review does."""
    merged, task, device = run.merge(), run.task, "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(merged, dtype="auto" if device == "cuda" else "float32").to(device)
    tokenizer = AutoTokenizer.from_pretrained(merged, padding_side="left")
    games = [Game(task.env(), row, task.max_turns) for row in task.test]
    while live := {game: game.observation for game in games if game.observation}:
        chats = {str(chat): chat for chat in live.values()}
        inputs = tokenizer.apply_chat_template(
            list(chats.values()), add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        output = model.generate(**inputs.to(device), max_new_tokens=task.max_new_tokens, do_sample=False)
        texts = tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        replies = dict(zip(chats, texts, strict=True))
        for game, chat in live.items():
            game.play(Turn(chat, replies[str(chat)]))
    return fmean(bool(game.episode.success) for game in games)


if __name__ == "__main__":
    print(success_of(kit.Run.open(sys.argv[1])))
