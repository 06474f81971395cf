"""From scored pairs to partners, and to groups."""

from simsearch.kernels.jit import Array, helper, kernel


@kernel
def keep_partners(a: Array, b: Array, single_a: bool, single_b: bool, taken: Array, kept: Array) -> None:
    """Go through the pairs in order, and keep each one unless a row that may have a single partner has one already."""
    for pair in range(len(a)):
        kept[pair] = not (taken[a[pair]] or taken[b[pair]])
        if kept[pair]:
            taken[a[pair]], taken[b[pair]] = single_a, single_b


@helper
def _root(parents: Array, row: int) -> int:
    while parents[row] != row:
        parents[row] = parents[parents[row]]
        row = parents[row]
    return row


@helper
def _gather_links(group: int, links: Array, gains: Array, parents: Array, heads: Array, link_to: Array) -> None:
    """Leave the group with one link to each neighbouring group, which holds the sum of their pairs' gains."""
    targets, following = links[0], links[1]
    link, kept = heads[group], -1
    while link >= 0:
        other, after = _root(parents, targets[link]), following[link]
        if other != group and link_to[other] >= 0:
            gains[link_to[other]] += gains[link]
        elif other != group:
            link_to[other], targets[link], following[link] = link, other, kept
            kept = link
        link = after
    heads[group] = link = kept
    while link >= 0:
        link_to[targets[link]] = -1
        link = following[link]


@helper
def _mark_sources(group: int, next_member: Array, sources: Array, used: Array, mark: bool) -> None:
    while group >= 0:
        if sources[group] >= 0:
            used[sources[group]] = mark
        group = next_member[group]


@helper
def _shares_source(group: int, next_member: Array, sources: Array, used: Array) -> bool:
    while group >= 0:
        if sources[group] >= 0 and used[sources[group]]:
            return True
        group = next_member[group]
    return False


@helper
def _append(following: Array, first: int, more: int) -> None:
    while following[first] >= 0:
        first = following[first]
    following[first] = more


@kernel
def link_by_average(links: Array, gains: Array, least: float, sources: Array, used: Array, rows: Array) -> None:
    """Merge groups while the mean gain over all pairs between two of them reaches `least`. An unlisted pair gains 0.

    It follows chains of nearest neighbours, which gives the same groups as always merging the best two.

    links: Each pair twice, once from each of its rows: the row that it leads to, and a place for the next link.
        The pair's own row comes in that place.
    sources: Each row's source or -1, if two rows of one source must stay apart, else empty. `used` has a flag for each.
    rows: Six rows of scratch, each as long as the table. The first gets each row's group, as one of its members.
    """
    parents, sizes, heads, link_to, next_member, chain = rows[0], rows[1], rows[2], rows[3], rows[4], rows[5]
    targets, following = links[0], links[1]
    for row in range(len(parents)):
        parents[row], sizes[row], heads[row], link_to[row], next_member[row] = row, 1, -1, -1, -1
    for link in range(len(targets)):
        row = following[link]
        following[link], heads[row] = heads[row], link
    has_sources = len(sources) > 0
    for start in range(len(parents)):
        depth = 0
        while depth or heads[_root(parents, start)] >= 0:
            if depth == 0:
                chain[0], depth = _root(parents, start), 1
            group, before = chain[depth - 1], chain[depth - 2] if depth > 1 else -1
            _gather_links(group, links, gains, parents, heads, link_to)
            if has_sources:
                _mark_sources(group, next_member, sources, used, True)
            nearest, best, link = -1, least, heads[group]
            while link >= 0:
                other = targets[link]
                mean = gains[link] / (sizes[group] * sizes[other])
                wins_tie = nearest < 0 or other == before or (nearest != before and other < nearest)
                is_open = (mean > best or (mean == best and wins_tie)) and heads[other] >= 0
                if is_open and not (has_sources and _shares_source(other, next_member, sources, used)):
                    nearest, best = other, mean
                link = following[link]
            if has_sources:
                _mark_sources(group, next_member, sources, used, False)
            if nearest < 0:  # a merged group is never nearer than its nearer part, so this one is finished
                heads[group], depth = -1, depth - 1
            elif nearest == before:
                _append(following, heads[group], heads[before])
                if has_sources:
                    _append(next_member, min(group, before), max(group, before))
                heads[min(group, before)] = heads[group]
                sizes[min(group, before)] = sizes[group] + sizes[before]
                parents[max(group, before)], depth = min(group, before), depth - 2
            else:
                chain[depth], depth = nearest, depth + 1
    for row in range(len(parents)):
        parents[row] = _root(parents, row)
