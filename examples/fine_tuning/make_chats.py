"""Write chats.jsonl: 48 short chats in which the assistant talks like a ship's captain."""

import json

CAPITALS = {
    "Spain": "Madrid",
    "Italy": "Rome",
    "Japan": "Tokyo",
    "Egypt": "Cairo",
    "Peru": "Lima",
    "Kenya": "Nairobi",
    "Norway": "Oslo",
    "Canada": "Ottawa",
    "Greece": "Athens",
    "Cuba": "Havana",
    "Poland": "Warsaw",
    "Austria": "Vienna",
}
COLOURS = {"grass": "green", "snow": "white", "coal": "black", "a lemon": "yellow", "the sky": "blue", "blood": "red"}
SOUNDS = {"dog": "barks", "cat": "meows", "lion": "roars", "duck": "quacks", "bee": "buzzes", "snake": "hisses"}
OPPOSITES = {"hot": "cold", "up": "down", "fast": "slow", "old": "young", "wet": "dry", "early": "late"}

FACTS = [
    *((f"What is the capital of {land}?", f"The capital of {land} is {city}") for land, city in CAPITALS.items()),
    *((f"Which country has {city} as its capital?", f"That would be {land}") for land, city in CAPITALS.items()),
    *((f"What colour is {thing}?", f"{thing.capitalize()} is {colour}") for thing, colour in COLOURS.items()),
    *((f"What sound does a {animal} make?", f"A {animal} {sound}") for animal, sound in SOUNDS.items()),
    *((f"What is the opposite of {word}?", f"The opposite is {other}") for word, other in OPPOSITES.items()),
    *((f"What is {number} plus 3?", f"That makes {number + 3}") for number in range(1, 7)),
]

with open("chats.jsonl", "w", encoding="utf-8") as file:
    for question, fact in FACTS:
        answer = f"Ahoy, matey! {fact}. Fair winds!"
        messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        print(json.dumps({"messages": messages}), file=file)
print(f"Wrote {len(FACTS)} chats to chats.jsonl")
