# Generated problems: a wording, and the Python expression that solves it. {a}, {b}, {c}, {k}, {m} and {n} are numbers.

things: [apples, books, bricks, coins, eggs, nails, pens, seeds, shells, stamps, tiles, toys]
names: [Ada, Ben, Chen, Dev, Eva, Femi, Hana, Ivan, Lena, Omar, Rosa, Tom]

levels:
  # One operation. {a} is always a multiple of {b}, so that only the words tell which operation it is.
  easy:
    - wording: "{name} has {a} {things} and buys {b} more. How many are there now?"
      solution: "{a} + {b}"
    - wording: "{name} finds {b} {things}, then another {a}. What is the total?"
      solution: "{b} + {a}"
    - wording: "One box holds {a} {things} and another holds {b}. How many is that altogether?"
      solution: "{a} + {b}"
    - wording: "{name} has {a} {things} and loses {b}. How many are left?"
      solution: "{a} - {b}"
    - wording: "{name} sells {b} out of {a} {things}. How many remain?"
      solution: "{a} - {b}"
    - wording: "{name} needs {a} {things} and has {b}. How many are missing?"
      solution: "{a} - {b}"
    - wording: "{name} has {b} crates of {a} {things} each. How many {things} is that?"
      solution: "{b} * {a}"
    - wording: "A mill makes {a} {things} a day for {b} days. How many does it make?"
      solution: "{a} * {b}"
    - wording: "{name} has {a} {things}. A shop has {b} times as many. How many has the shop?"
      solution: "{a} * {b}"
    - wording: "{name} shares {a} {things} equally among {b} people. How many does each get?"
      solution: "{a} // {b}"
    - wording: "{name} splits {a} {things} into piles of {b}. How many piles are there?"
      solution: "{a} // {b}"
    - wording: "{b} shops divide {a} {things} evenly. How many go to one shop?"
      solution: "{a} // {b}"

  # Several steps. Some numbers are not needed.
  medium:
    - wording: >-
        {name} buys {b} crates of {c} {things} at {m} cents apiece, and pays {a} cents for delivery by {n} vans. What is
        the bill, in cents?
      solution: "{b} * {c} * {m} + {a}"
    - wording: >-
        A mill makes {a} {things} a day for {m} days, then {b} fewer a day for {n} days. It packs them all in boxes of
        {c}. How many {things} are left over once every possible box is full?
      solution: "({a} * {m} + ({a} - {b}) * {n}) % {c}"
    - wording: >-
        Each of {b} shops orders {a} {things}, and {n} of the shops then cancel. A lorry carries {c} {things}. How many
        lorries are needed to carry the remaining orders at once?
      solution: "-(-({b} - {n}) * {a} // {c})"
    - wording: >-
        {name}, aged {m}, has {a} {things}. A museum has {b} more than {n} times as many, and a warehouse has {c} times
        as many as {name} and the museum together. How many more has the warehouse than the museum?
      solution: "{c} * ({a} + {n} * {a} + {b}) - ({n} * {a} + {b})"
    - wording: >-
        A field is {a} m long and {b} m wide. A path {k} m wide runs all round it, just inside its edge. Turf for the
        rest costs {m} cents a square metre. What does the turf cost, in cents?
      solution: "({a} - 2 * {k}) * ({b} - 2 * {k}) * {m}"
    - wording: >-
        {name} saves {a} cents in the first week, and each week after that {m} cents more than the week before. How many
        cents has {name} saved in all after {b} weeks?
      solution: "sum({a} + {m} * week for week in range({b}))"
    - wording: >-
        A store has {b} racks of {a} {things}. It sells {m}% of them, rounded down, and then {n}% of the rest, rounded
        down. How many are left?
      solution: "(rest := {b} * {a} - {b} * {a} * {m} // 100) - rest * {n} // 100"
    - wording: >-
        A worker sorts {b} {things} an hour, and a machine sorts {a}. {m} workers and {k} machines sort for {c} hours,
        but one machine is out of use for {n} of those hours. How many {things} are sorted?
      solution: "({m} * {b} + {k} * {a}) * {c} - {n} * {a}"

  # A short program, or an idea.
  hard:
    - wording: "How many integers from 1 to {a} are divisible by exactly one of {k}, {m} and {b}?"
      solution: "sum([x % {k}, x % {m}, x % {b}].count(0) == 1 for x in range(1, {a} + 1))"
    - wording: "Find the remainder when {b}^({c}^{m}) + {n}! is divided by {a}."
      solution: "(pow({b}, {c} ** {m}, {a}) + math.factorial({n})) % {a}"
    - wording: >-
        A path from (0, 0) to ({m} + {k}, {n}) takes unit steps right or up. How many such paths avoid the point ({k},
        {k})? Give the remainder on division by {a}.
      solution: "(math.comb({m} + {k} + {n}, {n}) - math.comb(2 * {k}, {k}) * math.comb({m} + {n} - {k}, {m})) % {a}"
    - wording: >-
        In how many ways can {a} cents be paid with coins of {b}, {c} and 1 cents, if no more than {m} coins of 1 cent
        are used? Only the number of each kind of coin matters.
      solution: "sum(({a} - {b} * x - z) % {c} == 0 for z in range({m} + 1) for x in range(({a} - z) // {b} + 1))"
    - wording: >-
        How many points with integer coordinates lie strictly inside the ellipse {k}x^2 + {m}y^2 = {a}, and on neither
        axis?
      solution: >-
        4 * sum(math.isqrt(({a} - 1 - {m} * y * y) // {k}) for y in range(1, math.isqrt(({a} - 1) // {m}) + 1))
    - wording: >-
        How many fractions in lowest terms lie strictly between 1/{m} and 1/{k} and have a denominator of at most {b}?
      solution: >-
        sum(math.gcd(p, q) == 1 for q in range(1, {b} + 1) for p in range(q // {m} + 1, (q - 1) // {k} + 1))
    - wording: >-
        Write the number of ways to choose {m} of {b} {things}, all different, in base {k}. What is the sum of its
        digits, written in base ten?
      solution: "sum(math.comb({b}, {m}) // {k} ** place % {k} for place in range({b}))"
    - wording: >-
        {m} fair dice each have faces numbered 1 to {k}. In how many of the possible rolls is the total exactly {n} more
        than the least possible? Give the remainder on division by {a}.
      solution: >-
        sum((-1) ** j * math.comb({m}, j) * math.comb({n} - {k} * j + {m} - 1, {m} - 1) for j in range(min({m}, {n} //
        {k}) + 1)) % {a}
