"""The quickstart with a real model, sentence-transformers/all-MiniLM-L6-v2. It needs the `minilm` extra."""

from minilm import embed
from quickstart import main

if __name__ == "__main__":
    main(embed, match=0.8, non_match=0.4)
