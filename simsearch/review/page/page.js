// The server holds the whole state. This asks for it, shows it, and moves on only once an answer is saved.

import { element, pairSummary, pairTable } from "./pair.js";

const POLL_MS = 2000;
const LEARNING_POLL_MS = 250;
const GLANCE_MS = 500; // a pair that another tab put here cannot have been read sooner
const DOUBLE_CLICK_MS = 350;
const KEYS = { y: "yes", n: "no", u: "unsure" };
const WORDS = { yes: "Yes", no: "No", unsure: "Unsure" };
const GONE =
  "The review is not running, or cannot be reached. The answers counted on this page are safe. " +
  "Start it again to go on, and open the address that it prints.";

const $ = (id) => document.getElementById(id);
const number = (count) => count.toLocaleString("en");
const counted = (count, one, many) => `${number(count)} ${count === 1 ? one : many}`;
const answerCount = () => Object.values(state.counts).reduce((sum, count) => sum + count);

let state = null;
let view = "question"; // or "history", where `opened` may be an earlier answer, or "finished"
let opened = null;
let filter = "";
let shownKey = null;
let readableFrom = 0;
let actions = 0; // a poll that an action has overtaken is dropped
let isBusy = false;
let problem = null; // { text, lasts }: a failed action's stays until an action works
let timer = null;

async function request(method, path, parameters = {}) {
  const response = await fetch(`${path}?${new URLSearchParams(parameters)}`, { method }).catch(() => null);
  if (response === null || response.status === 403) throw new Error(GONE);
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({ error: "Something went wrong; the terminal says what." }));
  throw new Error(error);
}

const ask = async (...details) => (await request(...details)).json();

async function poll() {
  if (view === "finished") return;
  const before = actions;
  const reply = isBusy ? null : await ask("GET", "state").catch((error) => error);
  if (reply && before === actions) {
    if (reply instanceof Error) {
      if (!problem?.lasts || reply.message === GONE) problem = { text: reply.message };
    } else {
      if (state && reply.question?.key !== state.question?.key) readableFrom = performance.now() + GLANCE_MS;
      const isStale = view === "history" && !opened && reply.version !== state.version;
      state = reply;
      if (!problem?.lasts) problem = null;
      if (isStale) act("", listAnswers);
    }
    render();
  }
  schedulePoll();
}

function schedulePoll() {
  clearTimeout(timer);
  if (view !== "finished") timer = setTimeout(poll, state?.learning && !problem ? LEARNING_POLL_MS : POLL_MS);
}

// Runs one action at a time, so that a double press cannot answer a pair that nobody has seen.
async function act(failure, action) {
  if (isBusy) return;
  isBusy = true;
  actions++;
  document.body.ariaBusy = "true";
  let then = null;
  try {
    then = await action();
    problem = null;
  } catch (error) {
    problem = { text: `${failure} ${error.message}`.trim(), lasts: error.message !== GONE };
  }
  isBusy = false;
  document.body.ariaBusy = "false";
  render();
  then?.();
  schedulePoll();
}

function confirmed(title, text, word) {
  $("confirm-title").textContent = title;
  $("confirm-text").textContent = text;
  $("confirm-yes").textContent = word;
  $("confirm").returnValue = "";
  $("confirm").showModal();
  return new Promise((resolve) => ($("confirm").onclose = () => resolve($("confirm").returnValue === "yes")));
}

const auditMayRestart = (word) =>
  confirmed("Start the audit again?", "Teaching changes the matches, so they will need a new audit.", word);

const pairOnShow = () => (view === "question" ? state?.question : opened);

async function answer(label) {
  const pair = pairOnShow();
  if (!pair || performance.now() < readableFrom) return;
  const spoilsAudit = opened && state.auditing && !pair.isAudit && label !== pair.label;
  if (spoilsAudit && !(await auditMayRestart("Change the answer"))) return;
  await act("Your last answer was not saved.", async () => {
    state = await ask("POST", "answer", { key: pair.key, label });
    $("note").replaceChildren("Last answer: ", element("b", { className: label }, WORDS[label]));
    if (opened) return closeAnswer();
  });
}

function undo() {
  if (view !== "question" || !state?.canUndo) return;
  act("Nothing was undone.", async () => {
    state = await ask("POST", "undo");
    $("note").textContent = state.restored
      ? `The answer that you changed is “${WORDS[state.restored]}” again.`
      : "Undone. Here is that pair again.";
  });
}

async function listAnswers(least = $("answers").children.length) {
  const pairs = [];
  let page;
  do {
    page = await ask("GET", "history", { label: filter, start: pairs.length });
    pairs.push(...page.pairs);
  } while (pairs.length < Math.min(least, page.total));
  $("answers").replaceChildren(...pairs.map(answerItem));
  $("more").hidden = pairs.length >= page.total;
  $("no-answers").hidden = page.total > 0;
  for (const button of $("filters").children) button.ariaPressed = String(button.value === filter);
}

function answerItem(pair) {
  const button = element(
    "button",
    { id: `answer-${pair.key}` },
    element("span", { className: "quiet" }, number(pair.number)),
    element("span", { className: "texts" }, ...pairSummary(pair)),
    element("span", { className: "quiet" }, pair.isAudit ? "audit" : ""),
    element("span", { className: `pill ${pair.label}` }, WORDS[pair.label]),
  );
  button.onclick = () => {
    opened = pair;
    $("note").textContent = "";
    render();
    $("back").focus({ preventScroll: true });
  };
  return element("li", {}, button);
}

async function closeAnswer() {
  const { key } = opened;
  await listAnswers();
  opened = null;
  return () => ($(`answer-${key}`) ?? $("to-history")).focus();
}

function show(wanted) {
  act("", async () => {
    if (wanted === "history") await listAnswers(0);
    [view, opened] = [wanted, null];
  });
}

async function changeStage() {
  if (state.auditing && state.total > state.waiting && !(await auditMayRestart("Teach more"))) return;
  await act("", async () => {
    state = await ask("POST", "stage", { auditing: !state.auditing });
    [view, opened] = ["question", null];
    $("note").textContent = state.auditing ? "Most of these should be matches. Check each one with care." : "";
    return () => document.activeElement.blur(); // so that Enter does not switch back
  });
}

function download() {
  act("The download failed.", async () => {
    const href = URL.createObjectURL(await (await request("GET", "download")).blob());
    element("a", { href, download: state.kind === "matches" ? "matches.csv" : "answers.csv" }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  });
}

async function finish() {
  const saved = `${counted(answerCount(), "answer is", "answers are")} saved in ${state.file}.`;
  const warning = `${saved} The page stops, so download what you need first.`;
  if (!(await confirmed("Finish the review?", warning, "Finish"))) return;
  await act("", async () => {
    await ask("POST", "finish");
    view = "finished";
    $("farewell").textContent = `${saved} You can close this tab.`;
    return () => $("finished").firstElementChild.focus();
  });
}

// Writes only what differs, so that a poll neither disturbs a selection nor makes a screen reader repeat itself.
function say(id, text) {
  if ($(id).textContent !== text) $(id).textContent = text;
}

function renderPair(pair) {
  const place = state.total === null ? null : Math.min(state.total, doneInStage() + 1);
  const stage = state.auditing ? "Audit" : "Pair";
  const upcoming = place
    ? `${stage} ${number(place)} of ${number(state.total)}`
    : `Question ${number(answerCount() + 1)}`;
  say("position", opened ? `Answer ${number(pair.number)} · you said ${WORDS[pair.label]}` : upcoming);
  for (const label of Object.keys(WORDS)) $(label).ariaPressed = opened ? String(pair.label === label) : null;
  $("undo").hidden = Boolean(opened);
  $("back").hidden = !opened;
  if (shownKey !== pair.key) {
    $("pair").replaceChildren(pairTable(pair));
    scrollTo(0, 0);
  }
}

const doneInStage = () => (state.auditing ? state.total - state.waiting : answerCount());

function renderDone() {
  const { headline, sentence } = state.verdict ?? {
    headline: "No pairs are left",
    sentence: `Every pair has an answer. They are saved in ${state.file}.`,
  };
  say("done-stage", state.auditing ? "Result of the audit" : "All done");
  say("headline", headline);
  say("sentence", sentence);
}

function renderTrend({ changes, step, matches, settled }) {
  say("matches", number(matches));
  say("trend-state", settled ? "Settled" : "Still learning");
  $("trend-state").className = settled ? "pill yes" : "pill";
  $("trend-state").hidden = state.auditing;
  const bars = changes.map((count) => {
    const bar = element("span", {}, element("i"));
    bar.dataset.count = number(count);
    bar.firstChild.style.height = `${2 + (38 * count) / Math.max(5, ...changes)}px`;
    return bar;
  });
  $("bars").replaceChildren(...bars);
  $("bars").ariaLabel = changes.join(", ");
  $("trend").hidden = !changes.length;
  say("bars-caption", `Matches changed by every ${step} answers`);
}

function advice() {
  if (state.kind === "pairs") return "The pairs come in random order, so you can stop at any point.";
  if (state.auditing) {
    return state.question
      ? "These matches were drawn at random. Check them all to learn how many of the rest are right."
      : "The audit is complete. More teaching would need a new one.";
  }
  const audit = `An audit of up to ${number(state.auditSize)} matches will tell how many are right.`;
  if (!state.question) return audit;
  if (!state.changes.length) return "These are the hardest pairs. Each yes or no improves the other matches too.";
  const change = `Your last ${state.recentAnswers} answers changed ${counted(state.recentChanges, "match", "matches")}.`;
  return `${change} ${state.settled ? `You can stop here. ${audit}` : "More answers should help, but you can audit at any point."}`;
}

function renderProgress() {
  const isMatching = state.kind === "matches";
  for (const [label, count] of Object.entries(state.counts)) say(`count-${label}`, number(count));
  say("answered", number(answerCount()));
  say("saved", `Saved in ${state.file}`);
  $("saved").hidden = !answerCount();
  $("matching").hidden = $("stage").hidden = !isMatching;
  if (isMatching) renderTrend(state);
  say("stage-title", state.auditing ? "Audit" : isMatching ? "When to stop" : "Progress");
  $("progress").hidden = !state.total;
  if (state.total) Object.assign($("progress"), { max: state.total, value: doneInStage() });
  say("advice", advice());
  say("stage", state.auditing ? "Teach more" : "Start the audit");
  $("stage").className = !state.auditing && (state.settled || !state.question) ? "primary wide" : "plain wide";
  for (const id of ["download", "done-download"]) say(id, isMatching ? "Download the matches" : "Download the answers");
  $("undo").disabled = $("done-undo").disabled = !state.canUndo;
}

function render() {
  $("problem").hidden = !problem;
  say("problem", problem?.text ?? "");
  document.body.classList.toggle("offline", Boolean(problem?.text.includes(GONE)));
  if (!state) return;
  const pair = pairOnShow();
  const wasDone = !$("done").hidden;
  document.body.classList.toggle("finished", view === "finished");
  $("finished").hidden = view !== "finished";
  $("main").hidden = view === "finished";
  $("question").hidden = !pair;
  $("done").hidden = view !== "question" || Boolean(pair);
  $("history").hidden = view !== "history" || Boolean(pair);
  for (const name of ["question", "history"]) $(`to-${name}`).ariaCurrent = view === name ? "page" : null;
  renderProgress();
  if (pair) renderPair(pair);
  if (!$("done").hidden) renderDone();
  if (!$("done").hidden && !wasDone) $("headline").focus();
  shownKey = pair?.key;
}

function onKey(event) {
  if (event.repeat && event.key === "Enter") event.preventDefault(); // it would press a button again and again
  if (event.repeat || event.altKey || $("confirm").open || !state || view === "finished") return;
  // On a keyboard of another script, a key stands for the Latin letter in its place.
  const key = (/^[^\0-\x7f]$/.test(event.key) ? event.code.replace("Key", "") : event.key).toLowerCase();
  if (key === "z") undo();
  else if (event.ctrlKey || event.metaKey) return;
  else if (key in KEYS) answer(KEYS[key]);
  else if (key === "h") show(view === "history" ? "question" : "history");
  else if (key === "escape" && opened) act("", closeAnswer);
  else if (key === "escape") show("question");
  else return;
  event.preventDefault();
}

function switchTheme() {
  const root = document.documentElement;
  const isDark = (root.dataset.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "")) === "dark";
  localStorage.theme = root.dataset.theme = isDark ? "light" : "dark";
}

for (const label of Object.keys(WORDS)) {
  let clickedAt = -Infinity;
  $(label).onclick = ({ detail, timeStamp }) => {
    if (detail > 1 && timeStamp - clickedAt < DOUBLE_CLICK_MS) return; // it would answer the next pair
    clickedAt = timeStamp;
    answer(label);
  };
}
for (const button of $("filters").children) {
  button.onclick = () =>
    act("", () => {
      filter = button.value;
      return listAnswers(0);
    });
}
$("undo").onclick = $("done-undo").onclick = undo;
$("download").onclick = $("done-download").onclick = download;
$("back").onclick = () => act("", closeAnswer);
$("more").onclick = () => act("", () => listAnswers($("answers").children.length + 1));
$("to-question").onclick = () => show("question");
$("to-history").onclick = () => show("history");
$("stage").onclick = changeStage;
$("finish").onclick = finish;
$("theme").onclick = switchTheme;
$("confirm-yes").onclick = () => $("confirm").close("yes");
$("confirm-no").onclick = () => $("confirm").close();
addEventListener("keydown", onKey);
addEventListener("focus", poll);
if (localStorage.theme) document.documentElement.dataset.theme = localStorage.theme;
poll();
