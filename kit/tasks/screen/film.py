"""An episode as a strip of its screenshots, with each click marked."""

import io
import math
import textwrap
from collections.abc import Mapping
from typing import Any

from PIL import Image, ImageDraw

from kit.core import KitError
from kit.tasks.screen.actions import read_reply
from kit.tasks.screen.scene import INK, PAPER, font

FRAME_WIDTH, COLUMNS, GAP, LINE = 320, 4, 10, 18
MARK = "#ff1f6b"


def filmstrip(episode: Mapping[str, Any]) -> Image.Image:
    """`episode` is a record, such as `run.episodes("trained")[0]`."""
    frames = [_frame(number, turn) for number, turn in enumerate(episode["turns"], 1)]
    if not frames:
        raise KitError(f"This episode has no turn to show: {episode['lost']}. Choose another.")
    columns, height = min(COLUMNS, len(frames)), max(frame.height for frame in frames) + GAP
    outcome = "Not scored" if episode.get("lost") else "Success" if episode["success"] else "Failure"
    title = textwrap.wrap(f"{episode['row']['name']} ({outcome}, reward {episode['reward']:+.2f})", 44 * columns)
    top = 2 * GAP + LINE * len(title)
    size = GAP + columns * (FRAME_WIDTH + GAP), top + height * math.ceil(len(frames) / columns)
    strip = Image.new("RGB", size, PAPER)
    ImageDraw.Draw(strip).multiline_text((GAP, GAP), "\n".join(title), INK, font(14))
    for number, frame in enumerate(frames):
        row, column = divmod(number, columns)
        strip.paste(frame, (GAP + column * (FRAME_WIDTH + GAP), top + row * height))
    return strip


def _frame(number: int, turn: Mapping[str, Any]) -> Image.Image:
    source = turn["observation"][0]["content"][0]["image"]
    with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as screen:
        height = round(screen.height * FRAME_WIDTH / screen.width)
        frame = Image.new("RGB", (FRAME_WIDTH, height + LINE + 4), PAPER)
        frame.paste(screen.convert("RGB").resize((FRAME_WIDTH, height), Image.Resampling.LANCZOS))
    draw, action = ImageDraw.Draw(frame), read_reply(turn["reply"])
    if action and action.x is not None:
        x, y = action.pixel(FRAME_WIDTH, height)
        for radius, colour, width in ((13, PAPER, 7), (11, MARK, 3), (2, MARK, 3)):
            draw.ellipse((x - radius, y - radius, x + radius, y + radius), outline=colour, width=width)
    draw.text((0, height + 4), f"{number}. {action or 'No action could be read'}", INK, font(13))
    return frame
