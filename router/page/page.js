"use strict";

const byId = (id) => document.getElementById(id);
// Relative, so that the page works behind a proxy's prefix; and without any password that the address bar holds.
const endpoint = (path) => new URL(path, location.origin + location.pathname);

// The only way that text enters the page: as a text node, never as HTML.
function add(parent, tag, className = "", text = "") {
  const element = parent.appendChild(document.createElement(tag));
  element.className = className;
  element.textContent = text;
  return element;
}

// Chat

let messages = [];
let running = null; // the AbortController of the answer under way

// A browser's own words, such as "Failed to fetch", tell a user nothing.
const failWith = (message) => () => Promise.reject(new Error(message));

async function* chunksOf(response) {
  const broken = "The connection closed before the answer was complete.";
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (;;) {
    const { value, done } = await reader.read().catch(failWith(broken));
    if (done) throw new Error(broken);
    const lines = (pending + value).split("\n");
    pending = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: ")) continue;
      const chunk = parsed(line.slice("data: ".length));
      if (!chunk?.choices) throw new Error(chunk?.error?.message ?? "The answer arrived damaged.");
      yield chunk;
    }
  }
}

function parsed(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}

async function requestAnswer(conversation, signal) {
  const number = (id) => (byId(id).value === "" ? null : Number(byId(id).value));
  const response = await fetch(endpoint("v1/chat/completions"), {
    method: "POST",
    signal,
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({
      messages: conversation,
      temperature: number("temperature"),
      max_tokens: number("max-tokens"),
      stream: true,
      stream_options: { include_usage: true },
      return_draft_characters: true,
    }),
  }).catch(failWith("The server can't be reached."));
  if (response.ok) return response;
  const refusal = parsed(await response.text().catch(() => "")); // a proxy's is HTML
  throw new Error(refusal?.error?.message ?? `The server answered with status ${response.status}.`);
}

// Keeps the transcript's end in view through a change, unless the reader has scrolled away from it.
function follow(change) {
  const transcript = byId("transcript");
  const following = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < 60;
  change();
  if (following) transcript.scrollTop = transcript.scrollHeight;
}

function showChoice(choice, reasoning, content) {
  let drafted = choice.draft_characters ?? 0;
  for (const [target, text] of [[reasoning, choice.delta.reasoning], [content, choice.delta.content]]) {
    const characters = Array.from(text ?? ""); // code points, as the server counts them
    const draft = characters.splice(0, drafted);
    drafted -= draft.length;
    if (draft.length) add(target, "span", "draft", draft.join(""));
    if (characters.length) target.append(characters.join(""));
  }
}

function summary(usage, seconds, finish) {
  const tokens = usage.completion_tokens;
  const accepted = usage.completion_tokens_details?.accepted_prediction_tokens ?? 0;
  const facts = [`${tokens} tokens`, `${accepted} from drafts`, `${Math.round(tokens / seconds)} tokens/s`];
  return [...facts, ...(finish === "length" ? ["cut at the token limit"] : [])].join(" · ");
}

function setRunning(controller) {
  running = controller;
  byId("send").textContent = running ? "Stop" : "Send";
  byId("send").type = running ? "button" : "submit"; // a submit button does nothing while a field is invalid
}

// A question without an answer is no part of the history. It goes back to the box, ahead of anything typed since.
function withdraw(turn, question) {
  const box = byId("message");
  box.setRangeText(box.value ? `${question}\n\n` : question, 0, 0, box.value ? "preserve" : "end");
  turn.classList.add("withdrawn");
  if (!turn.querySelector(".reasoning:not(:empty), .content:not(:empty)")) turn.querySelector(".user").remove();
  add(turn, "small", "", "The question is back in the message box.");
}

async function answer(question) {
  const transcript = byId("transcript");
  transcript.querySelector(".withdrawn")?.remove();
  const turn = add(transcript, "div", "turn");
  add(turn, "div", "user", question);
  const [reasoning, content, note] = ["reasoning", "content", "note"].map((name) => add(turn, "div", name));
  transcript.scrollTop = transcript.scrollHeight;
  const asked = { role: "user", content: question };
  const started = performance.now();
  const controller = new AbortController();
  let finish = null;
  let closing = "";
  let failed = false;
  setRunning(controller);
  try {
    for await (const chunk of chunksOf(await requestAnswer([...messages, asked], controller.signal))) {
      for (const choice of chunk.choices) {
        follow(() => showChoice(choice, reasoning, content));
        finish = choice.finish_reason;
      }
      if (chunk.usage) closing = summary(chunk.usage, (performance.now() - started) / 1000, finish);
    }
  } catch (error) {
    failed = !controller.signal.aborted;
    closing = failed ? error.message : "Stopped.";
    controller.abort(); // or the server might go on with an answer that nobody reads
  }
  setRunning(null);
  if (!turn.isConnected) return; // a new chat has begun
  follow(() => {
    note.textContent = closing;
    note.classList.toggle("bad", failed);
    if (failed || !content.textContent) withdraw(turn, question);
    else messages.push(asked, { role: "assistant", content: content.textContent });
  });
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  const question = byId("message").value;
  if (running || !question.trim()) return;
  byId("message").value = "";
  answer(question.toWellFormed?.() ?? question);
});

byId("send").addEventListener("click", (event) => {
  if (!running) return;
  event.preventDefault(); // the button may be Send again before this click is over
  running.abort();
});

byId("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) byId("composer").requestSubmit();
});

byId("clear").addEventListener("click", () => {
  running?.abort();
  messages = [];
  byId("transcript").replaceChildren();
});

// Cluster

const HISTORY_SECONDS = 60;
const SILENCE_SECONDS = 5; // after which the server counts as unreachable
const LONG_STEP_SECONDS = 5;
let rates = [];
let lastSample = null;

const whole = (value) => (value == null ? "–" : Math.round(value).toLocaleString("en"));
const decimal = (value, digits) => (value == null ? "–" : value.toFixed(digits));
const compact = (value) => value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });
const sum = (items, figure) => items.reduce((total, item) => total + figure(item), 0);

// Writing the same text again would drop a selection in it, and have a screen reader repeat it.
function show(element, text, bad = false) {
  if (element.textContent !== text) element.textContent = text;
  element.classList.toggle("bad", bad);
}

function showRate(tokens) {
  const now = performance.now() / 1000;
  // By the clock, since a browser polls far less often in a tab that is hidden.
  rates = rates.filter(({ time }) => now - time <= HISTORY_SECONDS);
  if (lastSample) rates.push({ time: now, rate: Math.max(tokens - lastSample.tokens, 0) / (now - lastSample.time) });
  lastSample = { tokens, time: now };
  const peak = Math.max(0, ...rates.map(({ rate }) => rate));
  const points = rates.map(({ time, rate }) => `${HISTORY_SECONDS - (now - time)},${20 - (20 * rate) / (peak || 1)}`);
  byId("history").setAttribute("points", points.join(" "));
  show(byId("rate"), whole(rates.at(-1)?.rate));
  show(byId("peak"), `last minute, peak ${whole(peak)}`);
}

function size(bytes) {
  const power = Math.min(Math.floor(Math.log10(Math.max(bytes, 1)) / 3), 4);
  return `${Number((bytes / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

// For each column: its main text, the small text beneath that, and whether it shows a fault.
function workerCells(worker) {
  const pages = [`${whole(worker.kv_pages_used)} / ${whole(worker.kv_pages_total)}`, `${whole(worker.kv_pages_cached)} cached`];
  const step = worker.busy_seconds >= LONG_STEP_SECONDS ? `in one step for ${worker.busy_seconds} s` : "";
  return [
    [worker.id, `${worker.host}, pid ${worker.pid}`],
    [worker.state, step, worker.state !== "ready"],
    [whole(worker.requests)],
    [whole(worker.waiting)],
    worker.kv_pages_total == null ? ["–"] : pages,
  ];
}

function routerCells(router) {
  const open = [[whole(router.requests)], [whole(router.waiting)], ["–"]];
  return [[router.id, `${router.host}, pid ${router.pid}`], [router.state, "", router.state !== "ready"], ...open];
}

function tierCells(tier) {
  const moved = (bytes, verb) => (tier.tier === "pool" ? "" : `${size(bytes)} ${verb}`);
  return [
    [tier.tier],
    [size(tier.bytes), moved(tier.written_bytes, "written")],
    [compact(tier.hit_tokens), moved(tier.read_bytes, "read")],
    [compact(tier.evictions)],
    [compact(tier.faults), "", tier.faults > 0],
  ];
}

// A row is known by its first text, and keeps its elements for as long as it is shown.
function showRows(table, lines) {
  const rows = new Map(Array.from(table.rows, (row) => [row.cells[0].firstChild.textContent, row]));
  const names = lines.map((cells) => cells[0][0]);
  for (const [name, row] of rows) if (!names.includes(name)) row.remove();
  lines.forEach((cells, index) => {
    const row = rows.get(names[index]) ?? byId("row").content.firstElementChild.cloneNode(true);
    if (table.children[index] !== row) table.insertBefore(row, table.children[index] ?? null);
    cells.forEach(([main, small = "", bad], column) => {
      show(row.cells[column].firstChild, main, bad);
      show(row.cells[column].lastChild, small);
    });
  });
}

function showTables(workers = [], tiers = [], routers = []) {
  showRows(byId("workers"), [...(routers.length > 1 ? routers.map(routerCells) : []), ...workers.map(workerCells)]);
  showRows(byId("tiers"), tiers.map(tierCells));
  byId("kv").hidden = !tiers.length;
}

// A worker's figure stands still while it is idle, so it counts only when no worker is busy, and only if it has drafted.
function draftLength(decoders) {
  const busy = decoders.some((worker) => worker.requests);
  const weight = (worker) => (busy ? worker.requests : Number(worker.draft_length > 0));
  const total = sum(decoders, weight);
  return total ? sum(decoders, (worker) => weight(worker) * worker.draft_length) / total : null;
}

// The cluster's acceptance length covers drafts of any length. A worker's two figures cover the same verifications.
function goldenShare(decoders) {
  const compared = decoders.filter((worker) => worker.acceptance_length && worker.golden_acceptance_length > 1);
  const accepted = sum(compared, (worker) => worker.acceptance_length - 1);
  const expected = sum(compared, (worker) => worker.golden_acceptance_length - 1);
  return compared.length ? `${whole((100 * accepted) / expected)}% of the golden rate` : "";
}

function showCluster(cluster) {
  const decoders = cluster.workers.filter((worker) => worker.role === "decode");
  const drifting = decoders.filter((worker) => worker.acceptance_drift).map((worker) => worker.id);
  show(byId("model"), cluster.model);
  byId("synthetic").hidden = cluster.acceptance !== "synthetic";
  show(byId("acceptance"), decimal(cluster.acceptance_length, 2));
  show(byId("golden"), goldenShare(decoders));
  show(byId("drift"), drifting.length ? `too low on ${drifting.join(", ")}` : "", true);
  show(byId("draft-length"), decimal(draftLength(decoders), 1));
  show(byId("draft"), `draft: ${cluster.draft?.kind ?? "none"}`);
  show(byId("requests"), whole(cluster.requests));
  show(byId("waiting"), `${whole(cluster.waiting)} queued`);
  show(byId("no-workers"), cluster.workers.length ? "" : "No worker has joined.");
  showRate(cluster.generation_tokens);
  showTables(cluster.workers, cluster.kv_tiers, cluster.routers);
}

function showUnknown(reason) {
  for (const figure of document.querySelectorAll("dd[id]")) show(figure, "–");
  for (const detail of document.querySelectorAll("dd small")) show(detail, "");
  byId("history").removeAttribute("points");
  [rates, lastSample] = [[], null];
  showTables();
  show(byId("no-workers"), reason);
}

async function watchCluster() {
  const get = (path) => fetch(endpoint(path), { signal: AbortSignal.timeout(1000 * SILENCE_SECONDS) }).catch(() => null);
  const [overview, health] = await Promise.all([get("cluster"), get("health")]);
  const cluster = await overview?.json().catch(() => null);
  setTimeout(watchCluster, 1000);
  if (cluster?.workers && health) {
    show(byId("status"), health.ok ? "serving" : "not serving", !health.ok);
    showCluster(cluster);
  } else if (overview?.status === 401) {
    show(byId("status"), "key refused", true);
    showUnknown("The server refuses the key. Reload the page to give another.");
  } else {
    show(byId("status"), "unreachable", true);
    showUnknown("The server doesn't answer. The page keeps trying.");
  }
}

watchCluster();
