/* global TextDecoderStream, byId, fill, say, element, short, call, describeLoad, describeProgress, copyButton, showMarkdown */
// The chat page. `chat` is all that is stored, and the page is drawn from it.
//
// A message is {role, content}. The assistant's also has `reasoning`, `model`, and in the end `timings` and
// `finish_reason`, or `error`. One with neither a finish reason nor an error was stopped, or is still growing.

const STORAGE_KEY = "moraine.chat";
const MOST_RETRY_SECONDS = 5;

let chat = { model: "", system: "", messages: [] };
let models = []; // the entries of /v1/models that can chat
let active = null; // the reply that is growing: {message, controller, waiting}
let undoable = null; // the messages from before New chat, Edit or Retry dropped some
let following = true; // whether the log keeps to its end
const views = new WeakMap(); // message -> {node, update()}

// Storage

function load() {
  const isMessage = ({ role, content, reasoning }) =>
    typeof content === "string" && (role === "user" || (role === "assistant" && typeof reasoning === "string"));
  try {
    const { model = "", system = "", messages } = JSON.parse(localStorage.getItem(STORAGE_KEY));
    chat = { model, system, messages: messages.filter(isMessage) };
  } catch (error) {
    // Nothing is stored, it is damaged, or the browser forbids storage.
  }
  byId("system").value = chat.system;
}

function save() {
  try {
    localStorage.setItem(STORAGE_KEY, JSON.stringify(chat));
    say("unsaved", "");
  } catch (error) {
    say("unsaved", "The browser's storage is full or switched off, so this chat will not survive a reload.");
  }
}

// Models

function showModels() {
  const option = ({ id, loaded }) => element("option", { value: id }, loaded === false ? `${id} (not loaded)` : id);
  fill("model", ...models.map(option));
  byId("model").hidden = models.length === 0;
  if (models.some(({ id }) => id === chat.model)) byId("model").value = chat.model;
}

let modelsTimer;

async function refreshModels(retrySeconds = 1) {
  try {
    const { data } = await (await call("v1/models")).json();
    models = data.filter(({ capabilities }) => !capabilities || capabilities.includes("completion"));
    say("notice", models.length > 0 ? "" : "None of this server's models can chat.");
    showModels();
  } catch (error) {
    say("notice", `Waiting for the server: ${error.message}`);
    clearTimeout(modelsTimer);
    modelsTimer = setTimeout(() => refreshModels(Math.min(retrySeconds + 1, MOST_RETRY_SECONDS)), 1000 * retrySeconds);
  }
  showControls();
}

// Replies

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = "", piece; !(piece = await reader.read()).done;) {
    const lines = (unread + piece.value).split("\n");
    unread = lines.pop();
    for (const text of lines) if (text.startsWith("data: {")) yield JSON.parse(text.slice("data: ".length));
  }
}

// Reasoning goes back too: a template that keeps it then gives the prompt that is cached.
function requestMessages() {
  const turns = chat.messages
    .filter(({ content }) => content)
    .map(({ role, content, reasoning }) => ({ role, content, reasoning_content: reasoning || undefined }));
  return chat.system.trim() ? [{ role: "system", content: chat.system }, ...turns] : turns;
}

async function stream({ message, controller }) {
  const response = await call("v1/chat/completions", {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ model: message.model, messages: requestMessages(), stream: true }),
    signal: controller.signal,
  });
  for await (const { model, choices = [], timings, error } of events(response)) {
    if (error) throw new Error(error.message);
    if (model) message.model = model;
    if (timings) message.timings = timings;
    for (const { delta = {}, finish_reason: reason } of choices) {
      message.reasoning += delta.reasoning_content || "";
      message.content += delta.content || "";
      if (reason) message.finish_reason = reason;
    }
    drawSoon();
  }
  if (!message.finish_reason) throw new Error("The connection closed before the reply ended.");
}

// Shows how far the model's load is, until the reply begins.
async function watchLoad(reply) {
  const { loading } = await call("status").then((response) => response.json()).catch(() => ({}));
  const { model, content, reasoning } = reply.message;
  if (reply !== active || content || reasoning) return;
  active.waiting = loading ? `Loading ${model}: ${describeProgress(describeLoad(loading))}` : `Waiting for ${model}`;
  draw();
  setTimeout(watchLoad, 1000, reply);
}

const canAsk = () => active === null && models.length > 0;

// Makes `messages` the conversation, and adds the model's reply to it.
async function ask(messages) {
  const model = models.find(({ id }) => id === byId("model").value);
  const message = { role: "assistant", content: "", reasoning: "", model: model.id };
  const waiting = `${model.loaded === false ? "Loading" : "Waiting for"} ${model.id}`;
  const reply = { message, controller: new AbortController(), waiting };
  active = reply;
  replaceMessages([...messages, message]);
  say("announcement", waiting);
  if (model.loaded === false) setTimeout(watchLoad, 500, reply);
  try {
    await stream(reply);
  } catch (error) {
    if (!reply.controller.signal.aborted) message.error = error.message;
  }
  active = null;
  save();
  draw();
  say("announcement", message.error || views.get(message).node.querySelector(".content").innerText);
  refreshModels();
}

function stopReply() {
  if (active) active.controller.abort();
}

// What this drops can be had back with Undo, until the next message is sent.
function replaceMessages(messages) {
  const dropped = chat.messages.filter((message) => !messages.includes(message));
  if (dropped.some(({ content, reasoning }) => content || reasoning)) undoable = chat.messages;
  chat.messages = messages;
  following = true;
  save();
  draw();
  byId("prompt").focus();
}

const before = (message) => chat.messages.slice(0, chat.messages.indexOf(message));

// Drawing

function button(label, onclick, className = "quiet") {
  return Object.assign(element("button", { type: "button", class: className }, label), { onclick });
}

// Enter calls `action`, unless it comes with Shift or picks an input method's candidate. Safari ends the composition
// before that key, and marks it only by the code 229.
function onEnter(textarea, action) {
  textarea.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
    event.preventDefault();
    action();
  });
}

function onEscape(target, action) {
  target.addEventListener("keydown", (event) => {
    if (event.key !== "Escape" || event.isComposing) return;
    event.stopPropagation();
    action();
  });
}

function fitHeight(textarea) {
  textarea.style.height = "auto";
  textarea.style.height = `${textarea.scrollHeight + textarea.offsetHeight - textarea.clientHeight}px`;
}

function userView(message) {
  const node = element("article", { class: "user", "aria-label": "You" });
  const edit = button("Edit", openEditor);
  const show = () => node.replaceChildren(element("p", { class: "verbatim" }, message.content), element("footer", {}, edit));
  function openEditor() {
    const editor = element("textarea", { "aria-label": "Edit the message", rows: 1 }, message.content);
    const submit = () => {
      if (!canAsk() || !editor.value.trim()) return;
      show();
      ask([...before(message), { role: "user", content: editor.value }]);
    };
    const cancel = () => {
      show();
      edit.focus();
    };
    node.replaceChildren(editor, element("footer", {}, button("Cancel", cancel), button("Send", submit, "")));
    onEnter(editor, submit);
    onEscape(editor, cancel);
    editor.oninput = () => fitHeight(editor);
    fitHeight(editor);
    editor.focus();
    editor.selectionStart = editor.value.length;
  }
  show();
  return { node, update: () => (edit.disabled = !canAsk()) };
}

function describeReply({ model, timings, finish_reason: reason, error }) {
  const facts = [model];
  if (timings) {
    const { predicted_n: tokens, predicted_per_second: speed, cache_n: cached, prompt_n: read } = timings;
    facts.push(`${tokens} tokens at ${short(speed || 0)} tok/s`, `${cached} of ${cached + read} prompt tokens cached`);
    facts.push(`prefill ${short(timings.prompt_ms / 1000)} s`);
    if (timings.draft_n > 0) facts.push(`${timings.draft_n_accepted} of ${timings.draft_n} drafts accepted`);
  }
  if (reason === "length") facts.push("cut off at the token limit");
  if (!reason && !error) facts.push("stopped");
  return facts.map((fact) => element("span", {}, fact));
}

function assistantView(message) {
  const summary = element("summary", {});
  const reasoning = element("div", { class: "markdown" });
  const fold = element("details", {}, summary, reasoning);
  const content = element("div", { class: "markdown content" });
  const waiting = element("p", { class: "waiting busy" });
  const error = element("p", { class: "trouble" });
  const facts = element("span", { class: "facts faint" });
  const copy = copyButton("Copy the reply, as Markdown", () => message.content);
  const retry = button("Retry", () => ask(before(message)));
  const footer = element("footer", {}, copy, retry, facts);
  const node = element("article", { class: "assistant", "aria-label": "The model" }, fold, content, waiting, error, footer);
  let isFinal = false;
  function update() {
    retry.disabled = !canAsk();
    if (isFinal) return;
    isFinal = active === null || active.message !== message;
    const isThinking = !isFinal && !message.content;
    node.setAttribute("aria-busy", !isFinal);
    fold.hidden = !message.reasoning.trim();
    summary.classList.toggle("busy", isThinking);
    say(summary, isThinking ? "Thinking" : "Reasoning");
    if (fold.open) showMarkdown(reasoning, message.reasoning);
    showMarkdown(content, message.content);
    say(waiting, isThinking && fold.hidden ? active.waiting : "");
    say(error, message.error || "");
    if (isFinal) facts.append(...describeReply(message));
    footer.hidden = !isFinal;
    copy.hidden = !message.content;
  }
  fold.ontoggle = () => showMarkdown(reasoning, message.reasoning);
  summary.addEventListener("click", () => (following = false)); // Whoever unfolds it wants to read it from the top.
  return { node, update };
}

function showControls() {
  say("send", active ? "Stop" : "Send");
  byId("send").disabled = active === null && !canAsk();
  byId("undo").hidden = undoable === null;
  byId("empty").hidden = chat.messages.length > 0;
  byId("show-system").classList.toggle("set", chat.system.trim() !== "");
  for (const message of chat.messages) views.get(message).update();
  follow();
}

function draw() {
  const list = byId("messages");
  chat.messages.forEach((message, index) => {
    if (!views.has(message)) views.set(message, message.role === "user" ? userView(message) : assistantView(message));
    const { node } = views.get(message);
    if (list.children[index] !== node) list.insertBefore(node, list.children[index] || null);
  });
  while (list.children.length > chat.messages.length) list.lastChild.remove();
  showControls();
}

let frame = 0;

// Draws once a frame, however fast the tokens come.
function drawSoon() {
  cancelAnimationFrame(frame);
  frame = requestAnimationFrame(draw);
}

// Scrolling

const log = byId("log");
const isAtEnd = () => log.scrollHeight - log.scrollTop - log.clientHeight < 4;
let lastTop = 0;

function follow() {
  if (following) {
    log.scrollTop = log.scrollHeight;
    lastTop = log.scrollTop;
  }
  byId("latest").hidden = isAtEnd();
}

// Only a move upwards ends the following: the log also leaves its end by growing.
log.onscroll = () => {
  if (isAtEnd()) following = true;
  else if (log.scrollTop < lastTop) following = false;
  lastTop = log.scrollTop;
  byId("latest").hidden = isAtEnd();
};

// Controls

function send() {
  const prompt = byId("prompt");
  if (!canAsk() || !prompt.value.trim()) return;
  const message = { role: "user", content: prompt.value };
  prompt.value = "";
  fitHeight(prompt);
  undoable = null;
  ask([...chat.messages, message]);
}

onEnter(byId("prompt"), send);
byId("prompt").oninput = () => {
  fitHeight(byId("prompt"));
  follow();
};
byId("send").onclick = () => (active ? stopReply() : send());
byId("new").onclick = () => {
  stopReply();
  replaceMessages([]);
};
byId("undo").onclick = () => {
  stopReply();
  chat.messages = undoable;
  undoable = null;
  replaceMessages(chat.messages);
};
byId("latest").onclick = () => {
  following = true;
  follow();
};
byId("model").onchange = () => {
  chat.model = byId("model").value;
  save();
};
byId("show-system").onclick = () => {
  const opens = byId("system").hidden;
  byId("system").hidden = !opens;
  byId("show-system").setAttribute("aria-expanded", opens);
  if (opens) byId("system").focus();
};
byId("system").oninput = () => {
  chat.system = byId("system").value;
  save();
  showControls();
};
onEscape(window, stopReply);
addEventListener("resize", follow);
addEventListener("pagehide", () => active && save());
// Another tab changed the conversation. Without this, the next save here would wipe out what it added.
addEventListener("storage", ({ key }) => {
  if (key !== STORAGE_KEY || active) return;
  load();
  showModels();
  draw();
});

load();
draw();
refreshModels();
