/* global byId, fill, element, shape, colour, swatch, bytes, short, percent, row, meter, balance, plot, line, TIERS */
const { summary, detail, steps } = JSON.parse(byId("data").textContent);
const hasGpu = summary.device !== "cpu";

function draftLines(speculation) {
  if (!speculation || speculation.drafted === 0) return [];
  const { drafter, drafted, accepted, speedup } = speculation;
  const earned = speedup === null ? "" : `, which made decoding ${speedup.toFixed(2)} times as fast`;
  return [`Of ${drafted} drafts (${drafter}), ${percent(accepted, drafted)} were accepted${earned}.`];
}
const phases = ["decode", "prefill"].filter((name) => steps[name]);
const hasExperts = detail.heat.length > 0 && phases.includes("decode");
const sum = (values) => values.reduce((all, value) => all + value, 0);

function showVerdict() {
  const gain = (advice) => percent(advice.predicted_decode_tps - summary.decode.tps, summary.decode.tps);
  const describe = (advice) => element(
    "div", { class: "advice" },
    row([element("code", {}, advice.set)], `about ${short(advice.predicted_decode_tps)} tok/s, +${gain(advice)}`),
    element("div", { class: "faint" }, advice.reason),
  );
  fill(
    "verdict",
    element("p", { class: "lead" }, `The bottleneck is ${summary.bottleneck}.`),
    ...summary.findings.map((finding) => element("p", {}, finding)),
    ...draftLines(summary.speculation).map((text) => element("p", {}, text)),
    ...summary.advice.map(describe),
  );
}

function showBalance(name, title) {
  const phase = summary[name];
  byId(name).hidden = phase.tokens === 0;
  if (phase.tokens === 0) return;
  const buses = [["ram", "RAM", "cpu_experts"], ["link", "Link", "link_experts"], ["disk", "Disk", "disk_experts"]]
    .filter(([key]) => phase.buses[key] && phase.buses[key].bytes > 0)
    .map(([key, label, share]) => {
      const { gbs, limit_gbs: limit } = phase.buses[key];
      return meter(label, `${short(gbs)} ${limit ? `of ${short(limit)} GB/s` : "GB/s, limit not measured"}`, limit && gbs / limit, share);
    });
  const heading = `${title}: ${short(phase.tps)} tok/s, ${short(phase.wall_ms / phase.tokens)} ms a token`;
  fill(name, element("h2", {}, heading), ...balance(phase, detail.shares, hasGpu), ...buses);
}

// The lanes that a span shows in, each with its colour.
function lanesOf(activity, stalls) {
  const { name, lane } = detail.activities[activity];
  const about = name.includes("KV") ? "kv" : "experts";
  const lanes = stalls && hasGpu ? [["gpu", "host"]] : [];
  if (name === "model") lanes.push([lane, hasGpu ? "gpu" : "cpu_dense"]);
  else if (name === "experts") lanes.push([lane, "cpu_experts"]);
  else if (lane === "link" || lane === "disk") lanes.push([lane, `${lane}_${about}`]);
  if (lane === "disk" && !hasGpu) lanes.push(["cpu", "host"]);
  return lanes;
}

function showTimeline(name) {
  const step = steps[name];
  const id = `${name}-timeline`;
  const length = (step.end - step.begin) / 1000;
  const width = byId(id).clientWidth * 2 ** byId(`${name}-zoom`).value;
  const lanes = { gpu: "GPU", cpu: "CPU", link: "Link", disk: "Disk" };
  const { picture, x } = plot(id, { top: length, label: (time) => `${short(time)} ms` }, { top: 1 }, { height: 142, width });
  const top = (lane) => 4 + 29 * Object.keys(lanes).indexOf(lane);
  const box = (lane, from, to, paint, ...title) =>
    shape("rect", { x: x(from), y: top(lane), width: Math.max(x(to) - x(from), 0.3), height: 24, fill: paint, "data-lane": lane }, ...title);
  for (const [lane, label] of Object.entries(lanes)) {
    picture.append(shape("text", { x: 4, y: top(lane) + 16 }, label), box(lane, 0, length, "var(--track)"));
  }
  const within = (time) => Math.min(Math.max((time - step.begin) / 1000, 0), length);
  // The model's span comes first in the list of activities, and lies under the others.
  for (const [activity, layer, begin, end, stalls] of [...step.spans].sort((a, b) => a[0] - b[0])) {
    const title = `${detail.activities[activity].name}${layer < 0 ? "" : `, layer ${layer}`}: ${short((end - begin) / 1000)} ms`;
    for (const [lane, share] of lanesOf(activity, stalls)) {
      picture.append(box(lane, within(begin), within(end), colour(share), shape("title", {}, title)));
    }
  }
}

function showLayers(name) {
  const layers = detail.layers[name];
  const { picture, x, y } = plot(
    `${name}-layers`,
    { top: layers.length, shift: 0.5, label: (layer) => (Number.isInteger(layer) && layer < layers.length ? layer : "") },
    { top: Math.max(...layers.map(sum)) || 1, label: (time) => `${short(time)} ms` },
  );
  layers.forEach((times, layer) => times.reduce((below, time, share) => {
    const { key, label } = detail.shares[share];
    const bounds = { x: x(layer + 0.1), width: x(0.8) - x(0), y: y(below + time), height: y(0) - y(time) };
    if (time > 0) picture.append(shape("rect", { ...bounds, fill: colour(key) }, shape("title", {}, `Layer ${layer}, ${label}: ${short(time)} ms`)));
    return below + time;
  }, 0));
}

function showHeat() {
  const canvas = byId("heat");
  const { heat } = detail;
  [canvas.width, canvas.height] = [Math.max(...heat.map(({ uses }) => uses.length)), heat.length];
  canvas.style.height = `${heat.length * Math.min(18, Math.max(4, Math.floor(260 / heat.length)))}px`;
  canvas.style.background = "var(--track)";
  const most = Math.max(...heat.map(({ uses }) => Math.max(...uses)));
  const pen = canvas.getContext("2d");
  pen.fillStyle = getComputedStyle(canvas).getPropertyValue("--cpu_experts");
  heat.forEach(({ uses }, index) => uses.forEach((count, expert) => {
    pen.globalAlpha = Math.sqrt(count / most);
    pen.fillRect(expert, index, 1, 1);
  }));
  const note = `A row for each of layers ${heat[0].layer} to ${heat[heat.length - 1].layer}, from the top, and a column ` +
    `for each of ${canvas.width} experts. The strongest colour is ${most} uses.`;
  canvas.onmouseleave = () => fill("heat-note", note);
  canvas.onmousemove = ({ offsetX, offsetY }) => {
    const cell = (offset, size, count) => Math.min(Math.max(Math.floor((offset / size) * count), 0), count - 1);
    const { layer, uses } = heat[cell(offsetY, canvas.clientHeight, canvas.height)];
    const expert = cell(offsetX, canvas.clientWidth, canvas.width);
    fill("heat-note", `Layer ${layer}, expert ${expert}: ${uses[expert]} uses.`);
  };
  canvas.onmouseleave();
}

function showCurve() {
  const points = detail.hit_curve;
  const all = points[points.length - 1][0];
  const unit = 1024 ** Math.floor(Math.log2(all) / 10);
  const axes = plot("curve", { top: all, unit, label: bytes }, { top: 1, label: (rate) => percent(rate, 1) });
  line(axes, points, "gpu");
  const { experts } = detail;
  const uses = summary.decode.experts;
  const hits = uses.vram_hits / sum(Object.values(uses));
  if (hasGpu) axes.picture.append(shape("circle", { cx: axes.x(Math.min(experts.vram, all)), cy: axes.y(hits), r: 5, fill: "var(--ink)" }));
  fill(
    "curve-note",
    "The line replays this run's routing through a warm cache of the most recently used experts. ",
    hasGpu ? `The dot is this run: ${percent(hits, 1)} with ${bytes(experts.vram)} in VRAM. ` : "",
    `RAM holds ${bytes(experts.host)} of experts, and ${bytes(experts.disk)} are left on disk.`,
  );
}

function showTiers() {
  const last = ({ used }) => used[used.length - 1];
  const peak = ({ used }) => Math.max(...used.map(([, size]) => size));
  const fullest = Math.max(...detail.tiers.map((tier) => peak(tier) / tier.capacity || 0)) || 1;
  const axes = plot(
    "occupancy",
    { top: last(detail.tiers[0])[0], label: (time) => `${short(time)} s` },
    { top: fullest, label: (part) => `${short(100 * part)}%` },
  );
  fill("tiers", ...detail.tiers.map((tier, index) => {
    const [label, share] = TIERS[index];
    if (tier.capacity > 0) line(axes, tier.used.map(([time, size]) => [time, size / tier.capacity]), share);
    return row([swatch(share), label], tier.capacity > 0 ? `at most ${bytes(peak(tier))} of ${bytes(tier.capacity)}` : "off");
  }));
}

function draw() {
  for (const name of phases) {
    showTimeline(name);
    showLayers(name);
  }
  if (hasExperts) {
    showHeat();
    showCurve();
  }
  showTiers();
}

document.title = `${summary.model}: Moraine profile`;
fill("model", summary.model);
fill("machine", `${hasGpu ? `${summary.device_name}; ` : ""}${summary.cpu}, ${summary.threads} ${summary.isa} ` +
  `thread${summary.threads === 1 ? "" : "s"}. Profiled: ${summary.workload}.`);
for (const section of document.querySelectorAll("[data-phase]")) section.hidden = !phases.includes(section.dataset.phase);
for (const section of document.querySelectorAll("[data-experts]")) section.hidden = !hasExperts;
if (steps.prefill) fill("prefill-title", `A prefill chunk of ${steps.prefill.tokens} tokens`);
for (const name of phases) byId(`${name}-zoom`).oninput = () => showTimeline(name);
showVerdict();
showBalance("decode", "Decode");
showBalance("prefill", "Prefill");
draw();
addEventListener("resize", draw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
