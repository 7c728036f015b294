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
