/* global TextDecoderStream, data, byId, fill, element, bytes, short, percent, meter, balance, plot, line, TIERS */
const HISTORY_SECONDS = 120;
const RECENT_SECONDS = 10;
const samples = []; // of /status, the newest last

// A URL with credentials in it cannot be fetched, and the browser sends those that it was given anyway.
const address = (path) => new URL(path, location.origin + location.pathname);

// The numbers of `now` less those of `before`, at any depth.
function since(now, before) {
  if (typeof now === "number") return now - before;
  return Object.fromEntries(Object.entries(now).map(([key, value]) => [key, since(value, before[key])]));
}

function draftFigures({ drafter, drafted, accepted, speedup }) {
  if (drafter === "off") return [];
  const figures = [[percent(accepted, drafted), `of drafts accepted (${drafter})`]];
  return speedup === null || drafted === 0 ? figures : [...figures, [`${speedup.toFixed(2)}\u00d7`, "as fast with them"]];
}

function showSpeed(now, recent) {
  const rate = (after, before) => (after.tokens.generated - before.tokens.generated) / (after.time - before.time) || 0;
  const points = samples.slice(1).map((after, i) => [HISTORY_SECONDS - (now.time - after.time), rate(after, samples[i])]);
  const axes = plot(
    "history",
    { top: HISTORY_SECONDS, unit: 6, label: (time) => (time === HISTORY_SECONDS ? "now" : `-${HISTORY_SECONDS - time} s`) },
    { top: Math.max(1, ...points.map(([, speed]) => speed)), label: short },
    { height: 110 },
  );
  line(axes, points, "cpu_experts");
  const figure = (value, label) => element("div", { class: "faint" }, element("b", { style: "color:var(--ink)" }, value), label);
  const found = Object.values(now.kv).reduce((all, tier) => all + tier.hit_tokens, 0);
  fill(
    "figures",
    figure(short(rate(now, recent)), `tok/s generated, last ${RECENT_SECONDS} s`),
    figure(`${now.requests.running} of ${now.requests.parallel}`, "running"),
    figure(String(now.requests.queued), "queued"),
    figure(percent(found, now.tokens.prompt), "of prompt tokens cached"),
    ...draftFigures(now.speculation).map(([value, label]) => figure(value, label)),
  );
}

function showBalance(name, title, now, recent) {
  const lately = since(now.balance[name], recent.balance[name]);
  const phase = lately.tokens > 0 ? lately : now.balance[name];
  if (phase.tokens === 0) return fill(name, element("h2", {}, title), element("p", { class: "faint" }, "Nothing yet."));
  const speed = `${title}: ${short((1000 * phase.tokens) / phase.wall_ms)} tok/s `;
  const heading = element("h2", {}, speed, element("span", { class: "faint" }, phase === lately ? `last ${RECENT_SECONDS} s` : "since start"));
  return fill(name, heading, ...balance(phase, data.shares, now.device !== "cpu"));
}

function showPlacement({ kv, experts, tokens }) {
  fill("tiers", ...[kv.vram, kv.host, kv.disk].map(({ used, capacity, hit_tokens: hits }, index) => {
    const text = `${bytes(used)} of ${bytes(capacity)}; ${percent(hits, tokens.prompt)} hit`;
    return meter(TIERS[index][0], capacity > 0 ? text : "off", used / capacity, TIERS[index][1]);
  }));
  const uses = experts.vram_hits + experts.link + experts.cpu;
  const source = (label, count, share) => meter(label, percent(count, uses), count / uses, share);
  fill(
    "experts",
    source("GPU, from its cache", experts.vram_hits, "gpu"),
    source("GPU, over the link", experts.link, "link_experts"),
    source("CPU", experts.cpu, "cpu_experts"),
    element("p", { class: "faint" }, `Since start: ${experts.uploads} uploads to the cache, ${experts.disk_reads} reads from disk.`),
  );
}

function timeLeft(seconds) {
  if (seconds === null) return "starting";
  const whole = Math.ceil(seconds);
  const [hours, minutes] = [Math.floor(whole / 3600), Math.floor(whole / 60) % 60];
  const two = (number) => String(number).padStart(2, "0");
  return `${hours > 0 ? `${hours}:${two(minutes)}` : minutes}:${two(whole % 60)} left`;
}

// Each task is [its title, what is done, what there is to do, the seconds left].
function showProgress(tasks) {
  byId("progress").hidden = tasks.length === 0;
  const bar = ([title, done, all, left]) => meter(title, `${percent(done, all)}, ${timeLeft(left)}`, done / all, "gpu");
  fill("progress", ...tasks.map(bar));
}

function showLoading({ task = "loading", bytes: all = 0, done = 0, seconds_left: left = null }) {
  showProgress([[`${task[0].toUpperCase()}${task.slice(1)}${all > 0 ? `: ${bytes(all)}` : ""}`, done, all, left]]);
}

function show(now) {
  for (const section of document.querySelectorAll("main > section")) section.hidden = false; // A hidden plot has no width.
  showProgress(now.prompts.map(({ tokens, done, seconds_left: left }) => [`Reading a prompt: ${tokens} tokens`, done, tokens, left]));
  const restarted = samples.length > 0 && now.balance.prefill.wall_ms < samples[samples.length - 1].balance.prefill.wall_ms;
  while (samples.length > 0 && (restarted || now.time - samples[0].time > HISTORY_SECONDS)) samples.shift();
  samples.push(now);
  const recent = samples.find((sample) => now.time - sample.time <= RECENT_SECONDS);
  document.title = `${now.model}: Moraine`;
  fill("model", now.model);
  fill("machine", `${now.device_name}; ${now.threads} ${now.isa} threads; a context of ${now.context} tokens.`);
  showSpeed(now, recent);
  showBalance("decode", "Decode", now, recent);
  showBalance("prefill", "Prefill", now, recent);
  showPlacement(now);
}

async function call(path, options) {
  const response = await fetch(address(path), options);
  if (response.ok) return response;
  const { error, loading } = await response.json();
  throw Object.assign(new Error(error.message), { loading });
}

async function poll() {
  let loading = null;
  try {
    if (!document.hidden) show({ ...(await (await call("status")).json()), time: performance.now() / 1000 });
    fill("trouble");
  } catch (error) {
    ({ loading } = error);
    fill("trouble", loading ? "" : `No status from the server: ${error.message}`);
    if (loading) showLoading(loading);
    else showProgress([]);
  }
  for (const section of document.querySelectorAll("main > section:not(#progress)")) section.hidden = Boolean(loading);
  setTimeout(poll, 1000);
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = "", piece; !(piece = await reader.read()).done;) {
    const lines = (unread + piece.value).split("\n");
    unread = lines.pop();
    for (const text of lines) if (text.startsWith("data: {")) yield JSON.parse(text.slice("data: ".length));
  }
}

async function ask(prompt, signal) {
  const messages = [{ role: "user", content: prompt }];
  const body = JSON.stringify({ messages, stream: true, stream_options: { include_usage: true }, max_tokens: 2048 });
  const response = await call("v1/chat/completions", { method: "POST", headers: { "Content-Type": "application/json" }, body, signal });
  for await (const { choices, timings, error } of events(response)) {
    if (error) throw new Error(error.message);
    for (const { delta } of choices) {
      byId("reasoning").append(delta.reasoning_content || "");
      byId("reply").append(delta.content || "");
    }
    if (timings) {
      fill("timings", `${timings.prompt_n} prompt tokens in ${short(timings.prompt_ms)} ms and ${timings.cache_n} cached; ` +
        `${timings.predicted_n} tokens at ${short(timings.predicted_per_second)} tok/s` +
        (timings.draft_n > 0 ? `; ${timings.draft_n_accepted} of ${timings.draft_n} drafts accepted` : ""));
    }
  }
}

function setUpPrompt() {
  let asking = null;
  const finish = () => {
    asking = null;
    fill("send", "Send");
  };
  byId("try").onsubmit = (event) => {
    event.preventDefault();
    if (asking) return asking.abort();
    asking = new AbortController();
    for (const id of ["reasoning", "reply", "timings"]) fill(id);
    fill("send", "Stop");
    const explain = (error) => fill("timings", error.name === "AbortError" ? "Stopped." : error.message);
    return ask(byId("prompt").value, asking.signal).catch(explain).finally(finish);
  };
}

setUpPrompt();
poll();
