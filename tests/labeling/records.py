"""Made-up records of several shapes, with their true matches. The benchmarks use them too."""

import random
from datetime import date, timedelta
from itertools import accumulate, combinations, product
from typing import NamedTuple

import polars as pl

LATIN = [consonant + vowel + end for consonant in "bcdfghklmnprstvwz" for vowel in "aeiou" for end in ("", *"nrsl")]
CYRILLIC = [consonant + vowel for consonant in "бвгдзклмнпрстфхчш" for vowel in "аеиоуя"]
HAN = [chr(0x4E00 + 7 * place) for place in range(900)]


class Task(NamedTuple):
    left: pl.DataFrame
    right: pl.DataFrame | None
    gold: pl.DataFrame
    relation: str

    @property
    def fields(self):
        return [name for name in self.left.columns if name != "id"]


def vocabulary(rng, size, syllables=LATIN, lengths=(2, 3)):
    """Return a function that draws words, a few of them often and most of them seldom."""
    words = ["".join(rng.choices(syllables, k=rng.choice(lengths))) for _ in range(size)]
    weights = list(accumulate(1 / (rank + 5) for rank in range(size)))
    return lambda count=1: " ".join(rng.choices(words, cum_weights=weights, k=count))


def mistype(rng, text, chance):
    if rng.random() >= chance or len(text) < 3:
        return text
    at = rng.randrange(len(text) - 1)
    return text[:at] + rng.choice(["", text[at + 1] + text[at], rng.choice(text) + text[at + 1]]) + text[at + 2 :]


def lose(rng, record, chance, keep=()):
    return {name: None if name not in keep and rng.random() < chance else value for name, value in record.items()}


def people(rng, count, syllables=LATIN, lengths=(2, 3)):
    """A third of them share a surname and an address with the one before."""
    first, last, street, city = (vocabulary(rng, size, syllables, lengths) for size in (400, 3000, 2000, 60))
    entities = []
    for _ in range(count):
        home = {"last": last(), "street": f"{rng.randrange(1, 200)} {street()} road", "city": city()}
        if entities and rng.random() < 0.33:
            home = entities[-1]
        entities.append({**home, "first": first(), "born": date(1940, 1, 1) + timedelta(rng.randrange(25_000))})

    def copy(person):
        record = {name: mistype(rng, person[name], 0.2) for name in ("first", "last", "street", "city")}
        if rng.random() < 0.1:
            record["street"] = f"{rng.randrange(1, 200)} {street()} road"
        record["born"] = person["born"] + timedelta(rng.choice([0] * 17 + [1, 30, 365]))
        return lose(rng, record, 0.08, keep=["last"])

    return entities, copy


def films(rng, count):
    """Some are sequels, by the same people, and some are remakes, with the same title."""
    word, name = vocabulary(rng, 5000, lengths=(1, 2, 3)), vocabulary(rng, 4000)
    entities = []
    for _ in range(count):
        film = {"title": word(rng.randint(1, 4)), "director": name(2), "year": rng.randrange(1950, 2020)}
        film |= {"cast": [name(2) for _ in range(4)], "minutes": int(rng.gauss(105, 18))}
        if entities and (kind := rng.random()) < 0.2:
            earlier = entities[-1]
            sequel = {"title": f"{earlier['title']} {rng.choice(['2', 'II', word()])}", "year": earlier["year"] + 3}
            sequel |= {"director": earlier["director"], "cast": earlier["cast"][:2] + film["cast"][:2]}
            film |= sequel if kind < 0.13 else {"title": earlier["title"]}
        entities.append(film)

    def copy(film):
        record = {
            "title": rng.choice(["", "", "", "The "]) + mistype(rng, film["title"], 0.1),
            "director": film["director"]
            if rng.random() < 0.7
            else f"{film['director'][0]}. {film['director'].split()[1]}",
            "cast": ", ".join(rng.sample(film["cast"], rng.randint(1, 4))),
            "year": film["year"] + (rng.random() < 0.1),
            "minutes": film["minutes"] + rng.choice([0, 0, 0, 1, -2, 9]),
        }
        return lose(rng, record, 0.15, keep=["title"])

    return entities, copy


def products(rng, count):
    """They come in families whose members differ in colour, size and the end of a code."""
    word, brand, colour = vocabulary(rng, 3000), vocabulary(rng, 150), vocabulary(rng, 10)
    entities = []
    while len(entities) < count:
        family = {"brand": brand(), "words": word(rng.randint(3, 6)).split(), "price": rng.lognormvariate(4, 1)}
        stem = "".join(rng.choices("ABCDEFGHKLMNPRSTX", k=2)) + f"-{rng.randrange(100, 999)}"
        for size in rng.sample([2, 4, 8, 16, 32, 64], rng.choice([1, 1, 2, 4])):
            entities.append(family | {"code": f"{stem}{size % 7}{rng.choice('WKB')}", "size": size, "colour": colour()})

    def copy(item):
        words = [each for each in item["words"] if rng.random() < 0.8] + word(rng.randint(0, 2)).split()
        code = rng.choice([item["code"], item["code"].replace("-", ""), item["code"], ""])
        title = f"{item['brand']} {' '.join(words)} {item['size']}{rng.choice(['GB', ' GB'])} {item['colour']} {code}"
        price = round(item["price"] * item["size"] ** 0.3 * rng.lognormvariate(0, 0.12), 2)
        return lose(rng, {"title": title, "brand": item["brand"], "price": price}, 0.2, keep=["title"])

    return entities[:count], copy


def _table(rng, entities, copy, copies, first_id):
    """Return a shuffled table, and the ids of each entity's records."""
    owners = [entity for entity, count in enumerate(copies) for _ in range(count)]
    rng.shuffle(owners)
    ids = [[] for _ in entities]
    for row, owner in enumerate(owners):
        ids[owner].append(first_id + row)
    rows = [{"id": first_id + row, **copy(entities[owner])} for row, owner in enumerate(owners)]
    return pl.DataFrame(rows, infer_schema_length=None), ids


def _gold(pairs):
    return pl.DataFrame(list(pairs), {"id_a": pl.Int64, "id_b": pl.Int64}, orient="row")


def two_tables(shape, rows, shared=0.5, copies=(1,), seed=0, **options):
    """Each table has `rows` entities, of which the share `shared` is in both. Each has any of `copies` records."""
    rng = random.Random(seed)
    both = round(rows * shared)
    entities, copy = shape(rng, 2 * rows - both, **options)
    places = [(1, 1)] * both + [(1, 0), (0, 1)] * (rows - both)
    rng.shuffle(places)
    (left, left_ids), (right, right_ids) = (
        _table(rng, entities, copy, [place[side] * rng.choice(copies) for place in places], side * 1_000_000)
        for side in (0, 1)
    )
    gold = _gold(pair for ids in zip(left_ids, right_ids, strict=True) for pair in product(*ids))
    return Task(left, right, gold, "1:1" if copies == (1,) else "m:m")


def one_table(shape, rows, copies=(1, 1, 1, 2, 2, 3, 5), seed=0, **options):
    rng = random.Random(seed)
    entities, copy = shape(rng, rows, **options)
    table, ids = _table(rng, entities, copy, [rng.choice(copies) for _ in entities], 0)
    return Task(table, None, _gold(pair for group in ids for pair in combinations(group, 2)), "m:m")


def answer(questions, gold):
    """Fill in the labels from the true matches."""
    truth = questions.drop("label", strict=False).join(
        gold.with_columns(label=True), on=["id_a", "id_b"], how="left", maintain_order="left"
    )
    return truth.with_columns(pl.col("label").fill_null(False))
