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

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the answer was complete.");
    const lines = (pending + value).split("\n");
    pending = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: ")) continue;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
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
  });
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

function showChoice(choice, reasoning, content) {
  const transcript = byId("transcript");
  const following = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < 60;
  let drafted = choice.draft_characters ?? 0;
  for (const [target, text] of [[reasoning, choice.delta.reasoning], [content, choice.delta.content]]) {
    const characters = Array.from(text ?? ""); // code points, as the server counts them
    const draft = characters.splice(0, drafted);
    drafted -= draft.length;
    if (draft.length) add(target, "span", "draft", draft.join(""));
    if (characters.length) target.append(characters.join(""));
  }
  if (following) transcript.scrollTop = transcript.scrollHeight;
}

function summary(usage, seconds, finish) {
  const tokens = usage.completion_tokens;
  const accepted = usage.completion_tokens_details.accepted_prediction_tokens;
  const facts = [`${tokens} tokens`, `${accepted} from drafts`, `${Math.round(tokens / seconds)} tokens/s`];
  return [...facts, ...(finish === "length" ? ["cut at the token limit"] : [])].join(" · ");
}

async function answer(question) {
  const transcript = byId("transcript");
  const conversation = messages;
  add(transcript, "div", "user", question);
  const turn = add(transcript, "div", "assistant");
  const [reasoning, content, note] = ["reasoning", "content", "note"].map((name) => add(turn, "div", name));
  transcript.scrollTop = transcript.scrollHeight;
  const asked = { role: "user", content: question };
  const started = performance.now();
  let finish = null;
  running = new AbortController();
  byId("send").textContent = "Stop";
  try {
    for await (const chunk of chunksOf(await requestAnswer([...conversation, asked], running.signal))) {
      for (const choice of chunk.choices) {
        showChoice(choice, reasoning, content);
        finish = choice.finish_reason;
      }
      if (chunk.usage) note.textContent = summary(chunk.usage, (performance.now() - started) / 1000, finish);
    }
  } catch (error) {
    const stopped = running.signal.aborted;
    note.textContent = stopped ? "Stopped." : error.message;
    note.classList.toggle("bad", !stopped);
    if (!stopped && !byId("message").value) byId("message").value = question;
  } finally {
    if (content.textContent) conversation.push(asked, { role: "assistant", content: content.textContent });
    running = null;
    byId("send").textContent = "Send";
  }
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  const question = byId("message").value;
  if (running) {
    running.abort();
  } else if (question.trim()) {
    byId("message").value = "";
    answer(question.toWellFormed?.() ?? question);
  }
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

byId("colour").addEventListener("change", (event) => {
  byId("transcript").classList.toggle("colour-drafts", event.target.checked);
});

// Cluster

const HISTORY_SECONDS = 60;
const rates = [];
let lastSample = null;

const whole = (value) => (value == null ? "–" : Math.round(value).toLocaleString("en"));
const decimal = (value, digits) => (value == null ? "–" : value.toFixed(digits));

function showRate(tokens) {
  const now = performance.now();
  if (lastSample) rates.push((Math.max(tokens - lastSample.tokens, 0) * 1000) / (now - lastSample.time));
  if (rates.length > HISTORY_SECONDS + 1) rates.shift();
  lastSample = { tokens, time: now };
  const peak = Math.max(0, ...rates);
  const points = rates.map((rate, i) => `${HISTORY_SECONDS + 1 - rates.length + i},${20 - (20 * rate) / (peak || 1)}`);
  byId("history").setAttribute("points", points.join(" "));
  byId("rate").textContent = whole(rates.at(-1));
  byId("peak").textContent = `last minute, peak ${whole(peak)}`;
}

function showWorkers(workers) {
  byId("workers").replaceChildren();
  for (const worker of workers) {
    const row = add(byId("workers"), "tr");
    add(add(row, "td", "", worker.id), "small", "", `${worker.host}, pid ${worker.pid}`);
    add(row, "td", worker.state === "ready" ? "" : "bad", worker.state);
    add(row, "td", "", whole(worker.requests));
    add(row, "td", "", whole(worker.waiting));
    const hasPages = worker.kv_pages_total != null;
    const pages = add(row, "td", "", hasPages ? `${whole(worker.kv_pages_used)} / ${whole(worker.kv_pages_total)}` : "–");
    if (hasPages) add(pages, "small", "", `${whole(worker.kv_pages_cached)} cached`);
  }
}

function showCluster(cluster) {
  const decoders = cluster.workers.filter((worker) => worker.role === "decode");
  const lengths = decoders.map((worker) => worker.draft_length ?? 0);
  const golden = cluster.golden_acceptance_length;
  // Only the verifications that have a golden cell compare with it: under the planner, the first drafts.
  const alike = decoders.map((worker) => worker.acceptance_length).filter(Boolean);
  const share = (alike.reduce((a, b) => a + b, 0) / alike.length - 1) / (golden - 1);
  byId("model").textContent = cluster.model;
  byId("synthetic").hidden = cluster.acceptance !== "synthetic";
  byId("acceptance").textContent = decimal(cluster.acceptance_length, 2);
  byId("acceptance").classList.toggle("bad", decoders.some((worker) => worker.acceptance_drift));
  byId("golden").textContent = golden > 1 && alike.length ? `${whole(100 * share)}% of the golden rate` : "no golden value";
  byId("draft-length").textContent = decimal(lengths.length ? lengths.reduce((a, b) => a + b) / lengths.length : null, 1);
  byId("draft").textContent = `draft: ${cluster.draft?.kind ?? "none"}`;
  byId("requests").textContent = whole(cluster.requests);
  byId("waiting").textContent = `${whole(cluster.waiting)} queued`;
  showRate(cluster.generation_tokens);
  showWorkers(cluster.workers);
}

async function watchCluster() {
  let status = "unreachable";
  try {
    const get = (path) => fetch(endpoint(path), { signal: AbortSignal.timeout(10000) });
    const [cluster, health] = await Promise.all([get("cluster"), get("health")]);
    showCluster(await cluster.json());
    status = health.ok ? "serving" : "not serving";
  } catch {
    lastSample = null;
  }
  byId("status").textContent = status;
  byId("status").classList.toggle("bad", status !== "serving");
  setTimeout(watchCluster, 1000);
}

watchCluster();
