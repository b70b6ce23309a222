# A small dictionary and a few rules for image captions, to show the format. A language model wrote them from memory.
source: en
target: de
classes:
  feminine: [woman, lady, person, group, street, road, crowd, band, wall, bench, guitar, jacket, hat, stage, city, camera, wave, bag, family, kitchen]
  neuter: [girl, child, kid, baby, shirt, dress, building, bike, bicycle, horse, field, water, boat, car, grass, book, toy, couple, picture, sign, window]
  plural: [men, women, people, children, kids, boys, girls, dogs, players, workers, two, three, four, five, several, some, many]
  preposition: [in, on, with, at, of, from, near, by, behind, under, beside, to]
  verb: [standing, sitting, walking, running, playing, riding, holding, wearing, looking, jumping, working, smiling, talking, eating, watching]
rules:
  # German articles follow the noun's gender, and most of these prepositions take the dative.
  - {word: [a, an], left: preposition, right: feminine, say: einer}
  - {word: [a, an], left: preposition, within: 1, say: einem}
  - {word: [a, an], right: feminine, say: eine}
  - {word: the, left: preposition, right: feminine, say: der}
  - {word: the, left: preposition, within: 1, say: dem}
  - {word: the, right: [feminine, plural], say: die}
  - {word: the, right: neuter, say: das}
  # German has no progressive.
  - {word: [is, are], right: verb, within: 1, say: ""}
  - {word: standing, left: [are, plural], say: stehen}
  - {word: sitting, left: [are, plural], say: sitzen}
  - {word: walking, left: [are, plural], say: gehen}
  - {word: running, left: [are, plural], say: rennen}
  - {word: playing, left: [are, plural], say: spielen}
  - {word: [riding, rides], right: [horse, bull], within: 3, say: reitet}
  - {word: [young], left: plural, say: junge}
  - {word: [young], right: feminine, within: 1, say: junge}
  - {word: [young, little, small], right: neuter, within: 1, say: kleines}
  - {word: black, left: preposition, say: schwarzen}
  - {word: white, left: preposition, say: weißen}
  - {word: red, left: preposition, say: roten}
  - {word: blue, left: preposition, say: blauen}
dictionary: {
  a: ein, an: ein, the: der, and: und, is: ist, are: sind, his: seinem, her: ihrem, their: ihren, some: einige, other: andere,
  another: ein anderer, several: mehrere, many: viele, one: ein, two: zwei, three: drei, four: vier, five: fünf, while: während,
  in: in, on: auf, with: mit, at: an, of: von, to: zu, from: von, for: für, by: an, over: über, under: unter, through: durch,
  into: in, near: in der Nähe von, next to: neben, in front of: vor, behind: hinter, down: entlang, outside: im Freien, around: um,
  a group of: eine Gruppe von, there is: es gibt, together: zusammen, something: etwas, has: hat, have: haben, wearing: in,
  man: Mann, men: Männer, woman: Frau, women: Frauen, lady: Frau, boy: Junge, boys: Jungen, girl: Mädchen, girls: Mädchen,
  child: Kind, children: Kinder, kid: Kind, kids: Kinder, baby: Baby, person: Person, people: Personen, group: Gruppe,
  crowd: Menschenmenge, couple: Paar, worker: Arbeiter, workers: Arbeiter, player: Spieler, players: Spieler, guy: Mann,
  dog: Hund, dogs: Hunde, horse: Pferd, shirt: Hemd, t-shirt: T-Shirt, jacket: Jacke, hat: Mütze, dress: Kleid, pants: Hose,
  glasses: Brille, sunglasses: Sonnenbrille, hair: Haaren, hand: Hand, head: Kopf, bag: Tasche, helmet: Helm, suit: Anzug,
  street: Straße, road: Straße, sidewalk: Gehweg, city: Stadt, building: Gebäude, wall: Wand, window: Fenster, park: Park,
  beach: Strand, water: Wasser, snow: Schnee, grass: Gras, field: Feld, tree: Baum, mountain: Berg, rock: Felsen, air: Luft,
  table: Tisch, bench: Bank, chair: Stuhl, stage: Bühne, ball: Ball, soccer: Fußball, bike: Fahrrad, bicycle: Fahrrad, car: Auto,
  boat: Boot, guitar: Gitarre, camera: Kamera, picture: Bild, book: Buch, toy: Spielzeug, food: Essen, background: Hintergrund,
  black: schwarzer, white: weißer, red: roter, blue: blauer, brown: brauner, green: grünen, yellow: gelben, orange: orangefarbenen,
  young: junger, little: kleiner, small: kleiner, large: großen, old: alter, older: älterer, blond: blonder, asian: asiatischer,
  standing: steht, stands: steht, stand: stehen, sitting: sitzt, sits: sitzt, sit: sitzen, walking: geht, walks: geht, walk: gehen,
  running: rennt, runs: rennt, run: rennen, playing: spielt, plays: spielt, play: spielen, riding: fährt, rides: fährt,
  holding: hält, holds: hält, looking: blickt, looks: blickt, jumping: springt, jumps: springt, working: arbeitet,
  smiling: lächelt, talking: spricht, eating: isst, watching: beobachtet, reading: liest, singing: singt, dancing: tanzt
}
