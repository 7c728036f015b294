# The programs of the medium and hard levels: two files of two functions, with three faults or more in each function.
# «right¦wrong¦wrong» marks a place that can be broken. `arguments` says how each function's tests draw its arguments.
# A docstring must say enough to tell the right code from each fault, and no fault may loop for ever.

# Inputs that several functions take. `draw` in programs.py says what each form means.
inputs:
  - &n {between: [1, 20]}
  - &digit {between: [0, 9]}
  - &goals {between: [0, 3]}
  - &node {between: [0, 4]}
  - &flag {one_of: [true, false]}
  - &letter {one_of: [a, b, c]}
  - &name {one_of: [fig, oak, rye, tea]}
  - &numbers {list: *n}
  - &some {list: *n, length: [1, 6]}
  - &sorted {sorted: {list: *digit}}
  - &year {one_of: [1800, 1900, 1999, 2000, 2023, 2024, 2028, 2100, 2200, 2400, 2600]}
  - &time {join: {record: [{one_of: ["00", "01", "09", "11", "12", "12", "13", "23"]}, {one_of: ["00", "05", "30",
      "59"]}]}, with: ":"}
  - &span {one_of: [[0, 1], [0, 2], [0, 5], [1, 2], [1, 3], [1, 6], [2, 3], [2, 4], [2, 7], [3, 4], [3, 5], [3, 8], [4,
      5], [4, 6], [4, 9], [5, 6], [5, 7], [5, 10], [6, 7], [6, 8], [6, 11]]}
  - &edge {one_of: [[0, 1], [0, 2], [0, 3], [0, 4], [1, 0], [1, 2], [1, 3], [1, 4], [2, 0], [2, 1], [2, 3], [2, 4], [3,
      0], [3, 1], [3, 2], [3, 4], [4, 0], [4, 1], [4, 2], [4, 3]]}
  - &edges {list: *edge}
  - &sentence {join: {list: {one_of: [the, The, cat, "cat,", sat, "sat.", a, Dog]}}, with: " "}
  - &path {join: {list: {one_of: [a, a, b, c, "..", "..", ".", ""]}, length: [1, 7]}, with: "/"}
  - &version {join: {record: [{one_of: ["", v]}, {join: {list: {one_of: [1, 2, 9, 10]}, length: [1, 3]}, with: "."}]}}
  - &grid {list: {list: *digit, length: [2, 2]}, length: [2, 2]}
  - &board {list: {list: {between: [0, 1]}, length: [3, 3]}, length: [3, 3]}
  - &stock {dict: {list: {record: [*name, {between: [1, 5]}]}, length: [0, 4]}}
  - &matches {list: {record: [{one_of: [fig, oak]}, {one_of: [rye, tea]}, *goals, *goals]}, length: [0, 3]}

train:
  - name: basket
    files:
      prices.py: |
        def line_total(price, quantity):
            """Price times quantity, with every fifth item free."""
            free = «quantity // 5¦quantity % 5¦quantity // 4»
            return price * «(quantity - free)¦quantity - free»


        def discounted(amount, percent):
            """The amount less a discount, which is rounded down and never exceeds 100."""
            discount = «amount * percent // 100¦amount // 100 * percent»
            return amount - «min(discount, 100)¦max(discount, 100)¦discount»
      main.py: |
        from prices import discounted, line_total


        def shipping(amount, express):
            """Shipping costs 5, or nothing from an amount of 50 up. Express always adds 10."""
            cost = 0 if amount «>=¦<=» 50 else 5
            if «express¦express and cost»:
                cost «+=¦=» 10
            return cost


        def checkout(lines, percent):
            """The sum of all [price, quantity] lines, discounted once."""
            total = 0
            for «price, quantity¦quantity, price» in lines:
                total «+=¦=» line_total(price, quantity)
            return discounted(«total, percent¦percent, total»)
    arguments:
      line_total: [*n, *n]
      discounted: [{between: [50, 900]}, {between: [1, 60]}]
      shipping: [{between: [44, 56]}, *flag]
      checkout: [{list: {record: [*n, *n]}}, {between: [0, 50]}]

  - name: statistics
    files:
      centre.py: |
        def mean(values):
            """The arithmetic mean of a list that is not empty."""
            total = «0¦1»
            for value in «values¦values[1:]»:
                total += value
            return total «/¦//» len(values)


        def median(values):
            """The middle value, or the mean of the two middle ones."""
            ranked = «sorted(values)¦list(values)»
            middle = len(ranked) // 2
            if len(ranked) % 2 «==¦!=» 1:
                return ranked[middle]
            return (ranked[«middle - 1¦middle»] + ranked[middle]) / 2
      main.py: |
        from centre import mean


        def variance(values):
            """The sample variance of two or more values."""
            centre = mean(values)
            squares = [(value «-¦+» centre) «**¦*» 2 for value in values]
            return sum(squares) / «(len(values) - 1)¦len(values)»


        def moving_average(values, width):
            """The mean of each run of `width` neighbours, from left to right."""
            starts = range(«len(values) - width + 1¦len(values) - width¦len(values)»)
            return [mean(values[start : «start + width¦start + width + 1»]) for start in starts]
    arguments:
      mean: [*some]
      median: [*some]
      variance: [{list: *n, length: [2, 6]}]
      moving_average: [*numbers, {between: [1, 3]}]

  - name: calendar
    files:
      months.py: |
        def is_leap(year):
            """Every fourth year, except for centuries that 400 does not divide."""
            if year % «400¦200» == 0:
                return True
            return year % 4 == 0 «and¦or» year % 100 «!=¦==» 0


        def month_length(year, month):
            """Days in a month, with January as 1."""
            if month == 2:
                return «29 if is_leap(year) else 28¦28 if is_leap(year) else 29¦28»
            return 30 if month in «(4, 6, 9, 11)¦(4, 6, 9)» else 31
      main.py: |
        from months import month_length


        def day_of_year(year, month, day):
            """The number of a day in its year. 1 January is day 1."""
            before = sum(month_length(year, «earlier¦month») for earlier in range(1, «month¦month + 1»))
            return before + «day¦day - 1»


        def next_day(year, month, day):
            """The following date, as [year, month, day]."""
            if day «<¦<=» month_length(year, month):
                return [year, month, day + 1]
            if month < 12:
                return [year, month + 1, «1¦0»]
            return [«year + 1¦year», 1, 1]
    arguments:
      is_leap: [*year]
      month_length: [*year, {one_of: [1, 2, 2, 2, 4, 6, 9, 11, 11, 12]}]
      day_of_year: [*year, {between: [1, 12]}, {between: [1, 28]}]
      next_day: [*year, {one_of: [1, 4, 11, 12, 12]}, {between: [29, 31]}]

  - name: run lengths
    files:
      runs.py: |
        def runs(text):
            """Each run of equal characters, as [character, length]."""
            found = []
            for character in text:
                if found and found[«-1¦0»][0] == character:
                    found[-1][1] «+= 1¦= 2»
                else:
                    found.append([character, «1¦0»])
            return found


        def expand(pairs):
            """The text that these [character, length] runs stand for."""
            text = ""
            for character, length in «pairs¦sorted(pairs)»:
                text «+=¦=» character * «length¦(length - 1)»
            return text
      main.py: |
        from runs import runs


        def encode(text):
            """Write "aaab" as "3ab": the length before the character, and no length of 1."""
            pieces = []
            for character, length in runs(text):
                prefix = str(length) if length > «1¦0¦2» else ""
                pieces.append(«prefix + character¦character + prefix»)
            return "".join(pieces)


        def longest_run(text):
            """The character of the longest run. The earliest wins a tie."""
            best, most = None, «0¦1»
            for character, length in runs(text):
                if length «>¦>=» most:
                    «best, most = character, length¦best = character»
            return best
    arguments:
      runs: [{text: aab, length: [0, 8]}]
      expand: [{list: {record: [*letter, {between: [1, 4]}]}}]
      encode: [{text: aab, length: [0, 8]}]
      longest_run: [{text: aabc, length: [1, 8]}]

  - name: intervals
    files:
      spans.py: |
        def overlaps(a, b):
            """Whether two [start, end] spans share more than an end point."""
            return a[0] «<¦<=» b[1] «and¦or» b[0] < «a[1]¦a[0]»


        def merge(spans):
            """Join the spans that overlap or touch, and give them in order."""
            merged = []
            for start, end in «sorted(spans)¦spans»:
                if merged and start «<=¦<» merged[-1][1]:
                    merged[-1][1] = «max(merged[-1][1], end)¦end»
                else:
                    merged.append([start, end])
            return merged
      main.py: |
        from spans import merge


        def covered(spans):
            """The length that the spans cover, with overlaps counted once. [2, 5] has length 3."""
            total = 0
            for start, end in «merge(spans)¦spans»:
                total += «end - start¦end - start + 1¦end»
            return total


        def gaps(spans):
            """The uncovered stretches between the spans, as [start, end]."""
            merged = «merge(spans)¦sorted(spans)»
            return [[left[«1¦0»], right[0]] for left, right in zip(merged, «merged[1:]¦merged»)]
    arguments:
      overlaps: [*span, *span]
      merge: [{list: *span, length: [0, 4]}]
      covered: [{list: *span, length: [0, 4]}]
      gaps: [{list: *span, length: [0, 4]}]

  - name: word counts
    files:
      tokens.py: |
        def words(text):
            """The words in lower case, with no commas or full stops at their ends."""
            return [word.«strip(",.")¦strip(",")¦lstrip(",.")» for word in «text.lower()¦text».split()]


        def counts(items):
            """How often each item occurs."""
            seen = {}
            for item in «items¦set(items)»:
                seen[item] = «seen.get(item, 0)¦seen.get(item, 1)¦seen[item]» + 1
            return seen
      main.py: |
        from tokens import counts, words


        def commonest(text, limit):
            """The `limit` most frequent words. Ties are in alphabetical order."""
            seen = counts(words(text))
            ranked = sorted(seen, key=lambda word: «(-seen[word], word)¦(seen[word], word)¦-seen[word]»)
            return ranked[«:limit¦limit:»]


        def unique_share(text):
            """The share of the distinct words that occur only once, or 0 for no words."""
            seen = counts(«words(text)¦text.split()»)
            if not seen:
                return 0
            once = [word for word in seen if seen[word] «==¦>=» 1]
            return len(once) / «len(seen)¦sum(seen.values())»
    arguments:
      words: [*sentence]
      counts: [{list: *name}]
      commonest: [*sentence, {between: [1, 3]}]
      unique_share: [*sentence]

  - name: matrices
    files:
      vectors.py: |
        def transpose(matrix):
            """Rows become columns."""
            width = «len(matrix[0])¦len(matrix[0]) - 1»
            return [[row[«column¦0»] for row in «matrix¦reversed(matrix)»] for column in range(width)]


        def dot(a, b):
            """The dot product of two vectors."""
            total = 0
            for index in range(«len(a)¦1, len(a)»):
                total += a[index] «*¦+» b[«index¦index - 1»]
            return total
      main.py: |
        from vectors import dot, transpose


        def multiply(a, b):
            """The matrix product of a and b, in that order."""
            columns = «transpose(b)¦b¦transpose(a)»
            return [[dot(row, column) «for column in columns] for row in a¦for row in a] for column in columns»]


        def rotate(matrix):
            """The matrix turned a quarter clockwise."""
            turned = [«row[::-1]¦row¦sorted(row)» for row in transpose(matrix)]
            return «turned¦turned[::-1]»
    arguments:
      transpose: [*grid]
      dot: [{list: *n, length: [3, 3]}, {list: *n, length: [3, 3]}]
      multiply: [*grid, *grid]
      rotate: [*grid]

  - name: bank
    files:
      charges.py: |
        def fee(amount):
            """One hundredth of the amount, rounded down, but at least 2 and at most 6."""
            share = amount «//¦/» 100
            return «max(2, min(6, share))¦min(2, max(6, share))¦max(2, share)»


        def interest(balance, percent):
            """A year's interest, rounded down. A debt earns none."""
        «    if balance < 0:
                return 0
        ¦»    return balance * «percent // 100¦(percent // 100)¦percent // 10»
      main.py: |
        from charges import interest


        def settle(balance, changes):
            """Apply the changes in order, skipping any that would take the balance below zero."""
            for change in changes:
                if balance «+¦-» change «<¦<=» 0:
                    «continue¦break»
                balance += change
            return balance


        def grow(balance, percent, years):
            """The balance after some years of compound interest."""
            for _ in range(«years¦years + 1¦1, years»):
                balance «+=¦=» interest(balance, percent)
            return balance
    arguments:
      fee: [{between: [50, 900]}]
      interest: [{between: [-300, 900]}, {between: [1, 9]}]
      settle: [{between: [0, 9]}, {list: {between: [-6, 5]}}]
      grow: [{between: [100, 900]}, {between: [1, 9]}, {between: [0, 4]}]

  - name: searching
    files:
      bounds.py: |
        def lower_bound(values, target):
            """The first index of a sorted list whose value is at least the target, or else its length."""
            low, high = «0¦1», «len(values)¦len(values) - 1»
            while low < high:
                middle = (low + high) // 2
                if values[middle] «<¦<=» target:
                    low = middle + 1
                else:
                    high = middle
            return low


        def upper_bound(values, target):
            """The first index of a sorted list whose value is above the target, or else its length."""
            for index, value in enumerate(values):
                if value «>¦>=» target:
                    return «index¦value»
            return «len(values)¦-1»
      main.py: |
        from bounds import lower_bound, upper_bound


        def count_between(values, low, high):
            """How many of the sorted values lie from low to high, both included."""
            first = «lower_bound¦upper_bound»(values, low)
            after = «upper_bound¦lower_bound»(values, high)
            return «after - first¦after - first + 1»


        def insert(values, item):
            """The sorted list with the item added in its place, unless it is there already."""
        «    if item in values:
                return values
        ¦»    place = lower_bound(values, item)
            return values[:place] + [«item¦place»] + values[«place¦place + 1» :]
    arguments:
      lower_bound: [*sorted, *digit]
      upper_bound: [*sorted, *digit]
      count_between: [*sorted, {between: [0, 4]}, {between: [4, 9]}]
      insert: [*sorted, *digit]

  - name: ciphers
    files:
      alphabet.py: |
        def shift(character, places):
            """Move a letter along the alphabet, wrapping round and keeping its case. Others stay."""
            if not character.«isalpha¦islower»():
                return character
            base = «ord("A") if character.isupper() else ord("a")¦ord("a")»
            return chr(base + (ord(character) - base + places) % «26¦25»)


        def letters_only(text):
            """The letters of a text, in lower case."""
            kept = [character for character in text if character.«isalpha¦isalnum»()]
            return «""¦" "».join(kept)«.lower()¦»
      main.py: |
        from alphabet import shift


        def caesar(text, key, decode):
            """Shift every letter forwards by the key, or backwards to decode."""
            if «decode¦not decode»:
                key = «-key¦25 - key»
            return "".join(shift(character, key) for character in «text¦text.lower()»)


        def vigenere(text, key):
            """Shift each letter by the next letter of the repeating key, where "a" is 0."""
            result = ""
            for index, character in enumerate(«text¦text, 1»):
                letter = key[index «%¦//» len(key)]
                result += shift(character, «ord(letter) - ord("a")¦ord(letter)»)
            return result
    arguments:
      shift: [{one_of: [a, b, m, x, y, z, A, M, Z, " ", "!"]}, {between: [1, 25]}]
      letters_only: [{text: "abXY 1!", length: [0, 8]}]
      caesar: [{text: "abyzAZ ", length: [0, 8]}, {between: [1, 25]}, *flag]
      vigenere: [{text: abcxyz, length: [0, 8]}, {text: bcd, length: [2, 3]}]

  - name: primes
    files:
      divisors.py: |
        def is_prime(n):
            """Whether a whole number is prime."""
        «    if n < 2:
                return False
        ¦»    return «all¦any»(n % d for d in range(2, n) if d * d «<=¦<» n)


        def gcd(a, b):
            """The greatest common divisor of two positive numbers."""
            while «b¦b > 1»:
                «a, b = b, a % b¦a = b
                b = a % b»
            return «a¦b»
      main.py: |
        from divisors import gcd


        def factors(n):
            """The prime factors in rising order, with repeats."""
            found = []
            for d in range(«2¦3», «n + 1¦n»):
                «while¦if» n % d == 0:
                    found.append(d)
                    n //= d
            return found


        def reduce_fraction(top, bottom):
            """[top, bottom] in lowest terms, with the sign on top."""
            if bottom «<¦>» 0:
                top, bottom = «-top¦top», -bottom
            common = gcd(abs(top), abs(bottom))
            return [top // common, «bottom // common¦bottom»]
    arguments:
      is_prime: [{one_of: [-3, -1, 0, 1, 2, 3, 4, 6, 7, 9, 11, 15, 25, 29, 49]}]
      gcd: [{between: [1, 40]}, {between: [1, 40]}]
      factors: [{between: [2, 100]}]
      reduce_fraction: [{between: [1, 24]}, {one_of: [-12, -8, -3, 4, 6, 9]}]

  - name: stock
    files:
      shelf.py: |
        def add(stock, name, amount):
            """The stock with this amount more of an item, which may be new."""
            held = «stock.get(name, 0)¦stock[name]¦0»
            return «{**stock, name: held + amount}¦{name: held + amount, **stock}»


        def remove(stock, name, amount):
            """The stock with up to this amount less of an item. One that runs out is dropped."""
            left = stock.get(name, 0) «-¦+» amount
            rest = {key: held for key, held in stock.items() if key != name}
            if left «>¦>=¦!=» 0:
                rest[name] = left
            return rest
      main.py: |
        from shelf import add, remove


        def reorder(stock, minimum):
            """How many to buy of each item that is below the minimum, to bring it to twice that."""
            low = {name: held for name, held in stock.items() if held «<¦<=» minimum}
            return {name: «2 * minimum - held¦2 * (minimum - held)¦2 * minimum» for name, held in low.items()}


        def move(source, target, name):
            """Move all of an item between two stocks. Gives [source, target], unchanged if there is none."""
            if name not in «source¦target»:
                return [source, target]
            amount = source[name]
            return [«remove(source, name, amount)¦source», add(«target¦source», name, amount)]
    arguments:
      add: [*stock, *name, *n]
      remove: [*stock, *name, {between: [1, 4]}]
      reorder: [*stock, {between: [1, 4]}]
      move: [*stock, *stock, *name]

  - name: brackets
    files:
      nesting.py: |
        def depths(text):
            """How many round brackets are open after each character, never fewer than none."""
            depth, found = «0¦1», []
            for character in text:
                if character == "(":
                    depth += 1
                «elif character == ")"¦else»:
                    depth = «max(0, depth - 1)¦depth - 1»
                found.append(depth)
            return found


        def partner(character):
            """The opening bracket for a closing one of )]}, or None for any other character."""
            pairs = dict(zip(«")]}", "([{"¦"([{", ")]}"¦")]}", "[{("»))
            return «pairs.get(character)¦pairs[character]»
      main.py: |
        from nesting import depths, partner


        def balanced(text):
            """Whether a text made of brackets closes each one, in the right order."""
            stack = []
            for character in text:
                if partner(character) is None:
                    stack.append(character)
                elif «not stack or ¦»stack.pop(«¦0») != partner(character):
                    return False
            return «not stack¦True»


        def deepest(text):
            """The index at which the depth first reaches its greatest, or -1 if nothing is opened."""
            found = depths(text)
            if «"(" not in text¦")" not in text»:
                return -1
            return «found.index(max(found))¦max(found)¦found.index(found[-1])»
    arguments:
      depths: [{text: "(()a", length: [0, 8]}]
      partner: [{one_of: ["(", ")", "[", "]", "{", "}", a, b]}]
      balanced: [{join: {list: {one_of: ["()", "[]", "(", "]", "([])", "[()]", "([])", "(]", ")("]}, length: [0, 3]}}]
      deepest: [{text: "(()a", length: [0, 8]}]

  - name: clocks
    files:
      convert.py: |
        def to_minutes(clock):
            """Minutes since midnight of a time such as "07:05"."""
            «hours, minutes¦minutes, hours» = clock.split(":")
            return «int(hours) * 60¦int(hours * 60)¦int(hours) * 100» + int(minutes)


        def to_clock(minutes):
            """A time such as "07:05" for minutes since midnight, wrapping round at 24 hours."""
            hours, rest = divmod(minutes, 60)
            return f"{«hours % 24¦hours¦hours % 12»:02}:{«rest:02¦rest»}"
      main.py: |
        from convert import to_minutes


        def duration(start, end):
            """Minutes from one time to another, which may be on the next day."""
            minutes = «to_minutes(end) - to_minutes(start)¦to_minutes(start) - to_minutes(end)»
            if minutes < 0:
                minutes «+= 24 * 60¦+= 12 * 60¦= -minutes»
            return minutes


        def twelve_hour(clock):
            """Write "00:30" as "12:30 am", and "13:05" as "1:05 pm"."""
            hours, minutes = divmod(to_minutes(clock), 60)
            half = "am" if hours «<¦<=¦>» 12 else "pm"
            return f"{«hours % 12 or 12¦hours % 12»}:{minutes:02} {half}"
    arguments:
      to_minutes: [*time]
      to_clock: [{between: [0, 3000]}]
      duration: [*time, *time]
      twelve_hour: [*time]

  - name: payroll
    files:
      hours.py: |
        def overtime(days):
            """The hours worked beyond 8 on each day, added up. A short day takes nothing away."""
            extra = [«max(hours - 8, 0)¦hours - 8¦max(8 - hours, 0)» for hours in days]
            return «sum¦len»(extra)


        def night_hours(hours):
            """How many of these hours are 22 or later, or before 6."""
            late = [hour for hour in hours if hour «>=¦>» 22 «or¦and» hour «<¦<=» 6]
            return len(late)
      main.py: |
        from hours import overtime


        def gross_pay(days, rate):
            """Each hour earns the rate, and an overtime hour earns double."""
            extra = overtime(days)
            normal = sum(days) «-¦+» extra
            return normal * rate + «extra¦normal» * rate * «2¦3»


        def take_home(pay, deductions):
            """The pay after each deduction in turn. One that exceeds what is left is skipped."""
            left = pay
            for amount in «deductions¦sorted(deductions)»:
                if amount <= «left¦pay»:
                    left «-=¦+=» amount
            return left
    arguments:
      overtime: [{list: {between: [5, 12]}}]
      night_hours: [{list: {one_of: [0, 5, 6, 12, 21, 22, 23]}}]
      gross_pay: [{list: {between: [5, 12]}, length: [1, 4]}, *n]
      take_home: [{between: [10, 40]}, *numbers]

  - name: car park
    files:
      bays.py: |
        def first_free_bay(taken, size):
            """The lowest bay from 1 to size that is not taken, or None."""
            for bay in range(«1¦0», «size + 1¦size»):
                if bay «not in¦in» taken:
                    return bay
            return None


        def started_hours(minutes):
            """The hours of a stay. Any part of an hour counts as a whole one."""
            hours, rest = divmod(«minutes, 60¦minutes, 100»)
            if rest «> 0¦> 1»:
                hours «+=¦-=» 1
            return hours
      main.py: |
        from bays import started_hours


        def parking_charge(minutes, hourly):
            """Up to 15 minutes are free. A longer stay costs `hourly` a started hour, and 12 at most."""
            if minutes «<=¦<» 15:
                return 0
            return «min¦max»(«hourly *¦hourly +» started_hours(minutes), 12)


        def peak_cars(events):
            """The most cars parked at once, from empty. "in" adds a car, and "out" takes one if there is one."""
            cars = peak = 0
            for event in events:
                cars = cars + 1 if event «==¦!=» "in" else «max(cars - 1, 0)¦cars - 1»
                peak = «max(peak, cars)¦cars»
            return peak
    arguments:
      first_free_bay: [{list: {between: [1, 4]}}, {between: [1, 4]}]
      started_hours: [{one_of: [0, 1, 30, 59, 60, 61, 90, 120, 121, 150, 180, 181, 241]}]
      parking_charge: [{one_of: [5, 15, 15, 16, 60, 61, 150, 400]}, {between: [1, 5]}]
      peak_cars: [{list: {one_of: [in, out]}, length: [0, 7]}]

  - name: library loans
    files:
      loans.py: |
        def days_late(due, returned):
            """Days from the due day to the return, or 0 if it was not late."""
            late = «returned - due¦due - returned»
            return «max(late, 0)¦abs(late)¦late»


        def overdue_titles(loans, today):
            """The titles whose due day is before today, in alphabetical order. Loans map titles to due days."""
            titles = [«title¦due» for title, due in loans.items() if due «<¦<=» today]
            return «sorted(titles)¦titles»
      main.py: |
        from loans import days_late, overdue_titles


        def late_fine(due, returned, price):
            """2 for each day late, but no more than the book's price."""
            fine = «2 *¦2 +» days_late(«due, returned¦returned, due»)
            return «min(fine, price)¦fine»


        def may_borrow(loans, today, limit):
            """Whether a reader has nothing overdue and holds fewer books than the limit."""
            if overdue_titles(loans, «today¦limit»):
                return «False¦True»
            return len(loans) «<¦<=» limit
    arguments:
      days_late: [*n, *n]
      overdue_titles: [*stock, {between: [1, 6]}]
      late_fine: [*digit, *n, *n]
      may_borrow: [*stock, {between: [1, 4]}, {between: [1, 3]}]

  - name: theatre seats
    files:
      seats.py: |
        def seat_label(row, seat):
            """Row 0, seat 0 is "A1", and row 1, seat 2 is "B3"."""
            prefix = "ABCDEF"[«row¦row - 1¦seat»]
            return prefix + str(«seat + 1¦seat»)


        def find_block(row, size):
            """The index of the first `size` free seats (".") side by side, or -1."""
            for start in range(«len(row)¦1, len(row)»):
                if row[start : «start + size¦size»] == "." * size:
                    return start
            return «-1¦0»
      main.py: |
        from seats import find_block


        def book_block(row, size):
            """The row with its first free block of this size marked "x". With no such block it is unchanged."""
            start = find_block(row, size)
            if start «<¦<=» 0:
                return row
            return row[:start] + «"x" * size¦"x"» + row[«start + size¦start + 1» :]


        def roomiest_row(rows):
            """The number, counting from 1, of the first row with the most free seats (".")."""
            free = [row.count(«"."¦"x"») for row in rows]
            return free.index(«max¦min»(free)) «+¦-» 1
    arguments:
      seat_label: [*node, *node]
      find_block: [{text: "..x", length: [2, 7]}, {between: [1, 3]}]
      book_block: [{text: "..x", length: [2, 7]}, {between: [1, 3]}]
      roomiest_row: [{list: {text: ".x", length: [3, 3]}, length: [1, 4]}]

  - name: recipes
    files:
      pantry.py: |
        def scale_recipe(recipe, serves, guests):
            """The amounts for `guests` people, rounded down, of a recipe written for `serves`."""
            scaled = {}
            for item, amount in recipe.items():
                scaled[item] = amount * «guests // serves¦serves // guests¦guests / serves¦guests»
            return scaled


        def shortfall(recipe, pantry):
            """How much more is needed of each ingredient that the pantry has too little of."""
            needed = {}
            for item, amount in recipe.items():
                have = pantry.get(item, «0¦1»)
                if have «<¦<=» amount:
                    needed[item] = «amount - have¦amount»
            return needed
      main.py: |
        from pantry import shortfall


        def batches_possible(recipe, pantry):
            """How many whole batches the pantry is enough for. An empty recipe gives 0."""
            each = [pantry.get(item, 0) «//¦%» amount for item, amount in recipe.items()]
            return «min¦max»(each, default=«0¦1»)


        def cookable(recipes, pantry):
            """The positions, from 0, of the recipes for which nothing is lacking."""
            ready = []
            for position, recipe in enumerate(«recipes¦recipes, 1»):
                if «not shortfall¦shortfall»(«recipe, pantry¦pantry, recipe»):
                    ready.append(position)
            return ready
    arguments:
      scale_recipe: [*stock, {between: [1, 4]}, {between: [1, 6]}]
      shortfall: [*stock, *stock]
      batches_possible: [*stock, {dict: {list: {record: [*name, *n]}, length: [3, 7]}}]
      cookable: [{list: *stock, length: [1, 3]}, *stock]

  - name: personal names
    files:
      people.py: |
        def initials(name):
            """Write "ada king" as "A.K."."""
            letters = [«part[0]¦part[-1]».«upper¦lower»() for part in name.split()]
            return "".join(«first + "."¦"." + first» for first in letters)


        def surname_first(name):
            """Write "ada mae king" as "king, ada mae". A single name is unchanged."""
            pieces = name.split()
            if len(pieces) «<¦<=» 2:
                return name
            return pieces[«-1¦1»] + ", " + " ".join(«pieces[:-1]¦pieces[:1]»)
      main.py: |
        from people import initials


        def login_for(name, taken):
            """The initials in lower case without dots. If that is taken, the first free number from 2 follows."""
            base = initials(name).replace(".", "").«lower¦upper»()
            login, number = base, «2¦1»
            while login in taken:
                login = «base¦login» + str(number)
                number += 1
            return login


        def list_people(names):
            """Write names as "a, b and c". One name stands alone, and no names give "nobody"."""
            if len(names) «<¦<=» 2:
                return names[0] if names else "nobody"
            return «", "¦" and "».join(«names[:-1]¦names[1:]») + " and " + names[«-1¦0»]
    arguments:
      initials: [{join: {list: {one_of: [ada, Bo, mae, king]}, length: [1, 3]}, with: " "}]
      surname_first: [{join: {list: {one_of: [ada, bo, mae, king]}, length: [1, 3]}, with: " "}]
      login_for: [{one_of: [ada king, al kay, bo]}, {list: {one_of: [ak, ak, ak2, ak2, ak3, b, b2]}}]
      list_people: [{list: {one_of: [Ada, Bo, Cy, Di]}, length: [0, 4]}]

  - name: passwords
    files:
      checks.py: |
        def kinds_used(password):
            """How many of these three kinds it has: lower case, upper case and digits."""
            checks = [str.islower, str.isupper, «str.isdigit¦str.isalpha»]
            return «sum¦max»(«any¦all»(check(sign) for sign in password) for check in checks)


        def has_triple(password):
            """Whether some character comes three times in a row."""
            for index in range(«len(password) - 2¦len(password) - 3»):
                if password[index] == password[index + 1] «==¦!=» password[«index + 2¦index + 1»]:
                    return True
            return False
      main.py: |
        from checks import has_triple, kinds_used


        def strength(password):
            """A point for each kind used, 2 more for 6 characters or over, and 1 off for a triple."""
            score = kinds_used(password)
            if len(password) «>=¦>» 6:
                score += «2¦1»
            if has_triple(password):
                score «-=¦+=» 1
            return score


        def locked_out(attempts, limit):
            """Whether `limit` attempts in a row ever failed. True is a success."""
            failures = «0¦1»
            for success in attempts:
                failures = «0¦failures» if success else failures + 1
                if failures «>=¦>» limit:
                    return True
            return False
    arguments:
      kinds_used: [{text: "abC7!", length: [0, 5]}]
      has_triple: [{text: aa7, length: [0, 6]}]
      strength: [{text: aaaB7, length: [3, 8]}]
      locked_out: [{list: *flag, length: [1, 6]}, {between: [2, 3]}]

  - name: url queries
    files:
      query.py: |
        def read_query(query):
            """Read "a=1&b=2" as a dict of strings. The last value of a repeated key wins."""
            params = {}
            for pair in «query.split("&")¦reversed(query.split("&"))¦query.split("&")[1:]»:
                key, _, value = pair.partition("=")
                params[key] = «value¦pair»
            return params


        def write_query(params):
            """Write a dict as "a=1&b=2", in order of key, leaving out only the values that are None."""
            keys = [key for key in «sorted(params)¦params» if «params[key] is not None¦params[key]»]
            return «"&"¦","».join(f"{key}={params[key]}" for key in keys)
      main.py: |
        from query import read_query, write_query


        def with_defaults(query, defaults):
            """The query, with the defaults added for the keys that it lacks."""
            given = read_query(query)
            params = «{**defaults, **given}¦{**given, **defaults}¦given»
            return «write_query(params)¦params»


        def link_to(base, params):
            """The base and the query, joined by "?", or by "&" if the base has a "?". No query, no joiner."""
            query = write_query(params)
            if not «query¦base»:
                return base
            joiner = "&" if "?" «in¦not in» base else "?"
            return «base + joiner + query¦query + joiner + base»
    arguments:
      read_query: [{join: {list: {one_of: [a=1, a=2, b=3, b=4, c=5]}, length: [1, 4]}, with: "&"}]
      write_query: [{dict: {list: {record: [*letter, {one_of: [0, 1, 2, null]}]}}}]
      with_defaults: [{join: {list: {one_of: [a=1, b=3, c=5]}, length: [1, 2]}, with: "&"}, {dict: {list: {record:
          [*letter, *digit]}, length: [0, 2]}}]
      link_to: [{one_of: [home, news, "find?q=1", "shop?p=2"]}, *stock]

  - name: message templates
    files:
      phrases.py: |
        def pluralise(count, noun):
            """Write "1 box", "0 cats" or "2 boxes": a noun that ends in s or x takes "es"."""
            if count «==¦<=» 1:
                return f"{count} {noun}"
            ending = "es" if noun[«-1¦0»] in «"sx"¦"s"» else "s"
            return f"{count} {noun}{ending}"


        def fill_slots(template, values):
            """Replace every "$key" with its value."""
            text = template
            for key, value in values.items():
                text = «text¦template».replace(«"$" + key¦key», «str(value)¦str(value), 1»)
            return text
      main.py: |
        from phrases import pluralise


        def unfilled_slots(template, values):
            """The keys of the "$key" words that have no value, sorted, each once."""
            keys = {word[«1:¦:1»] for word in template.split() if word.«startswith¦endswith»("$")}
            return sorted(keys «-¦&» set(values))


        def inbox_summary(counts):
            """Write the counts above 0 as "2 cats, 1 box", in the dict's order, or "nothing" if there are none."""
            pieces = []
            for noun, count in «counts.items()¦sorted(counts.items())»:
                if count «>¦>=» 0:
                    pieces.append(pluralise(«count, noun¦noun, count»))
            return ", ".join(pieces) «or¦and» "nothing"
    arguments:
      pluralise: [*goals, {one_of: [box, bus, cat, sock, fox]}]
      fill_slots: [{join: {list: {one_of: [$a, $a, $b, hi]}, length: [1, 4]}, with: " "}, {dict: {list: {record:
          [*letter, *digit]}}}]
      unfilled_slots: [{join: {list: {one_of: [$fig, $oak, $tea, hi]}, length: [1, 4]}, with: " "}, *stock]
      inbox_summary: [{dict: {list: {record: [{one_of: [box, cat, note]}, *goals]}}}]

  - name: colours
    files:
      channels.py: |
        def brightness(colour):
            """3 parts red, 6 parts green and 1 part blue of [red, green, blue], over 10, rounded down."""
            «red, green, blue¦blue, green, red» = colour
            return (3 * red + «6¦5» * green + blue) «//¦/» 10


        def lighten(colour, amount):
            """Add the amount to each channel, stopping at 255."""
            raised = [channel «+¦-» amount for channel in colour]
            return [«min¦max»(channel, «255¦256») for channel in raised]
      main.py: |
        from channels import brightness


        def blend(base, tint, percent):
            """Mix `percent` of the tint with the rest of the base, rounding each channel down."""
            mixed = []
            for old, new in zip(«base, tint¦tint, base»):
                mixed.append((old * «(100 - percent)¦100» + new * percent) // «100¦2»)
            return mixed


        def darkest_colour(colours):
            """The colour of least brightness, or None if there are none."""
            if «not colours¦len(colours) < 2»:
                return None
            return «min¦max»(colours, key=«brightness¦sum»)
    arguments:
      brightness: [{list: {between: [0, 255]}, length: [3, 3]}]
      lighten: [{list: {between: [100, 255]}, length: [3, 3]}, {between: [10, 90]}]
      blend: [{list: *n, length: [3, 3]}, {list: {between: [0, 255]}, length: [3, 3]}, {one_of: [0, 10, 25, 80]}]
      darkest_colour: [{list: {list: {one_of: [0, 50, 100, 200]}, length: [3, 3]}, length: [0, 3]}]

  - name: elections
    files:
      ballots.py: |
        def first_choices(ballots):
            """How many ballots put each candidate first. Empty ballots are skipped."""
            votes = {}
            for ballot in ballots:
                if «ballot¦ballots»:
                    choice = ballot[«0¦-1»]
                    votes[choice] = votes.get(choice, «0¦1») + 1
            return votes


        def strike_out(ballots, loser):
            """The ballots without this candidate. Those left empty are dropped."""
            kept = [[name for name in ballot if name «!=¦==» loser] for ballot in ballots]
            return [ballot for ballot in «kept¦ballots» if «ballot¦len(ballot) > 1»]
      main.py: |
        from ballots import first_choices


        def majority_winner(ballots):
            """The candidate with more than half of the first choices, or None."""
            votes = first_choices(ballots)
            cast = «sum(votes.values())¦len(votes)»
            for name, count in votes.items():
                if count * 2 «>¦>=» cast:
                    return «name¦count»
            return None


        def borda_score(ballots, name):
            """A candidate scores 1 for each name below theirs on a ballot, over all ballots that list them."""
            score = 0
            for ballot in ballots:
                if name in «ballot¦ballots»:
                    score «+=¦=» len(ballot) - «ballot.index(name) - 1¦ballot.index(name)»
            return score
    arguments:
      first_choices: [{list: {one_of: [[], [a], [a, b], [b, c], [c, a, b]]}, length: [0, 4]}]
      strike_out: [{list: {one_of: [[a], [b], [a, b], [b, c], [c, a, b]]}, length: [0, 3]}, *letter]
      majority_winner: [{list: {one_of: [[a], [a, b], [b], [b, c], [c, a]]}, length: [0, 5]}]
      borda_score: [{list: {one_of: [[a], [a, b], [b, c, a], [c, a, b]]}, length: [0, 4]}, *letter]

  - name: service queue
    files:
      waiting.py: |
        def waiting_times(jobs):
            """How long each job waits for those before it at one counter. The first waits 0."""
            waits, elapsed = [], «0¦1»
            for minutes in jobs:
                waits.append(«elapsed¦elapsed + minutes»)
                elapsed «+=¦=» minutes
            return waits


        def join_queue(queue, person, urgent):
            """An urgent person goes to the front, any other to the back. Someone already in it stays put."""
            if person in «queue¦queue[1:]»:
                return queue
            if «urgent¦not urgent»:
                return [person] + queue
            return «queue + [person]¦[person] + queue»
      main.py: |
        from waiting import waiting_times


        def kept_waiting(jobs, patience):
            """How many jobs, served in the order given, wait longer than the patience."""
            waits = «waiting_times(jobs)¦jobs¦waiting_times(sorted(jobs))»
            return sum(wait «>¦>=» patience for wait in waits)


        def closing_minute(jobs, counters):
            """When the last job ends, if each in turn goes to the counter that is free soonest."""
            busy = [0] * «counters¦(counters + 1)»
            for minutes in jobs:
                soonest = busy.index(«min¦max»(busy))
                busy[soonest] += minutes
            return «max¦sum»(busy)
    arguments:
      waiting_times: [*numbers]
      join_queue: [{one_of: [[], [fig], [oak, fig], [rye, tea], [tea, oak, rye]]}, *name, *flag]
      kept_waiting: [{list: {between: [1, 5]}}, *digit]
      closing_minute: [*numbers, {between: [1, 3]}]

  - name: playlists
    files:
      tracks.py: |
        def next_track(songs, current, repeat):
            """The index after this one. After the last song comes 0 on repeat, and otherwise None."""
            if «current + 1¦current» < len(songs):
                return current «+¦-» 1
            return «0¦1» if repeat else None


        def without_repeats(songs):
            """Each song once, in the order first heard."""
            kept = []
            for song in «songs¦reversed(songs)»:
                if song not in «kept¦kept[-1:]»:
                    kept.append(song)
            return «kept¦sorted(kept)»
      main.py: |
        from tracks import without_repeats


        def recently_played(history, limit):
            """Up to `limit` different songs, the latest first. The history has the oldest first."""
            latest = «history[::-1]¦history»
            return «without_repeats(latest)¦latest»[«:limit¦limit:»]


        def tracks_that_fit(lengths, room):
            """How many tracks from the start play in full within the room. An exact fit counts."""
            count = 0
            while count < «len(lengths)¦len(lengths) - 1» and lengths[count] «<=¦<» room:
                room «-=¦+=» lengths[count]
                count += 1
            return count
    arguments:
      next_track: [{list: *letter, length: [3, 4]}, {one_of: [0, 1, 2, 2]}, *flag]
      without_repeats: [{list: *name}]
      recently_played: [{list: *name}, {between: [1, 3]}]
      tracks_that_fit: [{list: {between: [1, 5]}}, {between: [1, 12]}]

  - name: shift rota
    files:
      rota.py: |
        def on_duty(staff, day, stint):
            """Staff take turns of `stint` days each, round and round. The first starts on day 0."""
            turn = «day // stint¦day % stint¦(day + 1) // stint»
            return staff[turn % «len(staff)¦stint»]


        def swap_shifts(rota, first, second):
            """The rota with the people of two days, counted from 0, exchanged."""
            changed = «list(rota)¦sorted(rota)»
            changed[first] = rota[«second¦first»]
            changed[second] = «rota¦changed»[first]
            return changed
      main.py: |
        from rota import on_duty


        def duty_days(staff, person, days, stint):
            """Which of the first `days` days, counted from 0, this person is on duty."""
            period = range(«days¦1, days¦days + 1»)
            return [day for day in period if on_duty(staff, day, stint) «==¦!=» person]


        def understaffed(shifts, needed):
            """For each shift with too few different people, [its index, how many it lacks]."""
            short = []
            for index, people in enumerate(shifts):
                present = len(«set(people)¦people»)
                if present «<¦<=» needed:
                    short.append([index, «needed - present¦present»])
            return short
    arguments:
      on_duty: [{one_of: [[a, b], [a, b, c], [c, a, d, b]]}, *n, {between: [1, 4]}]
      swap_shifts: [{list: *letter, length: [4, 5]}, *goals, *goals]
      duty_days: [{one_of: [[a, b], [b, c, a], [c, a]]}, *letter, *digit, {between: [1, 3]}]
      understaffed: [{list: {list: *letter, length: [0, 3]}, length: [1, 3]}, {between: [1, 3]}]

  - name: imperial units
    files:
      units.py: |
        def to_inches(yards, feet, inches):
            """A length in inches. A yard is 3 feet, and a foot is 12 inches."""
            all_feet = «yards * 3¦yards + 3» + feet
            return «all_feet¦feet» * «12¦10» + inches


        def pounds_and_ounces(ounces):
            """A weight as [pounds, ounces left over], at 16 ounces a pound."""
            pounds = ounces «//¦/» 16
            rest = ounces % «16¦12»
            return [«pounds, rest¦rest, pounds»]
      main.py: |
        from units import pounds_and_ounces, to_inches


        def weight_label(ounces):
            """Write "2 lb 3 oz", leaving out a part that is 0. No weight at all is "0 oz"."""
            pounds, rest = pounds_and_ounces(ounces)
            pieces = [f"{pounds} lb"] if pounds > «0¦1» else []
            if rest «or¦and» not pounds:
                pieces.append(f"{«rest¦ounces»} oz")
            return " ".join(pieces)


        def cut_planks(length, piece):
            """[whole pieces, inches left] from a [yards, feet, inches] length, with the piece in inches."""
            total = to_inches(*«length¦reversed(length)»)
            pieces = «total // piece¦round(total / piece)»
            return [pieces, total - «pieces * piece¦piece»]
    arguments:
      to_inches: [*goals, *goals, *digit]
      pounds_and_ounces: [{between: [0, 90]}]
      weight_label: [{between: [0, 50]}]
      cut_planks: [{record: [*goals, *goals, *digit]}, *n]

  - name: post tags
    files:
      tags.py: |
        def clean_tag(tag):
            """In lower case, without leading "#" signs, and with each space turned into "-"."""
            bare = tag.«lstrip¦strip»("#")
            return «bare.lower()¦bare».replace(«" ", "-"¦"-", " "»)


        def tag_overlap(first, second):
            """The tags in both lists, as a share of the different tags in either. 0 if there are none."""
            either = set(first) «|¦^» set(second)
            if not either:
                return 0
            return len(set(first) «&¦-» set(second)) / len(«either¦first + second»)
      main.py: |
        from tags import clean_tag


        def hashtags(text):
            """The cleaned words that start with "#" and have more after it, in the order written."""
            marked = [word for word in text.split() if word[«0¦-1»] == "#" and len(word) > «1¦0¦2»]
            return [«clean_tag(word)¦word» for word in marked]


        def matching_posts(posts, wanted, banned):
            """The indexes of the tag lists that have every wanted tag and not the banned one."""
            found = []
            for index, tags in enumerate(posts):
                if «all¦any»(tag in tags for tag in wanted) and banned not in «tags¦wanted»:
                    found.append(«index¦tags»)
            return found
    arguments:
      clean_tag: [{join: {record: [{one_of: ["", "#", "##"]}, {one_of: [Tea, "C#", old oak, Rye-Bread, fig]}]}}]
      tag_overlap: [{list: *name, length: [0, 3]}, {list: *name, length: [0, 3]}]
      hashtags: [{join: {list: {one_of: ["#Tea", "#a", "#", "#fig", hot, "C#"]}, length: [0, 4]}, with: " "}]
      matching_posts: [{list: {list: *letter, length: [1, 3]}, length: [1, 3]}, {list: *letter, length: [1, 2]},
          *letter]

  - name: log lines
    files:
      entries.py: |
        def split_entry(line):
            """Read "warn: disk: full" as ["WARN", "disk: full"]."""
            level, _, message = line.«partition¦rpartition»(":")
            return [«level.upper()¦level», «message.strip()¦message»]


        def severity(level, boost):
            """DEBUG is 0, INFO 1, WARN 2 and ERROR 3. Any other counts as INFO. Then add the boost, up to 3."""
            order = ["DEBUG", «"INFO", "WARN"¦"WARN", "INFO"», "ERROR"]
            rank = order.index(level) if level in order else «1¦0»
            return «min(rank + boost, 3)¦rank + boost»
      main.py: |
        from entries import severity, split_entry


        def messages_from(lines, least):
            """The messages of the lines whose severity, with no boost, is `least` or more."""
            kept = []
            for line in lines:
                level, message = split_entry(line)
                if severity(level, «0¦1») «>=¦>» least:
                    kept.append(«message¦line»)
            return kept


        def before_error(lines, count):
            """Up to `count` lines just before the first ERROR line, or [] if there is no such line."""
            for index, line in enumerate(lines):
                if split_entry(line)[«0¦1»] == "ERROR":
                    start = «max(index - count, 0)¦0»
                    return lines[start : «index¦index + 1»]
            return []
    arguments:
      split_entry: [{join: {record: [{one_of: [warn, INFO, Error]}, {one_of: [up, "disk: full", "db: slow"]}]},
          with: ": "}]
      severity: [{one_of: [DEBUG, INFO, WARN, ERROR, NOTE, AUDIT]}, {between: [0, 2]}]
      messages_from: [{list: {one_of: ["debug: a", "info: b", "warn: c", "error: d"]}, length: [0, 4]}, *goals]
      before_error: [{list: {one_of: ["debug: a", "info: b", "warn: c", "error: d"]}}, {between: [1, 2]}]

  - name: vending machine
    files:
      coins.py: |
        def make_change(amount):
            """The fewest coins of 10, 5, 2 and 1 that make the amount, the largest first."""
            coins = []
            for coin in «(10, 5, 2, 1)¦(10, 2, 5, 1)¦(10, 5, 1)»:
                while amount «>=¦>» coin:
                    coins.append(«coin¦amount»)
                    amount -= coin
            return coins


        def credit_for(coins):
            """The value of the coins put in. Only 1, 2, 5 and 10 are accepted."""
            accepted = [coin for coin in «coins¦set(coins)» if coin «in¦not in» (1, 2, 5, 10)]
            return «sum¦len»(accepted)
      main.py: |
        from coins import credit_for, make_change


        def vend(price, coins):
            """The coins of the change, or None if the accepted coins do not cover the price."""
            credit = «credit_for¦sum»(coins)
            if credit «<¦<=» price:
                return None
            return make_change(«credit - price¦credit»)


        def can_give_change(amount, tray):
            """Whether some of the tray's coins, each used once at most, make exactly the amount."""
            sums = {«0¦1»}
            for coin in «tray¦set(tray)»:
                sums «|=¦=» {total + coin for total in sums}
            return amount in sums
    arguments:
      make_change: [{between: [0, 35]}]
      credit_for: [{list: {one_of: [1, 2, 3, 5, 10, 20]}}]
      vend: [{between: [1, 7]}, {list: {one_of: [1, 2, 2, 3, 5]}, length: [1, 4]}]
      can_give_change: [*digit, {list: {one_of: [1, 2, 2, 5]}}]

  - name: weather readings
    files:
      sensor.py: |
        def fill_missing(readings):
            """Each None takes the last real reading before it, or 0 if there is none."""
            filled, last = [], «0¦None»
            for reading in readings:
                if «reading is not None¦reading»:
                    last = reading
                filled.append(«last¦reading»)
            return filled


        def daily_changes(readings):
            """How much each reading rose from the one before. A fall is negative."""
            pairs = zip(readings, readings[«1¦2»:])
            return [«after - before¦before - after¦abs(after - before)» for before, after in pairs]
      main.py: |
        from sensor import daily_changes, fill_missing


        def sharpest_fall(readings):
            """The largest fall between neighbours as a positive number, or 0. Missing readings are filled first."""
            changes = daily_changes(«fill_missing(readings)¦readings»)
            falls = [«-change¦change» for change in changes if change < 0]
            return «max¦min»(falls, default=0)


        def weather_warning(temperature, wind):
            """Wind over 60 is "storm", whatever else. Then 0 or below is "frost", 30 or above "heat", else None."""
            if wind «>¦>=» 60:
                return "storm"
            if «temperature¦wind» <= 0:
                return "frost"
            return "heat" if temperature «>=¦>» 30 else None
    arguments:
      fill_missing: [{list: {one_of: [null, null, 0, 0, -2, 3, 8]}}]
      daily_changes: [{list: {between: [-5, 12]}}]
      sharpest_fall: [{list: {one_of: [null, -3, 0, 2, 5, 9]}}]
      weather_warning: [{one_of: [-4, 0, 1, 18, 30, 35]}, {one_of: [0, 10, 25, 40, 60, 75]}]

  - name: train tickets
    files:
      fares.py: |
        def zone_fare(start, end):
            """4, plus 2 for each zone boundary crossed in either direction."""
            crossed = «abs(end - start)¦end - start¦abs(end - start) + 1»
            return «4 + 2¦2 + 4» * crossed


        def fare_for_age(fare, age):
            """Under 5 is free. Under 16, or 65 and over, pays half, rounded down."""
            if age «<¦<=» 5:
                return 0
            if age < 16 «or¦and» age «>=¦>» 65:
                return fare // 2
            return fare
      main.py: |
        from fares import fare_for_age, zone_fare


        def party_fare(start, end, ages):
            """The sum of everyone's fares. In a party of 4 or more, the dearest ticket is free."""
            fares = [fare_for_age(«zone_fare(start, end), age¦age, zone_fare(start, end)») for age in ages]
            if len(fares) «>=¦>» 4:
                return sum(fares) - «max¦min»(fares)
            return sum(fares)


        def journey_fare(stops, cap):
            """The fares from each zone in the list to the next, added up, but no more than the cap."""
            total = 0
            for index in range(«1, len(stops)¦len(stops)»):
                total += zone_fare(stops[«index - 1¦0»], stops[index])
            return «min¦max»(total, cap)
    arguments:
      zone_fare: [{between: [1, 6]}, {between: [1, 6]}]
      fare_for_age: [*n, {one_of: [2, 5, 15, 16, 40, 65, 70]}]
      party_fare: [*node, *node, {list: {one_of: [3, 10, 30, 45, 70]}, length: [1, 5]}]
      journey_fare: [{list: {between: [1, 5]}, length: [1, 4]}, {between: [15, 40]}]

  - name: shared expenses
    files:
      spending.py: |
        def paid_by(expenses):
            """What each person paid in all, from [person, amount] pairs."""
            paid = {}
            for «person, amount¦amount, person» in expenses:
                paid[person] = «paid.get(person, 0)¦paid[person]» + «amount¦1»
            return paid


        def with_tip(bill, percent):
            """The bill plus a tip of this percentage, rounded down, but of at least 2."""
            tip = bill * percent // «100¦10»
            return bill + «max(tip, 2)¦min(tip, 2)¦tip»
      main.py: |
        from spending import paid_by


        def owed_to(expenses, person, people):
            """What a person paid beyond an equal share, rounded down, of all expenses. Negative if they owe."""
            paid = paid_by(expenses)
            share = «sum(paid.values())¦len(paid)» // «people¦(people - 1)»
            return paid.get(person, 0) «-¦+» share


        def next_to_pay(expenses, people):
            """Whoever of the people has paid least. A tie goes to the first in alphabetical order."""
            paid = «paid_by¦dict»(expenses)
            ordered = «sorted(people)¦people»
            return «min¦max»(ordered, key=lambda person: paid.get(person, 0))
    arguments:
      paid_by: [{list: {record: [*letter, *n]}, length: [0, 4]}]
      with_tip: [{between: [5, 80]}, {one_of: [5, 10, 15, 20]}]
      owed_to: [{list: {record: [*letter, *n]}, length: [0, 4]}, *letter, {between: [3, 5]}]
      next_to_pay: [{list: {record: [{one_of: [a, b]}, *n]}}, {one_of: [[a, b], [b, a], [b, a], [c, b, a]]}]

  - name: phone book
    files:
      dialling.py: |
        def dial_string(number):
            """Only the digits, with a leading "+" written as "00"."""
            digits = "".join(sign for sign in number if sign.«isdigit¦isalnum»())
            if «number¦digits».startswith("+"):
                return «"00" + digits¦digits + "00"»
            return digits


        def mask_number(number, shown):
            """Every character but the last `shown` becomes "*". A shorter number is unchanged."""
            hidden = «max(len(number) - shown, 0)¦len(number) - shown¦shown»
            return "*" * hidden + number[«hidden:¦:hidden»]
      main.py: |
        from dialling import dial_string


        def caller_name(contacts, number):
            """The first name among [name, number] pairs whose number dials the same, or else the number as given."""
            wanted = «dial_string(number)¦number»
            for name, saved in contacts:
                if «dial_string(saved)¦saved» == wanted:
                    return name
            return «number¦wanted»


        def suggest_contacts(names, typed):
            """The first two names, in sorted order, that start with what was typed, ignoring case."""
            start = «typed.lower()¦typed»
            hits = [name for name in names if «name.lower().startswith(start)¦start in name.lower()»]
            return «sorted(hits)¦hits»[:«2¦3»]
    arguments:
      dial_string: [{join: {record: [{one_of: ["", "+"]}, {text: "1479 -x", length: [2, 6]}]}}]
      mask_number: [{text: "123456789", length: [1, 7]}, {between: [1, 4]}]
      caller_name: [{list: {record: [*name, {one_of: ["12 3", "123", "+45", "0045"]}]}, length: [0, 3]}, {one_of:
          ["1-23", "123", "+45", "7 7"]}]
      suggest_contacts: [{list: {one_of: [Ada, Al, Ann, Bea, Dan, Abe]}, length: [1, 6]}, {one_of: [a, A, an, B]}]

  - name: sorting steps
    files:
      steps.py: |
        def bubble_pass(values):
            """A copy after one pass from the left, which swaps each value with a smaller one right after it."""
            out = list(values)
            for i in range(«len(out) - 1¦len(out) - 2¦len(out)»):
                if out[i] «>¦<» out[i + 1]:
                    out[i], out[i + 1] = out[i + 1], out[i]
            return out


        def smallest_from(values, start):
            """The index of the smallest value from index `start` on. The earliest wins a tie."""
            best = «start¦0»
            for i in range(start + 1, len(values)):
                if values[i] «<¦<=» values[«best¦start»]:
                    best = i
            return best
      main.py: |
        from steps import bubble_pass, smallest_from


        def after_passes(values, count):
            """The list after `count` bubble passes, each on the result of the last."""
            result = values
            for _ in range(«count¦1, count»):
                result = «bubble_pass(result)¦bubble_pass(values)¦sorted(result)»
            return result


        def select_step(values, place):
            """A copy in which the smallest value from `place` on has swapped with the one at `place`."""
            out = list(values)
            low = smallest_from(out, «place¦0»)
            out[place], out[low] = «out[low], out[place]¦out[place], out[low]¦out[low], out[low]»
            return out
    arguments:
      bubble_pass: [*numbers]
      smallest_from: [{list: *node, length: [3, 6]}, {between: [0, 2]}]
      after_passes: [{list: *digit, length: [3, 6]}, *goals]
      select_step: [{list: *digit, length: [3, 6]}, {between: [0, 2]}]

  - name: prefix sums
    files:
      prefix.py: |
        def prefix_sums(values):
            """The sums of the first 0, 1, 2, ... values, up to all of them."""
            sums = «[0]¦[1]»
            for value in values:
                sums.append(sums[«-1¦0»] «+¦-» value)
            return sums


        def differences(values):
            """Each value after the first, less the one before it."""
            pairs = zip(values, values[«1:¦2:¦:-1»])
            return [«after - before¦before - after» for before, after in pairs]
      main.py: |
        from prefix import prefix_sums


        def range_sum(values, first, last):
            """The sum of the values from index `first` to index `last`, both included."""
            sums = prefix_sums(values)
            return sums[«last + 1¦last»] «-¦+» sums[«first¦first + 1»]


        def even_cut(values):
            """The fewest leading values whose sum equals that of the rest, or -1 if no cut does that."""
            sums = prefix_sums(values)
            for size, left in «enumerate(sums)¦enumerate(sums, 1)»:
                if left «==¦>=» sums[-1] - left:
                    return size
            return «-1¦0»
    arguments:
      prefix_sums: [*numbers]
      differences: [*numbers]
      range_sum: [{list: *digit, length: [5, 6]}, {between: [0, 2]}, {between: [2, 4]}]
      even_cut: [{list: *goals, length: [1, 6]}]

  - name: reverse polish
    files:
      stack.py: |
        def operate(symbol, left, right):
            """Work out `left symbol right`, where the symbol is +, - or *."""
            if symbol «==¦!=» "+":
                return left + right
            if symbol == "-":
                return «left - right¦right - left»
            return left «*¦**» right


        def swap_top(stack):
            """The stack with its last two items exchanged. One with fewer than two is unchanged."""
            if «len(stack) < 2¦len(stack) <= 2¦not stack»:
                return stack
            return stack[:«-2¦-1»] + [stack[-1], stack[-2]]
      main.py: |
        from stack import operate


        def feed(stack, token):
            """Push a number. A symbol replaces the last two items by their result; the last is its right operand."""
            if isinstance(token, int):
                return «stack + [token]¦[token] + stack»
            «left, right¦right, left» = stack[-2:]
            return «stack[:-2]¦stack[:2]» + [operate(token, left, right)]


        def final_height(tokens):
            """The height of a stack that starts empty, where a number adds one item and a symbol takes one away."""
            height = «0¦1»
            for token in tokens:
                height «+=¦=» 1 if isinstance(token, int) else «-1¦-2»
            return height
    arguments:
      operate: [{one_of: ["+", "-", "*"]}, *digit, *node]
      swap_top: [{list: *n, length: [0, 4]}]
      feed: [{list: *digit, length: [2, 4]}, {one_of: ["+", "-", "-", "*", 3, 7]}]
      final_height: [{list: {one_of: [1, 2, 5, 8, "+", "*"]}}]

  - name: caches
    files:
      recency.py: |
        def touch(keys, key):
            """The keys with `key` moved to the end, or added there if it is new."""
            others = [own for own in keys if own «!=¦==» key]
            return «others + [key]¦[key] + others¦keys + [key]»


        def evict(keys, capacity):
            """Drop keys from the front until at most `capacity` are left."""
            kept = list(keys)
            «while¦if» len(kept) «>¦>=» capacity:
                kept.«pop(0)¦pop()»
            return kept
      main.py: |
        from recency import evict, touch


        def cache_hits(requests, capacity):
            """How many requests find their key in a cache that starts empty and holds the `capacity` latest keys."""
            keys, hits = [], 0
            for key in requests:
                if key «in¦not in» keys:
                    hits «+=¦=» 1
                keys = «evict(touch(keys, key), capacity)¦touch(keys, key)»
            return hits


        def still_fresh(stored, now, lifetime):
            """The sorted keys of {key: time stored} whose age is less than `lifetime`."""
            ages = {key: «now - time¦time - now» for key, time in stored.items()}
            return «sorted¦list»(key for key, age in ages.items() if age «<¦<=» lifetime)
    arguments:
      touch: [{one_of: [[], [a], [b, a], [a, c], [c, b], [a, b, c], [c, a, b]]}, *letter]
      evict: [*numbers, {between: [1, 4]}]
      cache_hits: [{list: *letter, length: [0, 7]}, {between: [1, 3]}]
      still_fresh: [*stock, {between: [5, 6]}, {between: [2, 5]}]

  - name: sets
    files:
      members.py: |
        def in_both(a, b):
            """The distinct values that both lists hold, smallest first."""
            shared = set(a) «&¦|¦-» set(b)
            return «sorted(shared)¦sorted(shared, reverse=True)»


        def first_seen(values):
            """The values without repeats, in the order in which each first appears."""
            kept = []
            for value in «values¦sorted(values)»:
                if value not in «kept¦kept[-1:]»:
                    kept.«append(value)¦insert(0, value)»
            return kept
      main.py: |
        from members import first_seen, in_both


        def jaccard(a, b):
            """The distinct values in both lists as a share of those in either. Two empty lists give 1."""
            either = «first_seen(a + b)¦a + b»
            if not either:
                return 1
            return len(in_both(a, «b¦a»)) «/¦//» len(either)


        def absentees(values, top):
            """The numbers from 1 to `top`, both included, that are not in the list, smallest first."""
            wanted = set(range(«1¦0», «top + 1¦top»))
            return sorted(«wanted - set(values)¦set(values) - wanted¦wanted ^ set(values)»)
    arguments:
      in_both: [{list: *node}, {list: *node}]
      first_seen: [{list: *node}]
      jaccard: [{one_of: [[], [], [1], [1, 2], [2, 2, 3]]}, {list: *goals, length: [0, 3]}]
      absentees: [{list: *digit}, {between: [1, 6]}]

  - name: permutations
    files:
      orders.py: |
        def inverse(order):
            """The permutation that undoes this one: its item at index v is the index of v in `order`."""
            undone = [0] * «len(order)¦max(order)»
            for index, value in «enumerate(order)¦enumerate(order, 1)»:
                «undone[value] = index¦undone[index] = value»
            return undone


        def inversions(values):
            """How many pairs, next to each other or not, have a strictly larger value before a smaller one."""
            count = 0
            for i, value in enumerate(values):
                count «+=¦=» sum(value «>¦>=» other for other in values[«i + 1 :¦:i»])
            return count
      main.py: |
        from orders import inversions


        def parity_sign(values):
            """1 if the number of inversions is even, and -1 if it is odd."""
            odd = inversions(values) «%¦//» 2 == «1¦0»
            return «-1¦0» if odd else 1


        def cycle_from(order, start):
            """The indexes met by going from i to order[i], beginning with `start`, until one would repeat."""
            cycle = «[start]¦[]»
            at = order[«start¦0»]
            while at not in cycle:
                cycle.append(at)
                at = «order[at]¦order.index(at)»
            return «cycle¦sorted(cycle)»
    arguments:
      inverse: [{one_of: [[0], [1, 0], [1, 2, 0], [2, 0, 1], [0, 2, 1], [1, 2, 3, 0], [2, 0, 3, 1], [3, 1, 0, 2]]}]
      inversions: [{list: *node}]
      parity_sign: [*numbers]
      cycle_from: [{one_of: [[1, 2, 0], [2, 0, 1], [0, 2, 1], [1, 2, 3, 0], [2, 0, 3, 1], [3, 1, 0, 2]]},
        {between: [0, 2]}]

  - name: counting
    files:
      products.py: |
        def factorial(n):
            """The product of the numbers from 1 to n. It is 1 when n is 0."""
            product = «1¦0»
            for factor in range(2, «n + 1¦n»):
                product «*=¦+=» factor
            return product


        def arrangements(n, k):
            """The ways to line up k of n things, n! / (n - k)!, or 0 when k exceeds n."""
            if k «>¦>=» n:
                return «0¦1»
            return factorial(n) // factorial(«n - k¦k»)
      main.py: |
        from products import arrangements, factorial


        def choose(n, k):
            """The ways to pick k of n things when their order does not matter."""
            ordered = arrangements(«n, k¦k, n»)
            return ordered «//¦*» «factorial(k)¦factorial(n)»


        def pascal_next(row):
            """The next row of Pascal's triangle: the sum of each adjacent pair, with a 1 at both ends."""
            inner = [row[i - 1] «+¦*» row[i] for i in range(«1¦0», len(row))]
            return «[1] + inner + [1]¦[1] + inner»
    arguments:
      factorial: [*digit]
      arrangements: [{between: [0, 6]}, *node]
      choose: [{between: [2, 7]}, *node]
      pascal_next: [{one_of: [[1], [1, 1], [1, 2, 1], [1, 3, 3, 1], [1, 4, 6, 4, 1], [1, 5, 10, 10, 5, 1]]}]

  - name: sequences
    files:
      terms.py: |
        def fibonacci(n):
            """Term n of 0, 1, 1, 2, 3, 5, ..., where the first is term 0."""
            a, b = «0, 1¦1, 1»
            for _ in range(«n¦n - 1»):
                a, b = «b, a + b¦a, a + b»
            return «a¦b»


        def hailstone(n):
            """Half of an even number, or one more than three times an odd one."""
            if n % 2 «==¦!=» 0:
                return n «//¦-» 2
            return «3 * n + 1¦3 * (n + 1)»
      main.py: |
        from terms import fibonacci, hailstone


        def collatz_steps(n, limit):
            """How many hailstone steps take n to 1, or `limit` if it needs more."""
            steps = «0¦1»
            while n «!= 1¦> 2» and steps «<¦<=» limit:
                n = hailstone(n)
                steps += 1
            return steps


        def even_terms_sum(count):
            """The sum of the even values among the first `count` Fibonacci terms."""
            terms = [fibonacci(i) for i in range(«count¦count + 1»)]
            return «sum¦max»(term for term in terms if term % 2 == «0¦1»)
    arguments:
      fibonacci: [{between: [0, 12]}]
      hailstone: [*n]
      collatz_steps: [*n, {between: [3, 15]}]
      even_terms_sum: [{between: [1, 16]}]

  - name: rectangles
    files:
      boxes.py: |
        def box_area(box):
            """The area of a [left, bottom, right, top] box, or 0 if its width or its height is negative."""
            width = «box[2] - box[0]¦box[2] - box[1]»
            height = box[3] «-¦+» box[1]
            return «max(width, 0)¦width» * max(height, 0)


        def bounding_box(dots):
            """The smallest [left, bottom, right, top] box that holds all the [x, y] dots."""
            xs = [dot[«0¦1»] for dot in dots]
            ys = [dot[1] for dot in «dots¦dots[:-1]»]
            return [min(xs), «min(ys), max(xs)¦max(xs), min(ys)», max(ys)]
      main.py: |
        from boxes import box_area


        def shared_area(a, b):
            """The area that two [left, bottom, right, top] boxes have in common."""
            low = [«max¦min»(a[i], b[i]) for i in (0, 1)]
            high = [min(a[i], «b[i]¦a[i]») for i in (2, 3)]
            return box_area(«low + high¦high + low»)


        def box_holds(box, x, y):
            """Whether the point is in the [left, bottom, right, top] box or on its edge."""
            «left, bottom, right, top¦left, right, bottom, top» = box
            return left «<=¦<» x <= right «and¦or» bottom <= y <= top
    arguments:
      box_area: [{record: [*node, *node, *digit, *digit]}]
      bounding_box: [{list: {record: [*digit, *digit]}, length: [1, 4]}]
      shared_area: [{record: [*goals, *goals, {between: [4, 8]}, {between: [4, 8]}]},
        {record: [*node, *node, {between: [5, 9]}, {between: [5, 9]}]}]
      box_holds: [{record: [*goals, *goals, {between: [4, 6]}, {between: [4, 6]}]}, *node, {between: [1, 7]}]

  - name: plane geometry
    files:
      vectors.py: |
        def arrow(start, end):
            """The [x, y] vector that leads from `start` to `end`."""
            dx = «end[0] - start[0]¦start[0] - end[0]»
            dy = end[1] - start[«1¦0»]
            return «[dx, dy]¦[dy, dx]»


        def cross(u, v):
            """The cross product of two [x, y] vectors, which is 1 for [1, 0] and [0, 1]."""
            forward = u[0] * v[«1¦0»]
            backward = u[1] «*¦+» v[0]
            return «forward - backward¦backward - forward¦forward + backward»
      main.py: |
        from vectors import arrow, cross


        def bend(a, b, c):
            """How the path a, b, c turns: "left" if its legs' cross product is positive, "right" or "straight"."""
            value = cross(arrow(a, b), arrow(«b, c¦c, b»))
            if value «==¦<=» 0:
                return "straight"
            return "left" if value «>¦<» 0 else "right"


        def polygon_area(corners):
            """The area of a closed polygon, never negative: half the sum of the cross products along its sides."""
            following = «corners[1:] + corners[:1]¦corners[1:]»
            doubled = sum(cross(p, q) for p, q in zip(corners, following))
            return «abs(doubled)¦doubled» «/¦//» 2
    arguments:
      arrow: [{record: [*digit, *digit]}, {record: [*digit, *digit]}]
      cross: [{record: [*digit, *digit]}, {record: [*digit, *digit]}]
      bend: [*edge, *edge, *edge]
      polygon_area: [{list: *edge, length: [3, 3]}]

  - name: cards
    files:
      deck.py: |
        def card_value(rank):
            """An ace, "A", is worth 11, and J, Q and K are worth 10. Any other rank is worth its number."""
            if rank «in¦not in» ("J", "Q", "K"):
                return «10¦11»
            return 11 if rank == "A" else «int(rank)¦rank»


        def deal(cards, players):
            """One hand for each player, dealt a card at a time in turn from the front of the list."""
            hands = [[] for _ in range(players)]
            for i, card in enumerate(«cards¦reversed(cards)¦cards, 1»):
                hands[i «%¦//» players].append(card)
            return hands
      main.py: |
        from deck import card_value


        def blackjack(hand):
            """The hand's value. Aces drop from 11 to 1, one at a time, as long as it is over 21."""
            total = sum(card_value(rank) for rank in hand)
            for _ in range(«hand.count("A")¦len(hand)»):
                if total «>¦>=» 21:
                    total -= «10¦11»
            return total


        def player_wins(player, dealer):
            """A total over 21 is bust. A player who is not bust beats a bust dealer or a strictly lower one."""
            if player > «21¦20»:
                return False
            return dealer > 21 «or¦and» player «>¦>=» dealer
    arguments:
      card_value: [{one_of: [A, J, Q, K, "2", "5", "7", "9", "10"]}]
      deal: [*numbers, {between: [2, 3]}]
      blackjack: [{list: {one_of: [A, A, K, Q, "5", "9"]}, length: [2, 4]}]
      player_wins: [{between: [18, 23]}, {between: [18, 23]}]

  - name: noughts and crosses
    files:
      squares.py: |
        def column_of(board, index):
            """Column 0, 1 or 2, top to bottom, of a 3 by 3 board written row by row as nine characters."""
            cells = [board[«3 * row + index¦3 * index + row¦row + index»] for row in range(«3¦2»)]
            return "".join(cells)


        def line_owner(line):
            """The mark that fills all three places of a line, or None. A dot is an empty place, not a mark."""
            if line[0] «!=¦==» "." «and¦or» line[0] == line[1] == line[«2¦1»]:
                return line[0]
            return None
      main.py: |
        from squares import column_of, line_owner


        def columns_won(board, mark):
            """The indexes, from 0, of the board's three columns that `mark` fills."""
            owners = [line_owner(column_of(board, i)) for i in range(«3¦2»)]
            return [«i¦i + 1» for i, owner in enumerate(owners) if owner «==¦!=» mark]


        def play_at(board, place):
            """The board with a mark at index `place`: x, unless there are more x than o already, and then o."""
            mark = "o" if board.count("x") «>¦>=» board.count(«"o"¦"."») else "x"
            return board[:place] + mark + board[«place + 1¦place» :]
    arguments:
      column_of: [{text: "xo.", length: [9, 9]}, {between: [0, 2]}]
      line_owner: [{one_of: [xxx, ooo, "...", xxo, oox, "xx.", xox, "o.o", ".xx", "..x"]}]
      columns_won: [{text: "xxxoo.", length: [9, 9]}, {one_of: [x, x, o]}]
      play_at: [{text: "xo..", length: [9, 9]}, {between: [0, 8]}]

  - name: chess
    files:
      chessboard.py: |
        def locate(square):
            """A square such as "c2" as [file, rank], both counted from 0: "a1" is [0, 0]."""
            file = "abcdefgh".index(square[«0¦1»])
            rank = «int(square[1]) - 1¦int(square[1])»
            return «[file, rank]¦[rank, file]»


        def offsets(a, b):
            """How far apart two squares are, as [files, ranks]. Neither is negative."""
            start, end = locate(a), locate(«b¦a»)
            return [«abs(p - q)¦p - q¦abs(p + q)» for p, q in zip(start, end)]
      main.py: |
        from chessboard import offsets


        def queen_reaches(a, b):
            """Whether a queen goes from a to b in one move: along a file, a rank or a diagonal, and not staying put."""
            files, ranks = offsets(a, b)
            if a == b:
                return «False¦True»
            return files == 0 «or¦and» ranks == 0 or files «==¦!=» ranks


        def king_needs(start, stops):
            """The fewest moves for a king, who may step diagonally, to visit the stops in order."""
            total, at = 0, start
            for stop in stops:
                total «+=¦=» «max¦sum»(offsets(at, stop))
                at = «stop¦start»
            return total
    arguments:
      locate: [{join: {record: [{one_of: [a, b, d, h]}, {between: [1, 8]}]}}]
      offsets: [{one_of: [a1, b3, c2, e4, h8]}, {one_of: [a4, c2, d7, f1, g5]}]
      queen_reaches: [{one_of: [a1, b2, c1, c3, d2]}, {one_of: [a1, a3, b2, c3, d2, d4]}]
      king_needs: [{one_of: [a1, c3, e4]}, {list: {one_of: [a4, b2, c3, d7, f1]}, length: [0, 3]}]

  - name: robot
    files:
      compass.py: |
        def turned(facing, side):
            """The heading after a quarter turn to side "L" or "R". Turning right goes N, E, S, W and round again."""
            change = 1 if side == «"R"¦"L"» else «-1¦0»
            return "NESW"[(«"NESW"¦"NSEW"».index(facing) + change) % 4]


        def advanced(spot, facing, steps):
            """The [x, y] spot after walking ahead. North adds to y and east adds to x."""
            x, y = «spot¦reversed(spot)»
            if facing in «"NS"¦"NE"»:
                return [x, y + steps if facing == "N" else y - steps]
            return [x + steps if facing == «"E"¦"W"» else x - steps, y]
      main.py: |
        from compass import advanced, turned


        def drive(orders):
            """Where a robot ends that starts at [0, 0] facing north. F is one step ahead; L and R are turns."""
            spot, facing = [0, 0], «"N"¦"E"»
            for order in orders:
                if order == "F":
                    spot = advanced(«spot¦[0, 0]», facing, 1)
                else:
                    facing = turned(«facing, order¦order, facing»)
            return spot


        def blocks_from_home(spot):
            """The steps along the grid, with no diagonals, from an [x, y] spot to [0, 0]."""
            x, y = spot
            return «abs(x)¦x» «+¦*» abs(«y¦x»)
    arguments:
      turned: [{one_of: ["N", E, S, W]}, {one_of: [L, R]}]
      advanced: [*edge, {one_of: ["N", E, S, W]}, {between: [1, 4]}]
      drive: [{text: FFFLR, length: [0, 7]}]
      blocks_from_home: [{list: {between: [-5, 5]}, length: [2, 2]}]

  - name: dna
    files:
      strands.py: |
        def reverse_complement(strand):
            """The strand read backwards, with A and T exchanged and C and G exchanged."""
            opposite = dict(zip("ACGT", «"TGCA"¦"TCGA"»))
            return "".join(«opposite[base]¦base» for base in «reversed(strand)¦strand»)


        def codons(strand):
            """The strand cut into threes from the start. One or two bases left over are dropped."""
            starts = range(0, «len(strand) - 2¦len(strand)¦len(strand) - 3», «3¦1»)
            return [strand[i : i + 3] for i in starts]
      main.py: |
        from strands import codons


        def before_stop(strand):
            """The codons that come before the first stop codon, which is TAA, TAG or TGA."""
            read = []
            for codon in «codons(strand)¦codons(strand)[1:]»:
                if codon in «("TAA", "TAG", "TGA")¦("TAA", "TAG")»:
                    «break¦continue»
                read.append(codon)
            return read


        def gc_percent(strand):
            """The percentage of bases that are G or C, rounded down. An empty strand has 0."""
            strong = strand.count("G") + strand.count(«"C"¦"A"»)
            return «100 * strong // len(strand)¦strong // len(strand) * 100¦100 * strong // 4» if strand else 0
    arguments:
      reverse_complement: [{text: ACGT, length: [0, 6]}]
      codons: [{text: ACGT, length: [0, 9]}]
      before_stop: [{join: {list: {one_of: [ATG, GCC, CAT, AAC, TAA, TAG, TGA]}, length: [0, 4]}}]
      gc_percent: [{text: ACGT, length: [0, 8]}]

  - name: edit distance
    files:
      edits.py: |
        def mismatches(a, b):
            """How many places differ, plus the gap between the two lengths."""
            differing = sum(x «!=¦==» y for x, y in zip(a, b))
            return differing «+¦-» «abs(len(a) - len(b))¦(len(a) - len(b))»


        def next_costs(above, letter, target):
            """The next row of an edit-distance table. Inserting, deleting and replacing each cost 1."""
            row = [«above[0] + 1¦above[0]»]
            for i, other in enumerate(target):
                replace = above[i] + (letter «!=¦==» other)
                row.append(«min¦max»(replace, above[i + 1] + 1, row[-1] + 1))
            return row
      main.py: |
        from edits import mismatches, next_costs


        def levenshtein(source, target):
            """The fewest insertions, deletions and replacements that turn `source` into `target`."""
            row = list(range(«len(target) + 1¦len(target)»))
            for letter in source:
                row = next_costs(row, letter, target)
            return «row[-1]¦row[0]¦min(row)»


        def near_misses(word, options, limit):
            """The options, in the order given, at most `limit` mismatches from `word`, but not `word`."""
            others = [option for option in «options¦sorted(options)» if option «!=¦==» word]
            return [option for option in others if mismatches(word, option) «<=¦<» limit]
    arguments:
      mismatches: [{text: abc, length: [0, 5]}, {text: abc, length: [0, 5]}]
      next_costs: [{one_of: [[0, 1, 2, 3], [1, 1, 2, 3], [1, 0, 1, 2], [2, 1, 1, 2]]}, *letter,
        {text: abc, length: [3, 3]}]
      levenshtein: [{text: abc, length: [0, 4]}, {text: abc, length: [0, 4]}]
      near_misses: [{text: ab, length: [2, 3]}, {list: {text: ab, length: [2, 3]}, length: [0, 4]}, {between: [1, 2]}]

  - name: knapsack
    files:
      loads.py: |
        def subset_sums(weights):
            """The distinct sums of all subsets, the empty one too, sorted."""
            totals = «{0}¦set()»
            for weight in weights:
                totals «|=¦=» {total «+¦*» weight for total in totals}
            return sorted(totals)


        def lightest_first(weights, capacity):
            """The weights packed, lightest first, while their sum is at most `capacity`."""
            packed = []
            for weight in «sorted(weights)¦weights»:
                if «sum(packed)¦len(packed)» + weight «<=¦<» capacity:
                    packed.append(weight)
            return packed
      main.py: |
        from loads import subset_sums


        def spare_room(weights, capacity):
            """The least room that some of the weights can leave. An exact fit leaves 0."""
            fitting = [total for total in subset_sums(weights) if total «<=¦<» capacity]
            return «capacity - max(fitting)¦max(fitting)¦capacity - min(fitting)»


        def best_haul(items, capacity):
            """The most value that fits, using each [weight, value] item at most once."""
            best = [0] * (capacity + 1)
            for «weight, value¦value, weight» in items:
                for room in «reversed(range(weight, capacity + 1))¦range(weight, capacity + 1)»:
                    best[room] = max(best[room], best[«room - weight¦room»] + value)
            return best[capacity]
    arguments:
      subset_sums: [{list: {between: [1, 9]}, length: [0, 3]}]
      lightest_first: [{list: {between: [1, 6]}}, {between: [3, 12]}]
      spare_room: [{list: {between: [1, 9]}, length: [0, 4]}, {between: [3, 12]}]
      best_haul: [{list: {record: [{between: [1, 5]}, *digit]}, length: [0, 4]}, {between: [2, 8]}]

  - name: heaps
    files:
      family.py: |
        def parent_of(index):
            """The parent's index in a heap kept as a list: 1 and 2 have parent 0. The root, 0, has None."""
            if index «==¦!=» 0:
                return None
            return «(index - 1)¦index» «//¦%» 2


        def children_of(index, size):
            """The indexes of a node's children, left first, in a heap of `size` items. Those of 0 are 1 and 2."""
            left = «2 * index + 1¦2 * index»
            return [child for child in (left, «left + 1¦left + 2») if child «<¦<=» size]
      main.py: |
        from family import parent_of


        def is_min_heap(values):
            """Whether no value is smaller than its parent. Equal values are allowed."""
            below_root = range(«1¦2», len(values))
            return «all¦any»(values[parent_of(i)] «<=¦<» values[i] for i in below_root)


        def heap_push(heap, value):
            """A copy of a min-heap with the value added at the end and swapped up until its parent is no larger."""
            out, at = heap + [value], «len(heap)¦len(heap) - 1»
            while at > «0¦2» and out[parent_of(at)] «>¦<» out[at]:
                up = parent_of(at)
                out[up], out[at] = out[at], out[up]
                at = up
            return out
    arguments:
      parent_of: [{between: [0, 14]}]
      children_of: [*node, {between: [5, 10]}]
      is_min_heap: [{list: *node, length: [1, 4]}]
      heap_push: [{sorted: {list: *n}}, *n]

  - name: roman numerals
    files:
      numerals.py: |
        def symbol_values(numeral):
            """The value of each symbol, in order and in either case: I is 1, V 5, X 10, L 50 and C 100."""
            worth = dict(zip(«"IVXLC"¦"IVXCL"», (1, 5, 10, 50, 100)))
            return [worth[symbol] for symbol in «numeral.upper()¦numeral¦numeral.lower()»]


        def roman_place(digit, one, five, ten):
            """A digit from 0 to 9 in these symbols. With I, V and X: 3 is III, 4 is IV, 7 is VII and 9 is IX."""
            if digit in (4, 9):
                return one + («five if digit == 4 else ten¦ten if digit == 4 else five»)
            return (five if digit «>=¦>» 5 else "") + one * «(digit % 5)¦digit»
      main.py: |
        from numerals import roman_place, symbol_values


        def from_roman(numeral):
            """The number that a numeral stands for. A symbol right before a larger one is subtracted."""
            values = symbol_values(numeral)
            total = 0
            for value, after in zip(values, «values[1:] + [0]¦values[1:]»):
                total += -value if value «<¦<=¦>» after else value
            return total


        def to_roman(number):
            """A number from 1 to 99 as a Roman numeral: 47 is XLVII."""
            «tens, units¦units, tens» = divmod(number, 10)
            front = roman_place(tens, «"X", "L", "C"¦"X", "C", "L"»)
            return front + roman_place(«units¦number», "I", "V", "X")
    arguments:
      symbol_values: [{text: IVXLCivx, length: [1, 4]}]
      roman_place: [*digit, {one_of: [I, i]}, {one_of: [V, v]}, {one_of: [X, x]}]
      from_roman: [{one_of: [I, III, IV, VI, IX, XII, XIV, XIX, XX, XL, LVIII, XC, XCIX, CC]}]
      to_roman: [{between: [1, 99]}]

  - name: sliding windows
    files:
      frames.py: |
        def windows_of(items, size):
            """Every slice of `size` items in a row, from left to right. They overlap."""
            last = len(items) «-¦+» size
            return [items[i : «i + size¦size»] for i in range(«last + 1¦last»)]


        def all_different(items):
            """Whether no item appears twice, anywhere in the list."""
            for i, item in enumerate(items):
                if item in items[«:i¦: i + 1¦i - 1 : i»]:
                    return False
            return «True¦None»
      main.py: |
        from frames import all_different, windows_of


        def widest_swing(values, size):
            """The largest gap between the highest and lowest value of one window, or 0 if no window fits."""
            swings = [max(window) - «min(window)¦window[0]» for window in windows_of(values, size)]
            return «max(swings, default=0)¦max(swings)¦min(swings, default=0)»


        def marker_end(items, size):
            """How many items have been read when the last `size` first all differ, or None if they never do."""
            for start, window in enumerate(windows_of(items, size)):
                if «all_different(window)¦all_different(items)¦not all_different(window)»:
                    return «start + size¦start + size - 1»
            return None
    arguments:
      windows_of: [*numbers, {between: [1, 3]}]
      all_different: [{list: *digit}]
      widest_swing: [*numbers, {between: [2, 3]}]
      marker_end: [{list: *goals, length: [1, 7]}, {between: [2, 3]}]

  - name: code breaking game
    files:
      pegs.py: |
        def exact_pegs(secret, guess):
            """How many places hold the same colour in both codes."""
            matched = «0¦1»
            for i in range(«len(secret)¦1, len(secret)»):
                if «guess[i] == secret[i]¦guess[i] in secret»:
                    matched += 1
            return matched


        def common_pegs(secret, guess):
            """How many pegs the codes share in any place: each colour counts as often as it is in both."""
            colours = «set(guess)¦list(guess)»
            return sum(«min¦max»(secret.count(own), «guess¦secret».count(own)) for own in colours)
      main.py: |
        from pegs import common_pegs, exact_pegs


        def peg_feedback(secret, guess):
            """[black, white]: the pegs in the right place, and the other shared pegs."""
            black = exact_pegs(secret, guess)
            white = «common_pegs(secret, guess)¦len(secret)» «-¦+» black
            return «[black, white]¦[white, black]»


        def solved_on(secret, guesses, allowed):
            """The turn, from 1, of the first right guess, or None if none of the first `allowed` is right."""
            for turn, guess in enumerate(«guesses[:allowed]¦guesses¦guesses[allowed:]», «1¦0»):
                if guess == secret:
                    return turn
            return None
    arguments:
      exact_pegs: [{text: rgby, length: [4, 4]}, {text: rgby, length: [4, 4]}]
      common_pegs: [{text: rgby, length: [4, 4]}, {text: rgby, length: [4, 4]}]
      peg_feedback: [{text: rgby, length: [4, 4]}, {text: rgby, length: [4, 4]}]
      solved_on: [{text: rg, length: [2, 2]}, {list: {text: rg, length: [2, 2]}}, {between: [1, 4]}]

dev:
  - name: marks
    files:
      scale.py: |
        def letter(mark):
            """A from 90 up, B from 80, C from 70, D from 60, and F below."""
            for floor, name in «zip((90, 80, 70, 60), "ABCD")¦zip((60, 70, 80, 90), "DCBA")»:
                if mark «>=¦>» floor:
                    return name
            return «"F"¦None»


        def drop_lowest(marks):
            """The marks in their order, less the first of the lowest. A lone mark is kept."""
            if len(marks) «<¦<=» 2:
                return marks
            place = marks.index(«min¦max»(marks))
            return marks[:place] + marks[«place + 1¦place» :]
      main.py: |
        from scale import drop_lowest


        def final_mark(homework, exam):
            """40% the mean homework, without its lowest mark, and 60% the exam."""
            kept = «drop_lowest(homework)¦homework»
            mean = sum(kept) / len(«kept¦homework»)
            return «0.4 * mean + 0.6 * exam¦0.6 * mean + 0.4 * exam»


        def ranks(marks):
            """Each mark's rank. The highest is 1; equal marks share a rank, and the next ones are skipped."""
            return [«1 + ¦»sum(other «>¦>=» mark for other in «marks¦set(marks)») for mark in marks]
    arguments:
      letter: [{one_of: [0, 25, 40, 59, 60, 65, 69, 70, 79, 80, 85, 90, 100]}]
      drop_lowest: [{list: *digit}]
      final_mark: [{list: {between: [40, 100]}, length: [2, 6]}, {between: [40, 100]}]
      ranks: [{list: {between: [1, 5]}}]

  - name: paths
    files:
      pieces.py: |
        def parts(path):
            """The names between the slashes, leaving out empty ones and "."."""
            names = path.split(«"/"¦"/", 1»)
            return [name for name in names if «name and name != "."¦name¦name != "."»]


        def extension(name):
            """What follows the last dot, in lower case. A name with no dot after its start has ""."""
            dot = name.«rfind¦find»(".")
            return name[«dot + 1¦dot» :]«.lower()¦» if dot > 0 else ""
      main.py: |
        from pieces import parts


        def normalise(path):
            """The path from the root, with each ".." undoing the name before it, if there is one."""
            kept = []
            for name in parts(path):
                if name != "..":
                    kept.append(name)
                «elif kept¦else»:
                    kept.pop(«¦0»)
            return «"/" + ¦»"/".join(kept)


        def common_folder(a, b):
            """The leading names that two paths share, as a list."""
            shared = []
            for left, right in zip(parts(a), «parts(b)¦parts(a)»):
                if left «!=¦==» right:
                    «break¦continue»
                shared.append(left)
            return shared
    arguments:
      parts: [*path]
      extension: [{one_of: ["a.txt", "b.tar.gz", "C.PY", notes, "x.y.Z", ".env", ".git", README, "d.Md", "e.f.g"]}]
      normalise: [*path]
      common_folder: [*path, *path]

  - name: pages
    files:
      limits.py: |
        def page_count(items, size):
            """How many pages these items fill. Even none take one page."""
            full, rest = divmod(«items, size¦items, size + 1»)
            pages = full + «(rest > 0)¦rest¦1»
            return max(1, pages)


        def clamp(value, low, high):
            """The nearest number to the value from low to high."""
            if value < low:
                return «low¦high»
            return «min(value, high)¦max(value, high)¦min(value, high - 1)»
      main.py: |
        from limits import clamp, page_count


        def page(items, number, size):
            """The items of a page, counted from 1. A number past the end gives the last page."""
            number = «clamp(number, 1, page_count(len(items), size))¦max(number, 1)»
            start = «(number - 1)¦number» * size
            return items[start : «start + size¦size»]


        def links(current, last):
            """The pages within two of the current one, itself left out, from 1 to last."""
            low, high = clamp(current - 2, «1¦0», last), clamp(current + 2, 1, last)
            return [number for number in range(low, «high + 1¦high»)« if number != current¦»]
    arguments:
      page_count: [{between: [0, 20]}, {between: [1, 5]}]
      clamp: [{between: [-3, 12]}, {between: [0, 3]}, {between: [4, 8]}]
      page: [*numbers, {between: [1, 3]}, {between: [1, 3]}]
      links: [{between: [1, 6]}, {between: [6, 8]}]

  - name: csv lines
    files:
      cells.py: |
        def split_cells(line):
            """The comma-separated cells, without spaces at either end. Empty cells are kept."""
            cells = line.split(«","¦",", 1»)
            return [«cell.strip()¦cell.lstrip()¦cell» for cell in cells]


        def quote_cell(cell):
            """A cell with a comma or a space goes between single quotes. Any other is unchanged."""
            if "," in cell «or¦and» " " «in¦not in» cell:
                return «f"'{cell}'"¦f"'{cell}"»
            return cell
      main.py: |
        from cells import split_cells


        def to_record(header, line):
            """A dict from each name in the header list to its cell. Cells that the line lacks are None."""
            cells = split_cells(line)
            cells += [«None¦""»] * (len(header) - «len(cells)¦len(line)»)
            return dict(zip(«header, cells¦cells, header»))


        def column_total(lines, column):
            """The sum of a column, counted from 0, below the first line. Empty cells are skipped."""
            total = 0
            for line in «lines[1:]¦lines¦lines[:-1]»:
                cell = split_cells(line)[«column¦column - 1»]
                if cell:
                    total «+=¦=» int(cell)
            return total
    arguments:
      split_cells: [{text: "ab, ,", length: [0, 8]}]
      quote_cell: [{text: "abc, ", length: [0, 4]}]
      to_record: [{one_of: [[id, tag], [id, tag, size]]}, {join: {list: *name, length: [1, 3]}, with: ","}]
      column_total: [{list: {join: {list: {one_of: ["", 1, 4, 7]}, length: [2, 2]}, with: ","}, length: [1, 4]},
          {between: [0, 1]}]

  - name: income tax
    files:
      bands.py: |
        def taxable(income, children):
            """Income less an allowance, never below 0. The allowance is 100, plus 20 a child for up to 3."""
            allowance = 100 «+¦-» 20 * «min(children, 3)¦children»
            return «max(income - allowance, 0)¦income - allowance»


        def banded_tax(amount):
            """10% of the first 200 and 40% of the rest, rounded down."""
            low = «min¦max»(amount, 200)
            high = amount - «low¦200»
            return (low * 10 + «high¦amount» * 40) // 100
      main.py: |
        from bands import banded_tax, taxable


        def tax_refund(income, children, paid):
            """What was paid beyond the tax on the taxable income. It is negative if tax is still owed."""
            due = banded_tax(«taxable(income, children)¦income¦taxable(children, income)»)
            return «paid - due¦due - paid¦abs(paid - due)»


        def instalments(owed, count):
            """Split a sum into `count` equal whole payments, with the remainder added to the first."""
            payments = [owed «//¦/» count] * count
            payments[«0¦-1»] «+=¦=» owed % count
            return payments
    arguments:
      taxable: [{between: [50, 400]}, {between: [0, 5]}]
      banded_tax: [{between: [0, 500]}]
      tax_refund: [{between: [100, 600]}, *goals, {between: [0, 90]}]
      instalments: [{between: [10, 99]}, {between: [1, 4]}]

  - name: ring buffer
    files:
      ring.py: |
        def slot_after(slot, steps, size):
            """The slot `steps` places on in a ring of `size` slots, numbered from 0."""
            ahead = slot «+¦-» steps
            return «ahead % size¦ahead // size¦min(ahead, size - 1)»


        def slots_used(head, tail, size):
            """How many slots lie from `head` up to but not including `tail`, wrapping round. Equal means empty."""
            if tail «>=¦>» head:
                return «tail - head¦tail - head + 1»
            return size - «head + tail¦head - tail»
      main.py: |
        from ring import slot_after


        def read_ring(slots, head, count):
            """The `count` items from slot `head` on, wrapping round."""
            places = [slot_after(head, i, «len(slots)¦count») for i in range(«count¦1, count + 1»)]
            return [«slots[place]¦place» for place in places]


        def write_ring(slots, tail, items):
            """A copy with the items written in order from slot `tail` on, wrapping round."""
            out = list(slots)
            for item in «items¦reversed(items)»:
                out[tail] «=¦+=» item
                tail = slot_after(tail, «1¦-1», len(out))
            return «out¦slots»
    arguments:
      slot_after: [*node, *digit, {between: [5, 8]}]
      slots_used: [*node, *node, {between: [5, 8]}]
      read_ring: [{list: *n, length: [4, 5]}, *goals, *node]
      write_ring: [{list: *digit, length: [4, 5]}, *goals, {list: *n, length: [0, 3]}]

  - name: dice
    files:
      throws.py: |
        def face_tally(dice):
            """How many dice show each face, as a list for the faces 1 to 6."""
            tally = [0] * «6¦7»
            for face in dice:
                tally[«face - 1¦face»] «+=¦=» 1
            return tally


        def keep_best(dice, count):
            """The sum of the `count` highest dice."""
            ranked = «sorted(dice, reverse=True)¦sorted(dice)»
            return «sum¦max»(ranked[«:count¦count:»])
      main.py: |
        from throws import face_tally


        def of_a_kind(dice, needed):
            """The sum of all the dice if some face shows at least `needed` times, or else 0."""
            most = «max¦min»(face_tally(dice))
            if most «>=¦==» needed:
                return «sum(dice)¦sum(set(dice))»
            return 0


        def ways_to_throw(total, sides):
            """How many ordered throws of two dice, with faces 1 to `sides`, add up to `total`."""
            faces = range(«1¦0», «sides + 1¦sides»)
            return sum(1 for a in faces for b in faces if a + b «==¦<=» total)
    arguments:
      face_tally: [{list: {between: [1, 6]}}]
      keep_best: [{list: {between: [1, 6]}, length: [3, 5]}, {between: [1, 3]}]
      of_a_kind: [{list: {between: [1, 6]}, length: [5, 5]}, {between: [2, 3]}]
      ways_to_throw: [{between: [2, 12]}, {one_of: [4, 6, 8]}]

  - name: histograms
    files:
      buckets.py: |
        def bucket_of(value, width, count):
            """Which of `count` buckets, from 0 and each `width` wide, holds a value. The last takes any overflow."""
            index = value «//¦%» width
            return «min¦max»(index, «count - 1¦count»)


        def bars(heights, cap):
            """A bar of # for each height, cut to at most `cap` long. A height of 0 is drawn as a dot."""
            lengths = [«min(height, cap)¦height¦height % cap» for height in heights]
            return ["#" * length if length > «0¦1» else "." for length in lengths]
      main.py: |
        from buckets import bucket_of


        def histogram(values, width, count):
            """How many of the values, repeats included, fall in each of the `count` buckets."""
            heights = [0] * count
            for value in «values¦set(values)»:
                heights[bucket_of(value, «width, count¦count, width»)] += «1¦value»
            return heights


        def peaks(heights):
            """The indexes of the bars strictly taller than the bar on each side. The two end bars never count."""
            found = []
            for i in range(«1¦0», len(heights) - 1):
                if heights[i] «>¦>=» «max¦min»(heights[i - 1], heights[i + 1]):
                    found.append(«i¦heights[i]»)
            return found
    arguments:
      bucket_of: [*n, {between: [2, 5]}, {between: [2, 5]}]
      bars: [{list: {between: [0, 6]}, length: [0, 4]}, {between: [2, 5]}]
      histogram: [{list: *digit}, {between: [2, 4]}, {between: [2, 4]}]
      peaks: [{list: *node, length: [2, 7]}]

test:
  - name: bases
    files:
      digits.py: |
        def to_digits(n, base):
            """The digits of a number that is not negative, the most significant first."""
            digits = []
            while n «>=¦> 2 *» base:
                digits.append(n % «base¦10»)
                n //= base
            digits.append(n)
            return «digits[::-1]¦digits»


        def from_digits(digits, base):
            """The number with these digits, the most significant first."""
            n = «0¦1»
            for digit in «digits¦reversed(digits)»:
                n = «n * base + digit¦(n + digit) * base»
            return n
      main.py: |
        from digits import to_digits


        def to_hex(n):
            """Write 255 as "ff", and -16 as "-10"."""
            sign = "-" if n «<¦>» 0 else ""
            body = "".join("0123456789abcdef"[digit] for digit in to_digits(abs(n), «16¦15»))
            return «sign + body¦body + sign»


        def luhn(digits):
            """The last digit of a sum in which every second digit from the right is doubled, less 9 if over 9."""
            total = 0
            for place, digit in enumerate(«reversed(digits)¦digits»):
                if place % 2 == «1¦0»:
                    digit = digit * 2 - 9 if digit «>¦>=» 4 else digit * 2
                total += digit
            return total % 10
    arguments:
      to_digits: [{between: [0, 200]}, {between: [2, 9]}]
      from_digits: [{list: {between: [0, 2]}, length: [1, 4]}, {between: [3, 9]}]
      to_hex: [{between: [-300, 300]}]
      luhn: [{list: *digit, length: [2, 5]}]

  - name: graphs
    files:
      edges.py: |
        def neighbours(edges, node):
            """The nodes that share an edge with this one, sorted and once each. Edges have no direction."""
            found = [b for a, b in edges if a == node]
        «    found += [a for a, b in edges if b == node]
        ¦»    return «sorted(set(found))¦sorted(found)¦sorted(set(found))[1:]»


        def degrees(edges):
            """For each of the nodes 0 to 4, how many ends of edges it has."""
            counts = [0] * «5¦4»
            for a, b in edges:
                counts[a] «+=¦=» 1
                counts[«b¦a»] += 1
            return counts
      main.py: |
        from edges import neighbours


        def distances(edges, start):
            """[node, fewest edges from the start] for each node that can be reached, sorted."""
            found, queue = {start: «0¦1»}, [start]
            for node in queue:
                for other in neighbours(edges, «node¦start»):
                    if other not in found:
                        found[other] = «found[node] + 1¦len(found)»
                        queue.append(other)
            return sorted(map(list, found.items()))


        def triangles(edges):
            """How many sets of three nodes, among 0 to 4, are all neighbours of each other."""
            count = 0
            for a in range(«5¦1, 5»):
                for b in neighbours(edges, a):
                    count += sum(«a < b < c¦a < b» and c in neighbours(edges, «a¦b») for c in neighbours(edges, b))
            return count
    arguments:
      neighbours: [*edges, *node]
      degrees: [*edges]
      distances: [*edges, *node]
      triangles: [{list: *edge, length: [4, 8]}]

  - name: wrapping
    files:
      cells.py: |
        def pad(text, width):
            """The text centred in this width. An odd space goes on the right."""
            spare = max(0, width - len(text))
            left = «spare // 2¦(spare + 1) // 2¦spare»
            return " " * left + text + " " * «(spare - left)¦left»


        def shorten(text, width):
            """The text if it fits, or else its start and "...", at exactly this width."""
            if len(text) «<=¦<» width:
                return text
            return text[«: width - 3¦:width¦3 - width :»] + "..."
      main.py: |
        from cells import shorten


        def wrap(words, width):
            """Lines of as many words as fit the width, with single spaces between."""
            lines = [words[0]]
            for word in «words[1:]¦words»:
                if len(lines[-1]) + «1 + ¦»len(word) «<=¦<» width:
                    lines[-1] += " " + word
                else:
                    lines.append(word)
            return lines


        def numbered(items, width):
            """Lines such as "1. tea, ok", counted from 1, each shortened to the width."""
            lines = [f"{number}. {item}, ok" for number, item in enumerate(items«, 1¦»)]
            return [«shorten(line, width)¦line[:width]¦shorten(line, width - 1)» for line in lines]
    arguments:
      pad: [*name, {between: [2, 9]}]
      shorten: [{text: abc, length: [3, 8]}, {between: [4, 6]}]
      wrap: [{list: {one_of: [a, be, sea, deep]}, length: [1, 6]}, {between: [4, 8]}]
      numbered: [{list: {one_of: [a, be, sea]}, length: [0, 3]}, {between: [7, 10]}]

  - name: polynomials
    files:
      terms.py: |
        def evaluate(coefficients, x):
            """The value at x. Coefficients start with the constant term."""
            total = 0
            for power, coefficient in enumerate(coefficients«¦, 1»):
                total += «coefficient * x**power¦(coefficient * x) ** power¦coefficient * x * power»
            return total


        def trim(coefficients):
            """The coefficients without the zeros at their end."""
            kept = list(coefficients)
            «while¦if» «kept and ¦»kept[-1] «==¦<=» 0:
                kept.pop()
            return kept
      main.py: |
        from terms import trim


        def add(a, b):
            """The sum of two polynomials, trimmed. Coefficients start with the constant term."""
            total = [0] * «max¦min»(len(a), len(b))
            for coefficients in (a, b):
                for power, coefficient in enumerate(coefficients):
                    total[power] «+=¦=» coefficient
            return «trim(total)¦total»


        def derivative(coefficients):
            """The derivative, trimmed."""
            scaled = [«power¦(power + 1)» * coefficient for power, coefficient in enumerate(coefficients)]
            return trim(«scaled[1:]¦scaled¦scaled[:-1]»)
    arguments:
      evaluate: [{list: *digit, length: [1, 4]}, {between: [-3, 4]}]
      trim: [{list: {one_of: [0, 0, 1, -2]}}]
      add: [{list: {between: [-1, 1]}, length: [0, 4]}, {list: {between: [-1, 1]}, length: [0, 4]}]
      derivative: [{list: {between: [0, 3]}, length: [0, 4]}]

  - name: league
    files:
      results.py: |
        def points(scored, conceded):
            """3 for a win, 1 for a draw and 0 for a loss."""
            if scored «>¦>=» conceded:
                return «3¦2»
            return 1 if scored «==¦<» conceded else 0


        def streak(results):
            """The most "W" results in a row."""
            best = current = 0
            for result in results:
                current = current + 1 if result «== "W"¦!= "L"» else «0¦current»
                best = «max(best, current)¦current»
            return best
      main.py: |
        from results import points


        def standings(matches):
            """Each team's points, from matches of [home, away, home goals, away goals]."""
            table = {}
            for home, away, home_goals, away_goals in matches:
                table[home] = «table.get(home, 0) + ¦»points(home_goals, away_goals)
                table[away] = table.get(«away¦home», 0) + points(«away_goals, home_goals¦home_goals, away_goals»)
            return table


        def goal_difference(matches, team):
            """The goals that a team scored, less those that it conceded."""
            difference = 0
            for home, away, home_goals, away_goals in matches:
                if home == team:
                    difference += «home_goals - away_goals¦home_goals»
                if away «==¦!=» team:
                    difference «-=¦+=» home_goals - away_goals
            return difference
    arguments:
      points: [*goals, *goals]
      streak: [{text: WWLD, length: [0, 8]}]
      standings: [*matches]
      goal_difference: [*matches, *name]

  - name: versions
    files:
      numbering.py: |
        def parse(version):
            """Three numbers from "1.2.3" or "v1.2". Missing ones are 0."""
            numbers = [«int(part)¦part» for part in version«.lstrip("v")¦».split(".")]
            return «numbers + [0] * (3 - len(numbers))¦[0] * (3 - len(numbers)) + numbers»


        def show(numbers):
            """Write [1, 2, 3] as "v1.2.3"."""
            return «"v" + ¦»".".join(«map(str, numbers)¦numbers¦map(str, numbers[:2])»)
      main.py: |
        from numbering import parse, show


        def bump(version, place):
            """Add 1 to the number at this place, counted from 0, and set those after it to 0."""
            numbers = parse(version)
            numbers[place] «+=¦=» 1
            for later in range(«place + 1¦place¦place + 2», 3):
                numbers[later] = 0
            return show(numbers)


        def newest(versions):
            """The highest version by its numbers, written out in full."""
            best = «max¦min»(versions«, key=parse¦»)
            return «show(parse(best))¦best»
    arguments:
      parse: [*version]
      show: [{list: *n, length: [3, 3]}]
      bump: [*version, {between: [0, 2]}]
      newest: [{list: *version, length: [1, 4]}]

  - name: life
    files:
      rules.py: |
        def inside(row, column, size):
            """Whether a cell lies on a square board, counted from 0."""
            return 0 «<=¦<» row < size «and¦or» 0 <= column «<¦<=» size


        def fate(alive, neighbours):
            """Whether a cell lives on: a live one with 2 or 3 neighbours, a dead one with exactly 3."""
            if alive:
                return «neighbours in (2, 3)¦neighbours >= 2¦neighbours < 2»
            return neighbours «==¦>=» 3
      main.py: |
        from rules import inside


        def around(board, row, column):
            """How many of the up to eight cells that touch this one are alive."""
            total = 0
            for r in range(row - 1, «row + 2¦row + 1»):
                for c in range(«column - 1¦column», column + 2):
                    if inside(r, c, len(board)):
                        total += board[r][c]
            return total« - board[row][column]¦»


        def population(board):
            """The live cells of each column, from left to right."""
            counts = [0] * len(board)
            for row in «board¦board[:-1]»:
                for column, cell in enumerate(row):
                    counts[«column¦-column»] += «cell¦1»
            return counts
    arguments:
      inside: [{between: [-1, 3]}, {between: [-1, 3]}, {between: [2, 3]}]
      fate: [*flag, {between: [0, 8]}]
      around: [*board, {between: [0, 2]}, {between: [0, 2]}]
      population: [*board]
