"""The embedded desktop's problems. A level and a number settle the picture, the goal and the way to it."""

import random
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from kit.tasks.common import data_file
from kit.tasks.screen.actions import Action
from kit.tasks.screen.scene import FAINT, TITLE_HEIGHT, Box, Pairs, Scene, Widget, Window

# Whole numbers of image tokens: 64 for SmolVLM, and 432 for Qwen2.5-VL.
SIZES = {"easy": (512, 512), "medium": (672, 504), "hard": (672, 504)}
MOST_STEPS = {"easy": 1, "medium": 6, "hard": 15}
SIDES = {"left": (0.2, 0.5), "right": (0.8, 0.5), "top": (0.5, 0.25), "bottom": (0.5, 0.8)}

WORDS = data_file("screen/words.yaml")
ROW, MENU_WIDTH = 30, 76
# A button closes its window, so nothing is won by pressing them all.
UNTIL_PRESSED: Pairs = (("pressed", ""),)


@dataclass(frozen=True)
class Move:
    """One action on the way. It is not needed once any of `until` holds; the first is what it brings about."""

    action: Action
    thought: str
    until: Pairs


@dataclass(frozen=True)
class Layout:
    kind: str
    goal: str
    scene: Scene
    moves: tuple[Move, ...]
    # All of these must hold at the end.
    wanted: Pairs


@lru_cache(maxsize=256)
def layout(level: str, number: int) -> Layout:
    builders = {"easy": [_big_button], "medium": [_buttons, _menu, _form], "hard": [_menu_then_form]}[level]
    return builders[number % len(builders)](random.Random(f"{level} {number}"), number)


def layout_row(level: str, number: int) -> dict[str, Any]:
    """The problem as a task file would give it, so that it runs wherever a task file does."""
    made = layout(level, number)
    outcome = _check(made.wanted)
    # The last milestone is the outcome itself: only a success earns the whole reward.
    milestones = [{"name": move.thought.partition(",")[0], **_check(move.until[:1])} for move in made.moves[:-1]]
    return {
        "id": f"{level}-{number}",
        "name": made.goal,
        "domain": made.kind,
        "setup": [{"type": "launch", "parameters": {"command": f"layout {level} {number}"}}],
        "evaluate": [outcome],
        "combine": "and",
        "max_steps": MOST_STEPS[level],
        "milestones": [*milestones, {"name": "finished", **outcome}],
    }


def layout_of(row: dict[str, Any]) -> Layout:
    level, _, number = row["id"].partition("-")
    return layout(level, int(number))


def side_click(side: str) -> tuple[Action, str]:
    # The thought names the side first: a small model knows "left" and "top", and not what 0.20 means.
    return Action("click", *SIDES[side]), f"The button is at the {side}"


def _check(facts: Pairs) -> dict[str, str]:
    names, values = zip(*facts, strict=True)
    return {"check": "command", "run": f"read {','.join(names)}", "expect": ",".join(values), "match": "exact"}


def _big_button(rng: random.Random, number: int) -> Layout:
    size, side, label = SIZES["easy"], list(SIDES)[number % len(SIDES)], rng.choice(WORDS["buttons"])
    x, y = (round(share * 512) + rng.randint(-14, 14) for share in SIDES[side])
    width, height = rng.randint(124, 150), rng.randint(84, 120)
    box = Box(x - width // 2, y - height // 2, width, height)
    button = Widget("button", label, box, (("pressed", label),), rng.choice(WORDS["colours"]), rng.randint(28, 34))
    remarks = [
        Widget("label", text, Box(left + rng.randint(0, 30), top + rng.randint(0, 60), 100, 20), colour=FAINT)
        for text, (left, top) in zip(
            rng.sample(WORDS["remarks"], 3), rng.sample([(20, 50), (360, 50), (20, 400), (360, 400)], 3), strict=True
        )
    ]
    margin = rng.randint(4, 12)
    frame = Box(margin, margin, 511 - 2 * margin, 511 - 2 * margin)
    window = Window(
        rng.choice(WORDS["titles"]), frame, (button, *remarks), UNTIL_PRESSED, paper=rng.choice(WORDS["papers"])
    )
    move = Move(*side_click(side), button.sets)
    return Layout(
        side, f"Click the {label} button.", Scene(size, rng.choice(WORDS["wallpapers"]), (window,)), (move,), move.until
    )


def _buttons(rng: random.Random, number: int) -> Layout:
    frame = _frame(rng, 420, 280)
    places = rng.sample([(column, row) for column in range(3) for row in range(4)], 6)
    buttons = [
        _button(rng, label, frame.left + 16 + 134 * column + rng.randint(0, 20), frame.top + 44 + 58 * row)
        for label, (column, row) in zip(rng.sample(WORDS["buttons"], len(places)), places, strict=True)
    ]
    scene = _scene(rng, _window(rng, frame, buttons, UNTIL_PRESSED))
    return Layout("button", f"Press {buttons[0].text}.", scene, (_click(buttons[0]),), buttons[0].sets)


def _menu(rng: random.Random, number: int) -> Layout:
    windows, moves, path = _menus(rng, _frame(rng, 420, 280), (("chosen", ""),))
    return Layout("menu", f"Choose {path}.", _scene(rng, *windows), moves, (("chosen", path),))


def _form(rng: random.Random, number: int) -> Layout:
    name = rng.choice(list(WORDS["fields"]))
    word = rng.choice(WORDS["fields"][name])
    window, moves, wanted = _dialog(rng, _frame(rng, 380, 290), {name: word}, None, UNTIL_PRESSED)
    goal = f'Put "{word}" in the {name} field, and press {dict(wanted)["pressed"]}.'
    return Layout("form", goal, _scene(rng, window), moves, wanted)


def _menu_then_form(rng: random.Random, number: int) -> Layout:
    width, height = SIZES["hard"]
    # The note has a strip of the screen to itself, as no window can be moved off it.
    note_left, room_left = rng.choice([(8, 172), (width - 164, 8)])
    frame, dialog = (_frame(rng, *size, room=Box(room_left, 8, width - 180, height - 16)) for size in 2 * [(380, 290)])
    windows, opening, path = _menus(rng, frame, UNTIL_PRESSED)
    name, tick = rng.choice(list(WORDS["fields"])), rng.choice(WORDS["ticks"])
    word, codes = (
        rng.choice(WORDS["fields"][name]),
        dict(zip(("Door", "Desk", "Safe"), rng.sample(range(1000, 10000), 3), strict=True)),
    )
    lock = rng.choice(list(codes))
    note = Box(note_left, rng.randint(8, height - 140), 156, 130)
    lines = [
        Widget("label", f"{what} code {code}", Box(note.left, note.top + 34 + ROW * row, note.width, ROW))
        for row, (what, code) in enumerate(codes.items())
    ]
    form, filling, wanted = _dialog(
        rng, dialog, {name: word, "Code": str(codes[lock])}, tick, (("chosen", path), *UNTIL_PRESSED)
    )
    goal = (
        f'Choose {path}. Put "{word}" in the {name} field and the note\'s {lock.lower()} code in the Code field, '
        f'tick "{tick}", and press {dict(wanted)["pressed"]}.'
    )
    scene = _scene(rng, Window("Note", note, tuple(lines), paper="#fff6bf"), windows[0], form, *windows[1:])
    return Layout("menu and form", goal, scene, opening + filling, wanted)


def _menus(rng: random.Random, frame: Box, shown_while: Pairs) -> tuple[list[Window], tuple[Move, ...], str]:
    """A window with a menu bar and then its lists, the two clicks to one entry, and that entry's path."""
    bar, lists = [], []
    for place, menu in enumerate(rng.sample(WORDS["menus"], 4)):
        head = Box(frame.left + 2 + MENU_WIDTH * place, frame.top + TITLE_HEIGHT + 2, MENU_WIDTH - 2, ROW)
        bar.append(Widget("entry", menu, head, (("menu", menu),)))
        names = rng.sample(WORDS["entries"], rng.randint(3, 6))
        box = Box(head.left, head.top + ROW + 1, 130, ROW * len(names))
        entries = (
            Widget("entry", name, box._replace(top=box.top + ROW * row, height=ROW), (("chosen", f"{menu} > {name}"),))
            for row, name in enumerate(names)
        )
        lists.append(Window("", box, tuple(entries), (("menu", menu),)))
    place = rng.randrange(len(bar))
    entry = rng.choice(lists[place].widgets)
    moves = _click(bar[place], *entry.sets), _click(entry)
    return [_window(rng, frame, bar, shown_while), *lists], moves, entry.sets[0][1]


def _dialog(
    rng: random.Random, frame: Box, answers: dict[str, str], tick: str | None, shown_while: Pairs
) -> tuple[Window, tuple[Move, ...], Pairs]:
    """A form, the moves that fill and send it, and what it then holds: whatever was not asked for stays empty."""
    names = [*answers, *rng.sample([name for name in WORDS["fields"] if name not in answers], 3 - len(answers))]
    ticks = [tick, rng.choice([other for other in WORDS["ticks"] if other != tick])] if tick else []
    rng.shuffle(names)
    rng.shuffle(ticks)
    left, top = frame.left + rng.randint(90, 140), frame.top + 44
    inputs = {
        name: Widget("field", name, Box(left, top + 46 * row, 210, 32), (("focus", name),))
        for row, name in enumerate(names)
    } | {
        name: Widget("tick", name, Box(frame.left + 40 + 170 * place, top + 140, 140, ROW))
        for place, name in enumerate(ticks)
    }
    buttons = [
        _button(rng, label, frame.left + 20 + 120 * place, frame.top + 230)
        for place, label in enumerate(rng.sample(WORDS["buttons"], 3))
    ]
    moves = []
    for name, word in answers.items():
        typing = Move(Action("type", text=word), f"Fill in {name}", ((name, word),))
        moves += [_click(inputs[name], (name, word)), typing]
    if tick:
        moves.append(_click(inputs[tick], (tick, "on")))
    button = rng.choice(buttons)
    wanted = (*((name, "on" if name == tick else answers.get(name, "")) for name in inputs), *button.sets)
    return _window(rng, frame, [*inputs.values(), *buttons], shown_while), (*moves, _click(button)), wanted


def _click(widget: Widget, *or_else: tuple[str, str]) -> Move:
    x, y = (round(pixels / side, 2) for pixels, side in zip(widget.box.centre, SIZES["medium"], strict=True))
    # In words first, so that a model learns to look before it aims.
    place = f"{('upper', 'middle', 'lower')[int(3 * y)]} {('left', 'centre', 'right')[int(3 * x)]}"
    return Move(Action("click", x, y), f"Click {widget.text}, at the {place}", (*widget.sets, *or_else))


def _button(rng: random.Random, label: str, left: int, top: int) -> Widget:
    return Widget("button", label, Box(left, top, 100, 40), (("pressed", label),), rng.choice(WORDS["colours"]))


def _frame(rng: random.Random, width: int, height: int, room: Box | None = None) -> Box:
    room = room or Box(8, 8, *(side - 16 for side in SIZES["medium"]))
    return Box(
        room.left + rng.randint(0, room.width - width), room.top + rng.randint(0, room.height - height), width, height
    )


def _window(rng: random.Random, frame: Box, widgets: list[Widget], shown_while: Pairs) -> Window:
    return Window(
        rng.choice(WORDS["titles"]),
        frame,
        tuple(widgets),
        shown_while,
        rng.choice(WORDS["colours"]),
        rng.choice(WORDS["papers"]),
    )


def _scene(rng: random.Random, *windows: Window) -> Scene:
    return Scene(SIZES["medium"], rng.choice(WORDS["wallpapers"]), windows)
