# The words of the generated texts. The splits share no thing and no name.

things:
  train: [key, ring, coin, map, cup, hat, knife, watch, pen, spoon, letter, ball, drum, scarf, mirror, brush, hammer,
    ticket, wallet, bottle, camera, medal, pipe, kite]
  dev: [lamp, rope, comb, glove, plate, belt]
  test: [book, bell, flag, candle, whistle, vase]
names:
  train: [Ann, Tom, Mia, Ben, Ida, Max, Zoe, Leo, Kim, Joe, Liz, Ned, Sue, Ted, Una, Vic, Fay, Gus, Joy, Ian, Dora,
    Eric, Nora, Omar]
  dev: [Eva, Amy, Pam, Meg, Bea, Rosa]
  test: [Sam, Dan, Roy, Hal, Carl, Paul]
surnames: [Reed, Okafor, Lind, Moreau, Sato, Novak, Diaz, Walsh]
places: [the kitchen, the garden, the office, the barn, the library, the garage, the tower, the shop]
materials: [brass, silver, old, red, small, painted, heavy, green]
holders: [crate, satchel, trunk, basket, sack, chest]
putting: [left, put, hid]
idling: [sang, slept, waited, danced, sat, laughed]

# How one link of a chain is told, and a sentence that is like it and says nothing.
links:
  thing to holder:
    wordings: ["The {} is packed in the {}.", "Someone put the {} into the {}."]
    near_miss: "The {} is not in the {}."
  thing to person:
    wordings: ["The {} is with {}.", "The {} was handed to {}."]
    near_miss: "The {} was never given to {}."
  holder to person:
    wordings: ["The {} is carried by {}.", "The {} was picked up by {}."]
    near_miss: "The {} was refused by {}."
  person to place:
    wordings: ["{} is now in {}.", "{} has gone to {}."]
    near_miss: "{} thought of going to {}, but did not."
