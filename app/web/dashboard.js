/* global byId, fill, say, element, bytes, short, percent, meter, balance, plot, line, TIERS */
/* global call, describeLoad, describeProgress */
const { shares } = JSON.parse(byId("data").textContent);
const HISTORY_SECONDS = 120;
const RECENT_SECONDS = 10;
const samples = []; // of one model's /status, the newest last
let chosen = ""; // the model that the user picked, or "" for the server's choice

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
  return fill(name, heading, ...balance(phase, shares, now.device !== "cpu"));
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

function progressBar(task) {
  const { title, done, all } = task;
  const bar = meter(title, describeProgress(task), all > 0 ? done / all : 0, "gpu");
  const value = all > 0 ? { "aria-valuenow": Math.round((100 * done) / all) } : {};
  return element("div", { role: "progressbar", "aria-label": title, ...value }, bar);
}

function showProgress({ loading, prompts = [] }) {
  const tasks = prompts.map(({ tokens, done, seconds_left: left }) => (
    { title: `Reading a prompt: ${tokens} tokens`, done, all: tokens, left }
  ));
  if (loading) {
    const load = describeLoad(loading);
    tasks.unshift(load.all > 0 ? { ...load, title: `${load.title}: ${bytes(load.all)}` } : load);
  }
  byId("progress").hidden = tasks.length === 0;
  fill("progress", ...tasks.map(progressBar));
}

function showChoice({ model, models = [] }) {
  const names = models.filter(({ loaded }) => loaded).map(({ name }) => name);
  const choice = byId("choice");
  choice.hidden = names.length < 2;
  // New options would close the list while the user has it open.
  const isCurrent = names.length === choice.length && names.every((name, index) => choice[index].value === name);
  if (!isCurrent) fill("choice", ...names.map((name) => element("option", { value: name }, name)));
  if (choice.value !== model) choice.value = model;
}

function showModel(now) {
  const last = samples[samples.length - 1];
  const startsAnew = last && (now.model !== last.model || now.balance.prefill.wall_ms < last.balance.prefill.wall_ms);
  while (samples.length > 0 && (startsAnew || now.time - samples[0].time > HISTORY_SECONDS)) samples.shift();
  samples.push(now);
  const recent = samples.find((sample) => now.time - sample.time <= RECENT_SECONDS);
  showSpeed(now, recent);
  showBalance("decode", "Decode", now, recent);
  showBalance("prefill", "Prefill", now, recent);
  showPlacement(now);
}

// `now` has no `model` while none is loaded.
function show(now) {
  const hasModel = "model" in now;
  document.title = hasModel ? `${now.model}: Moraine` : "Moraine";
  say("model", hasModel ? now.model : "Moraine");
  say("machine", hasModel ? `${now.device_name}; ${now.threads} ${now.isa} threads; a context of ${now.context} tokens.` : "");
  showChoice(now);
  showProgress(now);
  byId("idle").hidden = hasModel || Boolean(now.loading);
  for (const section of document.querySelectorAll("[data-model]")) section.hidden = !hasModel;
  if (hasModel) showModel(now); // Only now, since a hidden plot has no width.
  else samples.length = 0;
}

async function fetchStatus() {
  try {
    return await (await call(chosen ? `status?model=${encodeURIComponent(chosen)}` : "status")).json();
  } catch (error) {
    if (!chosen && error.loading) return { loading: error.loading };
    if (!chosen || !error.status) throw error;
    chosen = ""; // The server refused the name, so that model is no longer loaded.
    return fetchStatus();
  }
}

let polls = 0;

// An answer is dropped if a later poll has begun, as when the user picks another model.
async function poll() {
  const turn = ++polls;
  try {
    const now = document.hidden ? null : await fetchStatus();
    if (now && turn === polls) {
      if (now.model !== chosen) chosen = "";
      show({ ...now, time: performance.now() / 1000 });
      say("trouble", "");
    }
  } catch (error) {
    say("trouble", `No status from the server: ${error.message}`);
    showProgress({});
  }
  setTimeout(() => turn === polls && poll(), 1000);
}

byId("choice").onchange = () => {
  chosen = byId("choice").value;
  poll();
};
poll();
