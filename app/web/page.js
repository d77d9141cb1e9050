/* exported byId, fill, say, shape, bytes, meter, balance, plot, line, TIERS */
// What the pages draw with. Text reaches a page through these only as text nodes.
"use strict";

const byId = (id) => document.getElementById(id);
const colour = (share) => `var(--${share})`;
const TIERS = [["VRAM", "gpu"], ["RAM", "cpu_experts"], ["Disk", "disk_experts"]];

function dress(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const element = (tag, attributes, ...children) => dress(document.createElement(tag), attributes, children);
const shape = (tag, attributes, ...children) =>
  dress(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const fill = (id, ...children) => byId(id).replaceChildren(...children);

// Sets the text of an element, given itself or by its id. The same text is left alone, or a screen reader would repeat it.
function say(target, text) {
  const node = typeof target === "string" ? byId(target) : target;
  if (node.textContent !== text) node.textContent = text;
}

const short = (value) => String(Number(value.toPrecision(3)));
const percent = (part, whole) => `${whole > 0 ? Math.round((100 * part) / whole) : 0}%`;

function bytes(count) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(count, 1)) / 10));
  return `${short(count / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

const swatch = (share) => element("span", { class: "swatch", style: `background:${colour(share)}` });
const row = (label, value) => element("div", { class: "row" }, element("span", {}, ...label), element("span", {}, value));
const segment = (share, part, title = "") =>
  element("div", { title, style: `width:${100 * Math.min(part, 1)}%;background:${colour(share)}` });
const meter = (label, value, part, share) =>
  element("div", { class: "meter" }, row([label], value), element("div", { class: "bar" }, segment(share, part || 0)));

// Where the time of a phase's tokens went.
function balance(phase, shares, hasGpu) {
  const time = (share) => phase.shares_ms[share.key];
  const shown = shares.filter((share) => time(share) >= 0.005 * phase.wall_ms);
  const of = (key) => percent(phase[key], phase.wall_ms);
  const describe = (share) => `${short(time(share) / phase.tokens)} ms, ${percent(time(share), phase.wall_ms)}`;
  const busy = `The GPU computes ${of("gpu_busy_ms")} of the time and the CPU ${of("cpu_busy_ms")}: ` +
    `${of("overlap_ms")} both, ${of("wait_ms")} neither.`;
  return [
    element("div", { class: "bar" }, ...shown.map((share) => segment(share.key, time(share) / phase.wall_ms, share.label))),
    element("div", { class: "legend" }, ...shown.map((share) => row([swatch(share.key), share.label], describe(share)))),
    element("p", { class: "faint" }, hasGpu ? busy : "There is no GPU in use."),
  ];
}

// Round values from 0 up to `top`, about `count` of them.
function ticks(top, count) {
  const decade = 10 ** Math.floor(Math.log10(top / count));
  const step = [1, 2, 5, 10].map((factor) => factor * decade).find((size) => top / size <= count);
  return Array.from({ length: Math.floor(top / step + 1e-9) + 1 }, (_, i) => i * step);
}

// Draws empty axes in the element `id`, and returns the picture with its scales. An axis is {top, label(value), unit}.
function plot(id, across, up, { height = 170, width = byId(id).clientWidth } = {}) {
  const [left, right, bottom] = [52, width - 24, height - 20];
  const x = (value) => left + ((right - left) * value) / across.top;
  const y = (value) => bottom - ((bottom - 8) * value) / up.top;
  const marks = (axis, count) => ticks(axis.top / (axis.unit || 1), count).map((value) => value * (axis.unit || 1));
  const picture = shape("svg", { width, height, role: "img", "aria-label": byId(id).dataset.label });
  for (const value of up.label ? marks(up, 4) : []) {
    picture.append(
      shape("line", { x1: left, x2: right, y1: y(value), y2: y(value), stroke: "var(--line)" }),
      shape("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, up.label(value)),
    );
  }
  for (const value of marks(across, Math.max(2, width / 100))) {
    picture.append(shape("text", { x: x(value + (across.shift || 0)), y: height - 4, "text-anchor": "middle" }, across.label(value)));
  }
  fill(id, picture);
  return { picture, x, y };
}

function line({ picture, x, y }, points, share) {
  const path = points.map(([across, up]) => `${x(across)},${y(up)}`).join(" ");
  picture.append(shape("polyline", { points: path, fill: "none", stroke: colour(share), "stroke-width": 2 }));
}
