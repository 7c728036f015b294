# The easy level's programs: one function, in which one operation stands for another of its family.
# `operations` has two ways for a docstring to ask for each. A shape is a function with the operation left open as {}:
# its signature, its docstring, the expression that it returns, and how its tests draw its arguments.
# Splits share no shape, but do share the words that name an operation.

# Inputs that several functions take. `draw` in programs.py says what each form means.
inputs:
  - &n {between: [2, 20]}
  - &small {between: [1, 4]}
  - &list {list: *n, length: [2, 3]}
  - &few {list: *small, length: [2, 3]}
  - &word {one_of: [oAk, fIg, reD, teA, sKy, inK, oWl, maP]}
  - &phrase {join: {record: [{one_of: [" "]}, *word, {one_of: ["", " "]}]}}
  - &token {one_of: ["7", "42", "305", "18", ab, cat, x, Go, OK, AB, "A1", "B2", "Z9", " ", "  ", "   ", "a-1"]}

families:
  - operations:
      max: [largest, highest]
      min: [smallest, lowest]
      sum: [total, sum]
      len: [number, count]
    train:
      - ["figure(prices)", "Return the {} of the prices.", "{}(prices)", [*list]]
      - ["pooled(old, new)", "Find the {} of all the scores.", "{}(old + new)", [*list, *list]]
      - ["spread(steps)", "The {} of the step sizes.", "{}([abs(s) for s in steps])", [*list]]
      - ["caption(ages)", "Give the {} of the ages, as text.", "str({}(ages))", [*list]]
    dev:
      - ["later(times)", "Get the {} of the later times.", "{}(times[1:])", [{list: *n, length: [3, 4]}]]
    test:
      - ["per_row(rows)", "For each row, the {} of its cells.", "[{}(r) for r in rows]", [{list: *list, length: [1, 1]}]]
      - ["report(sales)", "Report the {} of the sales.", "dict(value={}(sales))", [*list]]
      - ["squares(sides)", "Compute the {} of the areas.", "{}([s * s for s in sides])", [*list]]

  - operations:
      upper: [in capitals, in upper case]
      lower: [in small letters, in lower case]
      title: [as a headline, in title case]
      strip: [without outer spaces, trimmed]
    train:
      - ["tidy(name)", "Return the name {}.", "name.{}()", [*phrase]]
      - ["greet(guest)", "Greet the guest, written {}.", "'Hi ' + guest.{}()", [*phrase]]
      - ["labels(tags)", "Every tag, {}.", "[t.{}() for t in tags]", [{list: *phrase, length: [1, 2]}]]
      - ["first(lines)", "Give the first line {}.", "lines[0].{}()", [{list: *phrase, length: [1, 2]}]]
    dev:
      - ["quote(remark)", "Quote the remark {}.", "'(%s)' % remark.{}()", [*phrase]]
    test:
      - ["entry(city)", "Store the city {}.", "dict(city=city.{}())", [*phrase]]
      - ["both(head, tail)", "Join two parts, {}.", "(head + tail).{}()", [*phrase, *word]]
      - ["echo(sound)", "Repeat the sound {}.", "sound.{}() * 2", [*phrase]]

  - operations:
      "+": [plus, increased by]
      "-": [minus, reduced by]
      "*": [times, multiplied by]
      "/": [divided by, over]
    train:
      - ["combine(a, b)", "Return a {} b.", "a {} b", [*n, *n]]
      - ["adjust(price)", "Give the price {} four.", "price {} 4", [*n]]
      - ["apply(values, k)", "Each value {} k.", "[v {} k for v in values]", [{list: *n, length: [1, 2]}, *n]]
      - ["ends(pair)", "Find the first {} the second.", "pair[0] {} pair[1]", [{record: [*n, *n]}]]
    dev:
      - ["show(x, y)", "Write x {} y as text.", "str(x {} y)", [*n, *n]]
    test:
      - ["result(score, bonus)", "Report the score {} the bonus.", "dict(value=score {} bonus)", [*n, *n]]
      - ["rough(mass, load)", "Round the mass {} the load.", "round(mass {} load, 1)", [*n, *n]]
      - ["scaled(items, n)", "Compute the total {} n.", "sum(items) {} n", [*list, *n]]

  - operations:
      ">": [above, greater than]
      "<": [below, less than]
      "==": [equal to, the same as]
      "!=": [different from, other than]
    train:
      - ["check(a, b)", "Whether a is {} b.", "a {} b", [*small, *small]]
      - ["keep(values, k)", "Keep the values {} k.", "[v for v in values if v {} k]", [*few, *small]]
      - ["sized(items, n)", "Tell if the length is {} n.", "len(items) {} n", [*few, *small]]
      - ["alarm(heat, limit)", "Ring if heat is {} the limit.", "'ring' if heat {} limit else ''", [*small, *small]]
    dev:
      - ["flags(ages, bar)", "Mark each age {} the bar.", "[a {} bar for a in ages]", [*few, *small]]
    test:
      - ["tally(marks, goal)", "Count the marks {} the goal.", "sum(m {} goal for m in marks)", [*few, *small]]
      - ["opening(bids, ask)", "Is the first bid {} the ask?", "bids[0] {} ask", [*few, *small]]
      - ["point(mine, yours)", "Score 1 when mine is {} yours.", "int(mine {} yours)", [*small, *small]]

  - operations:
      isdigit: [digits, numerals]
      isalpha: [letters, alphabetic]
      isspace: [spaces, blank]
      isupper: [capitals, upper case]
    train:
      - ["valid(code)", "Whether the code is all {}.", "code.{}()", [*token]]
      - ["pick(words)", "Keep the words that are {}.", "[w for w in words if w.{}()]", [{list: *token, length: [2, 2]}]]
      - ["amount(line)", "Count the characters that are {}.", "sum(c.{}() for c in line)", [*token]]
      - ["answer(field)", "Say yes if the field is {}.", "'yes' if field.{}() else 'no'", [*token]]
    dev:
      - ["marks(cells)", "Mark the cells that are {}.", "[c.{}() for c in cells]", [{list: *token, length: [1, 2]}]]
    test:
      - ["refuse(key)", "Refuse a key unless it is {}.", "not key.{}()", [*token]]
      - ["found(parts)", "Tell if any part is {}.", "any(p.{}() for p in parts)", [{list: *token, length: [1, 2]}]]
      - ["accept(token)", "Pass on a token only if {}.", "token if token.{}() else None", [*token]]

  - operations:
      union: [in either, in at least one]
      intersection: [in both, common to both]
      difference: [only in the first, missing from the second]
      symmetric_difference: [in exactly one, not shared]
    train:
      - ["merge(a, b)", "Return the items {}.", "sorted(set(a).{}(b))", [*few, *few]]
      - ["size(old, new)", "Count the ids {}.", "len(set(old).{}(new))", [*few, *few]]
      - ["weight(left, right)", "Add up the numbers {}.", "sum(set(left).{}(right))", [*few, *few]]
      - ["rows(pair)", "List the cells {}.", "sorted(set(pair[0]).{}(pair[1]))", [{record: [*few, *few]}]]
    dev:
      - ["falling(xs, ys)", "Rank the values {}.", "sorted(set(xs).{}(ys))[::-1]", [*few, *few]]
    test:
      - ["days(mine, yours)", "Report the days {}.", "dict(days=sorted(set(mine).{}(yours)))", [*few, *few]]
      - ["names(am, pm)", "Name the rooms {}.", "sorted(map(str, set(am).{}(pm)))", [*few, *few]]
      - ["fees(may, june)", "Charge 5 for each seat {}.", "5 * len(set(may).{}(june))", [*few, *few]]
