/* global marked, DOMPurify, element */
/* exported copyButton, showMarkdown */
// Turns a model's text, which nobody vouches for, into nodes. Three things each keep it from running or fetching
// anything: marked reads HTML as text and images as links, DOMPurify keeps only the tags below, and the page's
// Content-Security-Policy allows no other script and no other host.

const HARMLESS = {
  ALLOWED_TAGS: "a blockquote br code del em h1 h2 h3 h4 h5 h6 hr li ol p pre strong table tbody td th thead tr ul".split(" "),
  ALLOWED_ATTR: ["align", "class", "href", "start"],
  ADD_URI_SAFE_ATTR: ["align", "start"],
  ALLOWED_URI_REGEXP: /^(https?:\/\/|mailto:)/i,
  ALLOW_ARIA_ATTR: false,
  ALLOW_DATA_ATTR: false,
  RETURN_DOM_FRAGMENT: true,
};

// marked takes quadratic time over marks of emphasis that never close, as a model that repeats itself may write.
const MOST_PARSE_MS = 500;
let parseDeadline = 0;

function checkDeadline() {
  if (performance.now() > parseDeadline) throw new Error("the Markdown takes too long to parse");
  return false;
}

marked.use({
  breaks: true,
  headerIds: false,
  mangle: false,
  // A tokenizer gives undefined for "no match", and false for marked's own rule.
  tokenizer: {
    html: () => undefined,
    tag: (text) => (/^<br ?\/?>/i.test(text) ? false : undefined), // Models break a table's cells with <br>.
    emStrong: checkDeadline,
  },
  renderer: {
    checkbox: (checked) => (checked ? "\u2611 " : "\u2610 "),
    image(href, title, text) {
      return this.link(href, title, text ? `Image: ${text}` : "Image");
    },
  },
});

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // Browsers have no navigator.clipboard for a page that came from another machine over plain HTTP.
  const supply = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", supply);
  const copied = document.execCommand("copy");
  document.removeEventListener("copy", supply);
  if (!copied) throw new Error("the browser refused to copy");
}

function copyButton(title, getText) {
  const button = element("button", { type: "button", class: "quiet", title, "aria-live": "polite" }, "Copy");
  button.onclick = async () => {
    button.textContent = await copy(getText()).then(() => "Copied", () => "Not copied");
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
  return button;
}

function wrap(node, wrapper) {
  node.replaceWith(wrapper);
  wrapper.append(node);
  node.tabIndex = 0; // It may scroll sideways.
}

function cleanBlock(html) {
  const block = element("div", {}, DOMPurify.sanitize(html, HARMLESS));
  for (const link of block.querySelectorAll("a[href]")) {
    Object.assign(link, { target: "_blank", rel: "noopener noreferrer", title: link.href });
  }
  for (const table of block.querySelectorAll("table")) wrap(table, element("div", { class: "table" }));
  for (const code of block.querySelectorAll("pre > code")) {
    const language = element("span", { class: "faint" }, code.className.replace("language-", ""));
    const button = copyButton("Copy the code", () => code.textContent.replace(/\n$/, ""));
    wrap(code.parentNode, element("div", { class: "code" }, element("div", { class: "caption" }, language, button)));
  }
  return block;
}

// The HTML of each block, or null if the text is too slow to parse, or nested too deeply for marked's recursion.
function parseBlocks(text) {
  parseDeadline = performance.now() + MOST_PARSE_MS;
  try {
    return marked.lexer(text).map((token) => marked.parser([token])).filter(Boolean);
  } catch (error) {
    return null;
  }
}

const htmlOfBlock = new WeakMap();

// Replaces only the blocks that changed, so the others keep their selection and their buttons while a reply grows.
// A text that could not be parsed is shown as it is, and is not tried again.
function showMarkdown(container, text) {
  const blocks = container.classList.contains("verbatim") ? null : parseBlocks(text);
  if (blocks === null) {
    container.classList.add("verbatim");
    container.textContent = text;
    return;
  }
  blocks.forEach((html, index) => {
    const old = container.children[index];
    if (old && htmlOfBlock.get(old) === html) return;
    const block = cleanBlock(html);
    htmlOfBlock.set(block, html);
    if (old) old.replaceWith(block);
    else container.append(block);
  });
  while (container.children.length > blocks.length) container.lastChild.remove();
}
