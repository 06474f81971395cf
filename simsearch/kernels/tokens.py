"""Text as sets of hashed tokens, and what two such sets share.

Text is UTF-8 in lower case, in which every character outside ASCII counts as a letter.
"""

import numpy as np

from simsearch.kernels.jit import Array, helper, kernel

GRAMS, WORDS, CODES, CODE_GRAMS, NUMBERS, RUNS = range(6)
GRAM_LENGTH = 3
RUN_LENGTH = 6  # bytes, with the spaces left out

_SPACE = ord(" ")
_HYPHEN, _SLASH, _UNDERSCORE = ord("-"), ord("/"), ord("_")  # the full stop lies between the first two
_FNV_OFFSET, _FNV_PRIME = np.uint64(0xCBF29CE484222325), np.uint64(0x100000001B3)
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@helper
def _is_digit(byte: int) -> bool:
    return (byte >= 48) & (byte <= 57)


@helper
def _is_in_word(byte: int) -> bool:
    return _is_digit(byte) | ((byte >= 97) & (byte <= 122)) | (byte >= 128)


@helper
def _is_joiner(byte: int) -> bool:
    return ((byte >= _HYPHEN) & (byte <= _SLASH)) | (byte == _UNDERSCORE)


@kernel
def split_words(text: Array, starts: Array, words: Array, word_starts: Array) -> None:
    """Write each row's words with one space before, between and after them.

    Punctuation splits words, but for that inside a code: "a/v str-dg820" becomes " a v strdg820 ".
    """
    size = 0
    for row in range(len(starts) - 1):
        words[size] = _SPACE
        size += 1
        at, stop = starts[row], starts[row + 1]
        while at < stop:
            end, is_code = at, False
            while end < stop and (_is_in_word(text[end]) or _is_joiner(text[end])):
                is_code |= _is_digit(text[end])
                end += 1
            for place in range(at, end + 1):
                if place < end and _is_in_word(text[place]):
                    words[size] = text[place]
                    size += 1
                elif (place == end or not is_code) and words[size - 1] != _SPACE:
                    words[size] = _SPACE
                    size += 1
            at = end + 1
        word_starts[row + 1] = size


@helper
def _hash(words: Array, start: int, stop: int) -> np.uint64:
    digest = _FNV_OFFSET
    for at in range(start, stop):
        digest = (digest ^ np.uint64(words[at])) * _FNV_PRIME
    return (digest * _GOLDEN) >> np.uint64(32)


@helper
def _add_runs(words: Array, start: int, stop: int, found: Array, size: int) -> int:
    window, length = np.uint64(0), 0
    for at in range(start, stop):
        if words[at] != _SPACE:
            window, length = (
                (window >> np.uint64(8)) | (np.uint64(words[at]) << np.uint64(8 * RUN_LENGTH - 8)),
                length + 1,
            )
            if length >= RUN_LENGTH:
                found[size] = (window * _GOLDEN) >> np.uint64(32)
                size += 1
    return size


@helper
def _add_grams(words: Array, start: int, stop: int, found: Array, size: int) -> int:
    for first in range(start, stop):
        if words[first] >> 6 == 2:  # inside a character
            continue
        end, length = first, 0
        while end < stop and length < GRAM_LENGTH:
            end, length = end + 1, length + 1
            while end < stop and words[end] >> 6 == 2:
                end += 1
        if length == GRAM_LENGTH:
            found[size] = _hash(words, first, end)
            size += 1
    return size


@helper
def _add_tokens(words: Array, start: int, stop: int, kind: int, found: Array, size: int) -> int:
    if kind == GRAMS:
        return _add_grams(words, start, stop, found, size)
    if kind == RUNS:
        return _add_runs(words, start, stop, found, size)
    first, is_code = start, False
    for at in range(start, stop):
        is_code |= _is_digit(words[at])
        if words[at] != _SPACE and (kind != NUMBERS or _is_digit(words[at])):
            continue
        if kind == CODE_GRAMS and is_code:
            size = _add_grams(words, first, at, found, size)
        elif at > first and (kind == WORDS or is_code):
            found[size] = _hash(words, first, at)
            size += 1
        first, is_code = at + 1, False
    return size


@kernel
def find_tokens(
    words: Array, word_starts: Array, kind: int, tokens: Array, starts: Array, slots: Array, seen: Array
) -> int:
    """List each row's distinct tokens, numbered from 1 as they are first met. Return how many numbers were given.

    `slots` is a hash table, whose size is a power of two. `seen` is half as long, and gets each number's hash, count
    of rows and last row. Both start as zeros. If they are too short, it returns -1.
    """
    size = distinct = 0
    for row in range(len(word_starts) - 1):
        first = size
        for at in range(first, _add_tokens(words, word_starts[row], word_starts[row + 1], kind, tokens, first)):
            slot = tokens[at] * len(slots) >> 32
            while slots[slot] and seen[slots[slot], 0] != tokens[at]:
                slot = (slot + 1) & (len(slots) - 1)
            if slots[slot] == 0:
                distinct += 1
                if distinct == len(seen):
                    return -1
                slots[slot], seen[distinct, 0] = distinct, tokens[at]
            number = slots[slot]
            if seen[number, 2] != row + 1:
                seen[number, 1] += 1
                seen[number, 2], tokens[size] = row + 1, number
                size += 1
        starts[row + 1] = size
    return distinct


@kernel
def compare_tokens(tokens: Array, starts: Array, weights: Array, a: Array, b: Array, marks: Array, out: Array) -> None:
    """Measure each pair of rows by the weights of their tokens. `marks` is two rows of -1, as long as `weights`.

    The rows of `out` get the total weight of the shared tokens, of a's and of b's; then the heaviest token that is
    shared, that only a has, and that only b has.
    """
    in_a, in_b = marks[0], marks[1]
    zero = np.float32(0)
    for pair in range(len(a)):
        row_a, row_b = a[pair], b[pair]
        total_a = total_b = shared = best_shared = only_a = only_b = zero
        for at in range(starts[row_b], starts[row_b + 1]):
            in_b[tokens[at]] = pair
        for at in range(starts[row_a], starts[row_a + 1]):
            token = tokens[at]
            in_a[token] = pair
            weight = weights[token]
            common = weight * np.float32(in_b[token] == pair)
            total_a, shared = total_a + weight, shared + common
            best_shared, only_a = max(best_shared, common), max(only_a, weight - common)
        for at in range(starts[row_b], starts[row_b + 1]):
            token = tokens[at]
            total_b += weights[token]
            only_b = max(only_b, weights[token] * np.float32(in_a[token] != pair))
        out[0, pair], out[1, pair], out[2, pair] = shared, total_a, total_b
        out[3, pair], out[4, pair], out[5, pair] = best_shared, only_a, only_b


@kernel
def sketch_tokens(tokens: Array, starts: Array, values: Array, places: Array, sums: Array, out: Array) -> None:
    """Add each row's tokens up in a short int8 vector, each token's value at its place. `sums` is scratch."""
    for row in range(len(out)):
        for place in range(len(sums)):
            sums[place] = 0
        for at in range(starts[row], starts[row + 1]):
            sums[places[tokens[at]]] += values[tokens[at]]
        largest = np.float32(1e-30)
        for at in range(starts[row], starts[row + 1]):
            largest = max(largest, abs(sums[places[tokens[at]]]))
        for at in range(starts[row], starts[row + 1]):
            place = places[tokens[at]]
            out[row, place] = np.rint(sums[place] / largest * 127)
