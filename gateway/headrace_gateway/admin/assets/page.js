// Names and model output reach the page through textContent alone, so they stay text.
const byId = (id) => document.getElementById(id);
const POINTS = 121;
const series = { throughput: [], queue: [] };
const rows = new Map();
let lastCards = new Map();
let trial = new AbortController();

async function call(path, key, options = {}) {
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const reply = await fetch(path, { headers, ...options });
  if (!reply.ok) throw new Error((await reply.json()).error.message);
  return reply;
}

function show(element, text, bad = false) {
  if (element.textContent !== text) element.textContent = text;
  element.classList.toggle("bad", bad);
}

function plot(name, value) {
  const values = (series[name] = [...series[name], value].slice(-POINTS));
  const peak = Math.max(...values);
  const points = values.map((v, i) => `${POINTS - values.length + i},${100 - (100 * v) / (peak || 1)}`);
  const figure = byId(name);
  figure.querySelector("polyline").setAttribute("points", points.join(" "));
  show(figure.querySelector("strong"), Math.round(value).toLocaleString());
  show(figure.querySelector("small"), `Last two minutes, peak ${Math.round(peak).toLocaleString()}`);
}

function tokensPerSecond(cards) {
  let total = 0;
  for (const card of cards) {
    const last = lastCards.get(card.id);
    if (last && card.written_s > last.written_s)
      total += (card.output_tokens - last.output_tokens) / (card.written_s - last.written_s);
  }
  lastCards = new Map(cards.map((card) => [card.id, card]));
  return total;
}

function newRow(id) {
  const row = byId("workers").insertRow();
  for (let i = 0; i < 8; i++) row.insertCell();
  const drain = row.cells[7].appendChild(document.createElement("button"));
  drain.textContent = "Drain";
  drain.onclick = () => {
    if (!confirm(`Worker ${id} will hand its jobs back and exit.`)) return;
    const path = `admin/workers/${encodeURIComponent(id)}`;
    call(path, byId("admin-key").value, { method: "DELETE" }).catch((error) => alert(error.message));
  };
  rows.set(id, row);
  return row;
}

function showWorkers(cards) {
  for (const [id, row] of rows)
    if (!cards.some((card) => card.id === id)) rows.delete(id), row.remove();
  for (const card of cards) {
    const row = rows.get(card.id) ?? newRow(card.id);
    const ready = card.state === "ready";
    const phases = Object.entries(card.phase_seconds);
    const seconds = phases.reduce((sum, [, s]) => sum + s, 0);
    const slowest = phases.sort((a, b) => b[1] - a[1]).slice(0, 2);
    const cells = [
      card.model,
      `${card.id}\n${card.host}`,
      ready ? "ready" : `${card.state}: ${card.error ?? card.phase}`,
      `${card.device}\n${card.dtype}`,
      ready ? `${card.jobs} of ${card.max_sequences}` : "",
      ready ? `${Math.round(100 * card.cache_used)}%` : "",
      [`${seconds.toFixed(1)} s`, ...slowest.map(([name, s]) => `${name} ${s.toFixed(1)} s`)].join("\n"),
    ];
    cells.forEach((text, i) => show(row.cells[i], text, i === 2 && card.state === "failed"));
    row.cells[6].title = Object.entries(card.phase_seconds).map(([n, s]) => `${n}: ${s} s`).join("\n");
    row.querySelector("button").hidden = card.state === "failed";
  }
}

function showModels(names) {
  const select = byId("model");
  if (names.join("\n") !== [...select.options].map((option) => option.value).join("\n"))
    select.replaceChildren(...names.map((name) => new Option(name, name, false, name === select.value)));
}

async function refresh() {
  try {
    const { gateway, redis, models } = await (await call("admin/health", byId("admin-key").value)).json();
    const cards = models.flatMap((model) => model.workers);
    const notice = `Redis answers. Open requests on this gateway: ${gateway.open_requests}.`;
    show(byId("notice"), redis.connected ? notice : `Redis does not answer: ${redis.error}`, !redis.connected);
    plot("throughput", tokensPerSecond(cards));
    plot("queue", models.reduce((sum, model) => sum + model.queued, 0));
    showWorkers(cards);
    showModels(models.map((model) => model.name));
  } catch (error) {
    show(byId("notice"), error.message, true);
  }
  setTimeout(refresh, 1000);
}

async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let read; !(read = await reader.read()).done; ) {
    const whole = (pending + read.value).split("\n\n");
    pending = whole.pop();
    for (const event of whole) if (event.startsWith("data: {")) yield JSON.parse(event.slice(6));
  }
}

byId("trial").onsubmit = async (submission) => {
  submission.preventDefault();
  trial.abort();
  const { signal } = (trial = new AbortController());
  const messages = [{ role: "user", content: byId("prompt").value }];
  const body = JSON.stringify({ model: byId("model").value, messages, max_tokens: 256, stream: true });
  const key = byId("api-key").value || byId("admin-key").value;
  let text = "";
  show(byId("answer"), "…");
  try {
    for await (const chunk of events(await call("v1/chat/completions", key, { method: "POST", body, signal }))) {
      if (chunk.error) throw new Error(chunk.error.message);
      const { content, reasoning_content } = chunk.choices[0].delta;
      show(byId("answer"), (text += (reasoning_content ?? "") + (content ?? "")));
    }
  } catch (error) {
    if (!signal.aborted) show(byId("answer"), `${text}\n${error.message}`.trim(), true);
  }
};

refresh();
