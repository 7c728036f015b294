import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from kit.core.errors import KitError
from kit.rewards import math_answer, worker

CASES = [json.loads(line) for line in (Path(__file__).parents[1] / "cases/math.jsonl").read_text("utf-8").splitlines()]


def pairs(table):
    return [tuple(pair.strip().split(" | ")) for line in table.strip().splitlines() for pair in line.split(" ;; ")]


EQUAL = pairs(r"""
    x = 9 | 9 ;; 9 | x=9 ;; x = 2 + 3 = 5 | 5 ;; 2 + 3 = 5 | 5 ;; 9 = x | x = 9 ;; y - 2x = 1 | y = 2x + 1
    1{,}000 | 1000 ;; 10,\!000 | 10000 ;; 1\,000 | 1,000 ;; 007 | 7 ;; 5.0 | 5 ;; .5 | 1/2 ;; -\dfrac12 | -0.5
    2\frac{1}{2} | 2.5 ;; 2 1/2 | \frac52 ;; 3 \times 10^{-7} | 3e-07 ;; 0.\overline{3} | \frac13 ;; 2^{10} | 1024
    50\% | 0.5 ;; 50 | 50\% ;; 90^\circ | 90 ;; 5 \text{ cm}^2 | 5 ;; 18 dollars | \$18.00 ;; 1.5 million | 1500000
    \textbf{12} | 12 ;; \text{(B)} | B ;; \text{Evelyn} | evelyn ;; 4:30 \text{ p.m.} | 4:30 PM ;; 52_{8} | 52_8
    1 \pm \sqrt{2} | 1-\sqrt2, 1+\sqrt2 ;; x = 2 \text{ or } x = 3 | 3, 2 ;; y=2, x=1 | x=1, y=2 ;; 1, 2 | (1,2)
    \left(0.5, 2\right) | (\frac12,2) ;; (x, y) = (2, 1) | (2,1) ;; x \in [1, 2) | [1,2) ;; x > 2 | (2,\infty)
    (3,\infty)\cup(-\infty,2) | (-\infty,2)\cup(3,\infty) ;; 2 < x | x > 2 ;; \varnothing | \emptyset
    (x+1)^2 | x^2+2x+1 ;; 0.5x | \frac{x}{2} ;; 2^{0.5} | √2 ;; \frac{1}{\sqrt2} | \frac{\sqrt2}{2} ;; 2*pi | 2π
    (1+i)^2 | 2i ;; \ln 8 | 3\ln 2 ;; 2(3) | 6 ;; \sqrt{3+2\sqrt2} | 1+\sqrt2 ;; \binom{5}{2} | 10 ;; f(x)=x^2 | x^2
    \begin{pmatrix}0.5 & 1 \\ 2 & 3\end{pmatrix} | \begin{bmatrix}\frac12&1\\2&3\end{bmatrix} ;; x + 0.5 | x+1/2
    2\sqrt{3}\text{ cm} | \sqrt{12} ;; 3 + 0.5 | 3.5 ;; \frac{1.5}{\pi} | \frac{3}{2\pi} ;; 12th | 12
    9 | 9 (apples) ;; 9 pieces | 9 (pieces of candy) ;; 3, 5 | 3 (ft); 5 (ft) ;; -1/3 | -(1/3) ;; 2x | 2 (x)
""")
UNEQUAL = pairs(r"""
    x + y = 9 | x - y = 9 ;; y = 9 | x = 9 ;; x + 1 = 9 | 9 ;; 3 = 9 | 9 ;; x = x | y = 2x ;; x \ne 9 | 9 ;; x > 9 | 9
    57, 58 | 58 ;; 57 58 | 115 ;; 5 7 | 57 ;; 2(3) | 5 ;; 5 or more | 5 ;; \text{not } 5 | 5 ;; 5 \text{ or 6} | 5
    \pm 3 | 3 ;; 3 | \pm 3 ;; 1 + \sqrt2 | 1 \pm \sqrt2 ;; 5 million | 5 ;; 5 \text{ cm} | 5 \text{ m} ;; 5x | 5
    0.333333333333333333 | \frac13 ;; 3.14159265358979323846264 | \pi ;; 10^{-40} | 2 \cdot 10^{-40} ;; 0.5\% | 50\%
    10^{-40}\pi | 0 ;; 2^{200}+1 | 2^{200} ;; 9007199254740993 | 9007199254740992 ;; \frac10 | \frac20 ;; -5 | 5
    \{1, 2\} | (1, 2) ;; 2, 1 | (1,2) ;; [1, 2] | (1, 2) ;; (1,2,3) | (1,2) ;; x \ge 2 | x > 2 ;; x=2, y=1 | x=1, y=2
    listen | silent ;; 52_9 | 52_8 ;; 4:30 am | 4:30 pm ;; |x| | x ;; R | r ;; -\infty | \infty ;; 1,5 | 15
    5 \text{ apples or } 6 \text{ pears} | 5 ;; 1 + | 1 ;; 2024-01-02 | 2021 ;; 10^{10^{10}} | 1
    8 | 9 (apples) ;; 5 \text{ m} | 5 (cm) ;; 5, 3 | 3 (ft); 5 (ft) ;; 3 | 3; 5 ;; 2 | 2 (x) ;; 5 (or six) | 5
    f' | f ;; 2 (ab) | 2
""")


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["why"])
def test_cases(case):
    assert math_answer(completions=[case["completion"]], answer=[case["answer"]]) == [case["reward"]]


@pytest.mark.parametrize(("guess", "gold", "reward"), [(*p, 1) for p in EQUAL] + [(*p, 0) for p in UNEQUAL])
def test_equality_is_exact_and_blind_to_notation(guess, gold, reward):
    assert math_answer([rf"So $\boxed{{{guess}}}$."], [gold]) == [reward]


@pytest.mark.parametrize(
    ("reply", "reward"),
    [
        ("<answer> 72 </answer> The answer is above.", 1),
        ("48 + 24\n#### 72", 1),
        ("#### Step 1\nAdd.\n#### Final Answer\n72", 1),
        ("**Final answer:** $72$.", 1),
        ("The answer is 72. I checked it 3 times.", 1),
        ("The answer is 72 clips, because 48 + 24 = 72", 1),
        ("Answer:\n\\[\n72\n\\]", 1),
        (r"\boxed{72}, so \boxed{72}", 1),
        (r"\boxed{\boxed{72}}", 1),
        (r"Answer: 3. No: \fbox{72}", 1),
        (r"\boxed{7} \boxed{2}", 0),
        (r"\boxed{71} or \boxed{72}", 0),
        (r"\boxed{72} but really \boxed{7", 0),
        (r"\boxed{} Answer: 72", 0),
        (r"\boxed{72}</think>", 0),
        (r"<think>\boxed{72}", 0),
        ("<answer>72", 0),
        ("Answer: 72 or 73", 0),
        ("Answer: 72. Or maybe 73.", 0),
        ("She sold 72", 0),
    ],
)
def test_only_the_final_answer_counts(reply, reward):
    assert math_answer([reply], [72]) == [reward]


def test_a_gold_with_no_answer_in_it_scores_nothing():
    prose = "She sold half as many in May, and then the total is 72"
    assert math_answer([r"\boxed{72}"] * 4, [None, " ", prose, ["71", "72"]]) == [None, None, None, 1]


def test_threads_get_their_own_verdicts_while_one_answer_explodes():
    guesses = ["(10^{9})!", *(rf"\sqrt{{{n * n}}}" for n in range(1, 9))]
    with ThreadPoolExecutor(4) as pool:
        scores = list(pool.map(lambda guess: math_answer([rf"\boxed{{{guess}}}"], [4])[0], guesses))
    assert scores == [0, 0, 0, 0, 1, 0, 0, 0, 0]


def test_a_stuck_worker_is_killed_and_replaced(monkeypatch):
    checker = worker._worker
    assert checker.ask("x+x", "2x")
    stuck = psutil.Process(checker._process.pid)
    stuck.suspend()
    with monkeypatch.context() as patch:
        patch.setattr(worker, "KILL_SECONDS", 0.1)
        assert not checker.ask("x+x", "2x")
    assert not stuck.is_running()
    assert [checker.ask("x", "y"), checker.ask("y+y", "2y")] == [False, True]


def test_a_worker_that_cannot_start_is_an_error_and_no_wrong_answer(monkeypatch, tmp_path):
    (tmp_path / "math_verify.py").write_text("raise ImportError")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(KitError, match="did not start"):
        worker.Worker().ask("x", "x")


def test_500_ordinary_answers_take_seconds():
    def cpu():
        return time.process_time() + psutil.Process(worker._worker._process.pid).cpu_times().user

    forms = [("{n}", "{n}.0"), (r"\frac{{{n}}}{{4}}", "{n}/4"), (r"\sqrt{{{m}}}", r"2\sqrt{{{n}}}"), ("x+{n}", "x-{n}")]
    rows = [[side.format(n=n, m=4 * n) for side in form] for n in range(1, 126) for form in forms]
    worker.equivalent("a+a", "2a")
    start = cpu()
    scores = math_answer([rf"\boxed{{{guess}}}" for guess, _ in rows], [gold for _, gold in rows])
    assert cpu() - start < 15
    assert scores == [1, 1, 1, 0] * 125
