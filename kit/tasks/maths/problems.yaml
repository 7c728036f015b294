# Generated problems. {a}, {b}, {c}, {k}, {m} and {n} stand for numbers. A solution is Python whose last line is the
# answer. The expert writes the plan, and then calls the solution.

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
      plan: The goods cost crates times items times price. Delivery is added once, however many vans there are.
      solution: |-
        goods = {b} * {c} * {m}
        goods + {a}
    - wording: >-
        A mill makes {a} {things} a day for {m} days, then {b} fewer a day for {n} days. It packs them all in boxes of
        {c}. How many {things} are left over once every possible box is full?
      plan: Add up the two periods. What is left over is the remainder on division by the size of a box.
      solution: |-
        made = {a} * {m} + ({a} - {b}) * {n}
        made % {c}
    - wording: >-
        Each of {b} shops orders {a} {things}, and {n} of the shops then cancel. A lorry carries {c} {things}. How many
        lorries are needed to carry the remaining orders at once?
      plan: Count what the remaining shops order, divide by a lorry's load, and round up.
      solution: |-
        ordered = ({b} - {n}) * {a}
        math.ceil(ordered / {c})
    - wording: >-
        {name}, aged {m}, has {a} {things}. A museum has {b} more than {n} times as many, and a warehouse has {c} times
        as many as {name} and the museum together. How many more has the warehouse than the museum?
      plan: The age does not matter. First the museum, then the warehouse, then their difference.
      solution: |-
        own = {a}
        museum = {n} * own + {b}
        warehouse = {c} * (own + museum)
        warehouse - museum
    - wording: >-
        A field is {a} m long and {b} m wide. A path {k} m wide runs all round it, just inside its edge. Turf for the
        rest costs {m} cents a square metre. What does the turf cost, in cents?
      plan: The path takes its width off both ends of each side. Turf covers the rectangle that is left.
      solution: |-
        length = {a} - 2 * {k}
        width = {b} - 2 * {k}
        length * width * {m}
    - wording: >-
        {name} saves {a} cents in the first week, and each week after that {m} cents more than the week before. How many
        cents has {name} saved in all after {b} weeks?
      plan: Add up the weeks. The first has no increase, so they count from 0.
      solution: |-
        sum({a} + {m} * week for week in range({b}))
    - wording: >-
        A store has {b} racks of {a} {things}. It sells {m}% of them, rounded down, and then {n}% of the rest, rounded
        down. How many are left?
      plan: Take off each sale in turn, rounding what is sold down.
      solution: |-
        stock = {b} * {a}
        stock -= stock * {m} // 100
        stock -= stock * {n} // 100
        stock
    - wording: >-
        A worker sorts {b} {things} an hour, and a machine sorts {a}. {m} workers and {k} machines sort for {c} hours,
        but one machine is out of use for {n} of those hours. How many {things} are sorted?
      plan: Count as if everything ran for the whole time, then take off what the idle machine missed.
      solution: |-
        hourly = {m} * {b} + {k} * {a}
        missed = {n} * {a}
        hourly * {c} - missed

  # A short program, or an idea.
  hard:
    - wording: "How many integers from 1 to {a} are divisible by exactly one of {k}, {m} and {b}?"
      plan: Try every integer, and count those with exactly one remainder of 0.
      solution: "sum([x % {k}, x % {m}, x % {b}].count(0) == 1 for x in range(1, {a} + 1))"
    - wording: "Find the remainder when {b}^({c}^{m}) + {n}! is divided by {a}."
      plan: The power is too large to write out, so take it modulo the divisor.
      solution: "(pow({b}, {c} ** {m}, {a}) + math.factorial({n})) % {a}"
    - wording: >-
        A path from (0, 0) to ({m} + {k}, {n}) takes unit steps right or up. How many such paths avoid the point ({k},
        {k})? Give the remainder on division by {a}.
      plan: Count all paths, and take away those that reach the point and go on from it.
      solution: |-
        every = math.comb({m} + {k} + {n}, {n})
        through = math.comb(2 * {k}, {k}) * math.comb({m} + {n} - {k}, {m})
        (every - through) % {a}
    - wording: >-
        In how many ways can {a} cents be paid with coins of {b}, {c} and 1 cents, if no more than {m} coins of 1 cent
        are used? Only the number of each kind of coin matters.
      plan: Try each number z of 1-cent coins and x of the first coin. The rest must be a multiple of the second.
      solution: "sum(({a} - {b} * x - z) % {c} == 0 for z in range({m} + 1) for x in range(({a} - z) // {b} + 1))"
    - wording: >-
        How many points with integer coordinates lie strictly inside the ellipse {k}x^2 + {m}y^2 = {a}, and on neither
        axis?
      plan: "Count one quadrant: for each y, the x from 1 up to the largest that fits. The other three are alike."
      solution: |-
        inside = {a} - 1
        rows = range(1, math.isqrt(inside // {m}) + 1)
        4 * sum(math.isqrt((inside - {m} * y * y) // {k}) for y in rows)
    - wording: >-
        How many fractions in lowest terms lie strictly between 1/{m} and 1/{k} and have a denominator of at most {b}?
      plan: For each denominator q, try the numerators p between the bounds, and count those with no factor in common.
      solution: >-
        sum(math.gcd(p, q) == 1 for q in range(1, {b} + 1) for p in range(q // {m} + 1, (q - 1) // {k} + 1))
    - wording: >-
        Write the number of ways to choose {m} of {b} {things}, all different, in base {k}. What is the sum of its
        digits, written in base ten?
      plan: Compute the binomial coefficient, and take its digits off one at a time.
      solution: |-
        ways, total = math.comb({b}, {m}), 0
        while ways:
            ways, digit = divmod(ways, {k})
            total += digit
        total
    - wording: >-
        {m} fair dice each have faces numbered 1 to {k}. In how many of the possible rolls is the total exactly {n} more
        than the least possible? Give the remainder on division by {a}.
      plan: Share the excess among the dice, by inclusion and exclusion over the j dice that pass their highest face.
      solution: |-
        ways = 0
        for j in range(min({m}, {n} // {k}) + 1):
            ways += (-1) ** j * math.comb({m}, j) * math.comb({n} - {k} * j + {m} - 1, {m} - 1)
        ways % {a}
