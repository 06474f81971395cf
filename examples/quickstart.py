"""Score, search and label a small product list. Letter trigrams stand in for a model, so nothing is downloaded."""

import zlib

import numpy as np
import polars as pl

import simsearch as ss

CATALOGUE = {
    "K-100": "Stainless steel electric kettle, 1.7 l",
    "K-200": "Glass electric kettle, 1 l",
    "H-310": "Wireless noise-cancelling headphones, black",
    "H-320": "Wired earphones with microphone",
    "P-410": "Cast iron frying pan, 28 cm",
    "L-510": "LED desk lamp with dimmer",
}
OFFERS = [
    "electric kettle stainless steel 1.7L",
    "Black wireless headphones (noise cancelling)",
    "28 cm iron skillet",
    "dimmable table lamp",
    "garden hose, 20 m",
]


def trigrams(texts, width=512):
    vectors = np.zeros((len(texts), width), np.float32)
    for vector, text in zip(vectors, texts, strict=True):
        padded = f" {text.lower()} "
        for start in range(len(padded) - 2):
            vector[zlib.crc32(padded[start : start + 3].encode()) % width] += 1
    return vectors


def main(embed, match, non_match):
    names = list(CATALOGUE.values())
    catalogue = pl.DataFrame({"sku": list(CATALOGUE), "product": names, "emb": embed(names)})
    offers = pl.DataFrame({"offer": OFFERS, "emb": embed(OFFERS)})
    pl.Config(
        tbl_hide_dataframe_shape=True,
        tbl_hide_column_data_types=True,
        fmt_str_lengths=50,
        float_precision=2,
        tbl_width_chars=130,
    )

    print("Score: every product against the words 'electric kettle'")
    print(catalogue.select("product", cosine=pl.col("emb").sim.cosine(embed(["electric kettle"])[0])))

    print("\nSearch: the two products nearest to 'wireless earphones'")
    index = ss.Index.build(catalogue, on="emb", id="sku")
    print(index.search(embed(["wireless earphones"]), k=2, columns="product").drop("query"))

    print("\nLabel: each offer's best product is a match (true), is not (false), or needs review (null)")
    labeler = ss.Labeler.from_thresholds(match, non_match)
    matches = ss.join(offers, catalogue, on="emb", k=1)
    print(matches.select("offer", "product", "score", label=labeler.label("score")))


if __name__ == "__main__":
    main(trigrams, match=0.6, non_match=0.2)
