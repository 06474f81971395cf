// One pair as a table, with the words that differ marked. Records only ever enter the page as text nodes.

const segmenter = new Intl.Segmenter(undefined, { granularity: "word" });
const LONGEST_RUN = 4; // "KT-17 B" equals "KT17B", though it is three words
const FOLDED_CHARACTERS = 420;

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const isBlank = (text) => text === null || text.trim() === "" || text === "NaN";
const folded = (text) => text.normalize("NFKC").toLowerCase().trim().replace(/(?<=\d)\.0{1,2}$/, "");

// A value without letters, such as a date or a price, is one word: its parts mean nothing in another order.
function pieces(text) {
  if (!/\p{L}/u.test(text)) return [{ text, word: folded(text) }];
  return Array.from(segmenter.segment(text), ({ segment }) => ({
    text: segment,
    word: /[\p{L}\p{N}\p{S}]/u.test(segment) ? folded(segment) : null,
  }));
}

function* runs(parts) {
  const words = parts.filter((part) => part.word !== null);
  for (let start = 0; start < words.length; start++) {
    for (let stop = start + 1; stop <= Math.min(start + LONGEST_RUN, words.length); stop++) {
      const run = words.slice(start, stop);
      yield [run.map((part) => part.word).join(""), run];
    }
  }
}

function marked(text, other) {
  const parts = pieces(text);
  const theirs = new Set(Array.from(runs(pieces(other)), ([spelling]) => spelling));
  const shared = new Set([...runs(parts)].flatMap(([spelling, run]) => (theirs.has(spelling) ? run : [])));
  const nodes = [];
  let mark = null; // neighbouring words share one, with the gap between them
  let gap = "";
  for (const part of parts) {
    if (part.word === null) {
      gap += part.text;
      continue;
    }
    if (shared.has(part)) {
      nodes.push(gap + part.text);
      mark = null;
    } else if (mark) {
      mark.append(gap + part.text);
    } else {
      nodes.push(gap, (mark = element("mark", {}, part.text)));
    }
    gap = "";
  }
  return [...nodes, gap];
}

function cell(text, other) {
  if (isBlank(text)) return element("td", {}, element("span", { className: "missing" }, "missing"));
  const content = isBlank(other) ? [text] : marked(text, other);
  return element("td", {}, element("div", { className: "value", dir: "auto" }, ...content));
}

const breakable = (name) => name.split(/(?<=[_.])/).flatMap((part) => [part, element("wbr")]);

function fieldRow({ name, values }) {
  const cells = values.map((text, side) => cell(text, values[1 - side] ?? null));
  cells[0].colSpan = 3 - values.length;
  const title = element("th", { scope: "row" }, element("bdi", {}, ...breakable(name)));
  const row = element("tr", {}, title, ...cells);
  if (values.some((text) => text && (text.length > FOLDED_CHARACTERS || text.split("\n").length > 8))) {
    const toggle = element("button", { className: "link", ariaExpanded: "false" }, "Show all");
    toggle.onclick = () => {
      const isFolded = row.classList.toggle("folded");
      Object.assign(toggle, { textContent: isFolded ? "Show all" : "Show less", ariaExpanded: String(!isFolded) });
    };
    row.classList.add("folded");
    title.append(toggle);
  }
  return row;
}

export function pairTable({ ids, fields }) {
  const sides = ["Record A", "Record B"].map((title, side) =>
    element("th", { scope: "col" }, title, " ", element("bdi", { className: "id" }, ids?.[side] ?? "")),
  );
  const head = element("thead", {}, element("tr", {}, element("td"), ...sides));
  return element("table", {}, head, element("tbody", {}, ...fields.map(fieldRow)));
}

// The two texts that stand for a pair in a list: those of the first field that has words on both sides.
export function pairSummary({ ids, fields }) {
  const hasWords = ({ values }) => values.every((text) => !isBlank(text) && /\p{L}.*\s|[^\0-\x7f]/u.test(text));
  const both = fields.filter(({ values }) => values.length === 2);
  const texts = (both.find(hasWords) ?? both[0])?.values ?? ids ?? fields.slice(0, 2).map(({ values }) => values[0]);
  return texts.map((text) => element("span", { dir: "auto" }, isBlank(text) ? "missing" : text.slice(0, 200)));
}
